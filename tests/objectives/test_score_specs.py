"""What a score means comes from its objective, is saved with the model, and is derived if old."""

import json

import pytest

from jaxrm.data.score_spec import ScoreSpec
from jaxrm.errors import UserError
from jaxrm.hf.writing.export import export
from jaxrm.json_files import read_json, write_json
from jaxrm.loading.opening import open_trained
from jaxrm.objectives.regression import Regression
from tests.hf.scores import as_if_trained


def test_a_subclass_keeps_the_scale_of_its_parent():
    class Mine(Regression):
        pass

    score_spec = Mine().score_spec(("label",))
    assert (score_spec.scale, score_spec.read_at, score_spec.rates_unfinished) == (
        "value",
        "end",
        True,
    )


@pytest.mark.parametrize(
    ("name", "scale", "read_at"),
    [
        ("bradley_terry", "reward", "end"),
        ("regression", "value", "end"),
        ("verifier", "value", "tokens"),
        ("process", "log_odds", "steps"),
        ("dpo", "log_ratio", "response"),
    ],
)
def test_an_export_keeps_its_account_and_an_older_one_gets_one(
    tiny, tmp_path, name, scale, read_at
):
    trained = as_if_trained(tiny("llama"), {"objective.name": name})
    export(trained, tmp_path)
    notes = read_json(tmp_path / "jaxrm.json")

    write_json(tmp_path / "jaxrm.json", notes | {"objective": {"name": "not_on_this_machine"}})
    assert open_trained(tmp_path).score_spec == trained.score_spec

    del notes["score"]
    write_json(tmp_path / "jaxrm.json", notes)
    old = open_trained(tmp_path).score_spec
    assert (old.scale, old.read_at, old.ending) == (scale, read_at, "whole")


def test_an_account_from_a_later_release_is_refused():
    saved = json.loads(json.dumps(ScoreSpec.of_steps(("wrong", "right")).to_json()))
    assert ScoreSpec.from_json(saved) == ScoreSpec.of_steps(("wrong", "right"))
    with pytest.raises(UserError, match="'colour', which needs a newer jaxrm"):
        ScoreSpec.from_json(saved | {"colour": 1})
