"""`--against`, `--records` and `--reference`, against figures worked out with `transformers`."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from scipy import special

import jaxrm
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from tests import runs
from tests.inference.references import solutions, stock, stock_scores

PAIRS = [p | {"subset": "ab"[i % 2], "weight": i % 3 + 1} for i, p in enumerate(runs.pairs(30))]
VALID = runs.pairs(9, seed=1)


def near(value):
    return pytest.approx(value, abs=1e-4)


def leads(folder, pairs, ending=""):
    chosen, rejected = (
        stock_scores(folder, [pair["prompt"] + pair[side] + ending for pair in pairs])
        for side in ("chosen", "rejected")
    )
    return chosen - rejected


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def with_word(folder, copy, word):
    """The same model, whose tokenizer has one token for `word`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree(folder, copy))
    tokenizer.add_tokens([word])
    tokenizer.save_pretrained(copy)
    return copy


def test_two_tokenizers_that_drop_different_records_are_paired_by_record(
    scorer, stranger, tmp_path
):
    other = with_word(stranger, tmp_path / "other", "yes")
    too_long = {"prompt": "Q" * 300, "chosen": "a", "rejected": "b"}
    only_b = too_long | {"prompt": "yes" * 100}
    against = jaxrm.Scorer(other, cpu_devices=1, max_length=256)
    found = scorer.evaluate([only_b, too_long, *PAIRS], against=against)["against"]
    a, b = (leads(folder, PAIRS) > 0 for folder in (stranger, other))
    weights = np.array([pair["weight"] for pair in PAIRS])
    assert (found["count"], found["unpaired"]) == (30, 1)
    for figures, own in ((found, weights), (found["subsets"]["b"], weights * (np.arange(30) % 2))):
        assert figures["accuracy_b"] == near(np.average(b, weights=own))
        assert figures["difference"] == near(np.average(a - b.astype(int), weights=own))
        assert 0 < figures["disagreement"] == near(np.average(a != b, weights=own))
        low, high = figures["difference_interval"]
        assert low < figures["difference"] < high

    rankings = [
        {"prompt": "Q", "responses": [f" yes {i}" for i in range(n)], "ranks": [*range(n)]}
        for n in (3, 14)
    ]
    shares = []
    for ranking in rankings:
        a, b = (stock_scores(f, ["Q" + r for r in ranking["responses"]]) for f in (stranger, other))
        shares.append(((a > a[:, None]) != (b > b[:, None]))[np.triu_indices(len(a), 1)].mean())
    found = scorer.evaluate(rankings, against=against)["against"]
    assert 0 < found["disagreement"] == near(np.mean(shares))


@pytest.mark.parametrize("records", [PAIRS, solutions(8), runs.values(9)], ids=range(3))
def test_a_model_against_itself_leaves_room_for_doubt(scorer, records):
    found = scorer.evaluate(records, against=scorer)
    against = found["against"]
    assert against["accuracy_a"] == near(found["accuracy"])
    assert (against["difference"], against["disagreement"], against["unpaired"]) == (0, 0, 0)
    assert against["difference_interval"][0] < -0.1 < 0.1 < against["difference_interval"][1]


def test_the_report_of_two_runs_shows_where_they_differ_most(run, stranger, tmp_path, capsys):
    other = shutil.copytree(run, tmp_path / "other", ignore=shutil.ignore_patterns("checkpoints"))
    model, _ = stock(run / "export")
    flipped = {"score.weight": -model.score.weight}
    model.save_pretrained(other / "export", state_dict=model.state_dict() | flipped)
    page = tmp_path / "page.html"
    status, _, err = runs.command(
        capsys, "report", run, other, "--output", page, "--cpu-devices", 1
    )
    assert status == 0, err
    section = re.search(r"<h2>A: (.*?)<h2>", page.read_text(), re.DOTALL)[1]
    own = leads(run / "export", runs.pairs(20, seed=1), "</s>")
    assert f"<td>difference</td><td>{np.sign(own).mean():.4g} (" in section
    assert "<td>disagreement</td><td>1</td>" in section
    assert re.findall(r"Record (\d+)", section) == [str(i + 1) for i in np.argsort(-abs(own))[:10]]


