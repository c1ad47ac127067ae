"""Ending a run that has stopped improving, by one validation set or by their mean."""

import pytest

import jaxrm
from tests import runs

PAIRS = runs.pairs(7)
FLIPPED = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]


def test_patience_counts_across_a_resume_by_the_mean_of_the_sets(tiny, tmp_path):
    valid = [runs.write_jsonl(tmp_path / n, r) for n, r in (("same", PAIRS), ("flipped", FLIPPED))]
    changes = {
        "data.valid": "same={},flipped={}".format(*valid),
        "eval.every": 1,
        "eval.best_by": "mean/loss",
        "eval.patience": 3,
        "optim.schedule": "constant",
        "optim.schedule_steps": 9,
    }
    config = runs.config(tiny(), PAIRS, run := tmp_path / "run", changes)

    def train(**more):
        summary = jaxrm.train(config.override({"train.max_steps": 9} | more))
        assert summary["finished"]
        return summary["step"], summary["best_step"], summary["out_of_patience"]

    # The first set alone improves at every step, and the mean gets worse.
    assert train(**{"train.max_steps": 2}) == (2, 1, False)
    assert train() == train() == (4, 1, True)
    assert train(**{"eval.patience": 4}) == (5, 1, True)
    same, flipped = (runs.metrics(run, f"valid/{name}/loss") for name in ("same", "flipped"))
    assert same == sorted(same, reverse=True)
    means = [(a + b) / 2 for a, b in zip(same, flipped, strict=True)]
    assert runs.metrics(run, "valid/mean/loss") == pytest.approx(means)


def test_patience_without_validation_data_is_refused(tiny, tmp_path):
    with pytest.raises(jaxrm.UserError, match="patience needs"):
        jaxrm.train(runs.config(tiny(), PAIRS, tmp_path, {"eval.patience": 2}))