def test_records_are_listed_worst_first_with_their_lines(scorer, stranger, tmp_path):
    data, out = tmp_path / "pairs.jsonl", tmp_path / "worst.jsonl"
    data.write_text("".join(f"\n{json.dumps(p | {'id': f'p{i}'})}\n" for i, p in enumerate(PAIRS)))
    scorer.evaluate(data, records_file=out)
    own, lines = leads(stranger, PAIRS), lines_of(out)
    order = [line["record"] - 1 for line in lines]
    assert sorted(order) == [*range(30)]
    np.testing.assert_allclose(own[order], np.sort(own), atol=1e-4)
    for index, line in zip(order, lines, strict=True):
        assert (line["place"], line["id"]) == (f"{data}, line {2 * index + 2}", f"p{index}")
        assert line["loss"] == near(-special.log_expit(own[index]))
        assert np.subtract(*line["scores"]) == near(own[index])
        prompt, chosen, rejected = (PAIRS[index][key] for key in ("prompt", "chosen", "rejected"))
        assert (line["text"], line["responses"]) == (prompt + chosen, [chosen, rejected])

    scorer.evaluate([{"prompt": "Q", "responses": ["a", "b"], "labels": [0, 1]}], records_file=out)
    lines = sorted(lines_of(out), key=lambda line: line["part"])
    expected = -special.log_expit(stock_scores(stranger, ["Qa", "Qb"]) * [-1, 1])
    assert [line["loss"] for line in lines] == near(expected.tolist())
    scorer.evaluate([{"text": "a" * 210, "label": 1}], records_file=out)
    assert lines_of(out)[0]["text"] == "a" * 200


def test_no_other_file_is_overwritten(scorer, stranger, tmp_path, capsys):
    data = runs.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    scorer.evaluate(data, records_file=(notes := tmp_path / "notes.jsonl"))
    *others, last = lines_of(notes)
    runs.write_jsonl(notes, [*others, last | {"verdict": "fine"}])
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "binary").write_bytes(b"\xff\xfe\0")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for out in (*before, tmp_path, tmp_path / "no" / "folder"):
        argv = "eval", stranger, data, "--records", out, "--cpu-devices", 1
        status, _, err = runs.command(capsys, *argv)
        assert (status, "--records" in err) == (2, True), err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def dpo(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    changes = {"objective.name": "dpo", "objective.beta": 0.3, "objective.label_smoothing": 0.1}
    changes |= {"train.max_steps": 2, "data.valid": runs.write_jsonl(folder / "valid.jsonl", VALID)}
    jaxrm.train(runs.config(tiny(), runs.pairs(14), folder / "run", changes))
    return folder / "run"


def log_probability(folder, prompt, response):
    model, tokenizer = stock(folder)
    ids = torch.tensor(tokenizer.encode(prompt + response))
    each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return each[len(prompt) :].sum().item()


def test_a_dpo_export_repeats_its_runs_validation(dpo, tiny):
    engine = InferenceEngine(dpo / "export", reference=tiny(), cpu_devices=1)
    found = evaluate(engine, VALID)
    for name in ("loss", "accuracy", "chosen_reward"):
        assert found[name] == near(runs.metrics(dpo, f"valid/{name}")[-1])
    (line,) = engine.score_records([{"prompt": "Q: red?", "response": " yes"}])
    own, other = (log_probability(f, "Q: red?", " yes</s>") for f in (dpo / "export", tiny()))
    assert abs(own - other) > 0.1
    assert line == {"score": near(0.3 * (own - other))}


def test_a_model_from_elsewhere_has_a_beta_of_one(dpo, tiny):
    scorer = jaxrm.Scorer(tiny(), reference=dpo, cpu_devices=1)
    (line,) = scorer.score([{"prompt": "Q: red?", "response": " yes"}])
    own, other = (log_probability(f, "Q: red?", " yes") for f in (tiny(), dpo / "export"))
    assert line["score"] == near(own - other)


def test_mistakes_are_named(dpo, tiny, stranger, tmp_path, capsys):
    data, other = dpo.parent / "valid.jsonl", with_word(tiny(), tmp_path / "other", "yes")
    for message, *argv in (
        ("--reference MODEL", "eval", dpo, data),
        ("--reference MODEL", "score", dpo, data),
        ("--reference MODEL", "eval", stranger, data, "--against", dpo),
        ("has a head", "eval", stranger, data, "--against", dpo, "--reference", stranger),
        ("another tokenizer", "score", dpo, data, "--reference", other),
        ("is for a causal LM", "eval", stranger, data, "--reference", tiny()),
        ("Name a file", "eval", stranger, "-", "--against", stranger),
    ):
        status, out, err = runs.command(capsys, *argv, "--cpu-devices", 1)
        assert (status, out, message in err) == (2, "", True), err
