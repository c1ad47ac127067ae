"""`jaxrm.Scorer` and `jaxrm score`, against stock `transformers` on each text alone."""

import json

import numpy as np
import pytest

import jaxrm
from jaxrm.config.inputs import load_data
from jaxrm.forest import packing
from jaxrm.hf import definition
from jaxrm.inference import engine
from tests import runs, tiny_models
from tests.inference.references import CHAT, some_texts, stock_scores


def scores(scorer, records):
    return np.array([line["score"] for line in scorer.score(records)])


def test_a_score_does_not_depend_on_its_company(scorer, stranger, monkeypatch):
    """hiyouga/LlamaFactory#689. The text ends in the pad token, and is scored there."""
    text, longer = "one two three</s>", "one two three four " * 5
    (expected,) = stock_scores(stranger, [text])
    companies = [[], [longer], [longer * 2], [longer * 4], some_texts(30)]
    found = [scores(scorer, [*company, text])[-1] for company in companies]

    def noisy_padding(shape, *others, padding=packing._padding):
        batch = padding(shape, *others)
        batch.ids[:] = np.random.default_rng(0).integers(0, 263, shape)
        return batch

    monkeypatch.setattr(packing, "_padding", noisy_padding)
    np.testing.assert_allclose([*found, *scores(scorer, [text])], expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_batch_size_and_order_do_not_move_scores(stranger, dtype, tolerance):
    """allenai/reward-bench#137. The tolerance is a share of the scores' standard deviation."""
    scorer, texts = jaxrm.Scorer(stranger, cpu_devices=1, dtype=dtype), np.array(some_texts(37))
    expected = stock_scores(stranger, texts.tolist())
    found = np.zeros((3, 37))
    for row, size in zip(found, (1, 4, 16), strict=True):
        order = np.random.default_rng(size).permutation(37)
        for batch in np.split(order, range(size, 37, size)):
            row[batch] = scores(scorer, texts[batch].tolist())
    assert np.ptp(found, axis=0).max() <= tolerance * expected.std()
    assert np.abs(found - expected).max() <= 2 * tolerance * expected.std()


@pytest.mark.parametrize("devices", [1, 4])
def test_every_record_counts_once_and_in_order(stranger, devices, monkeypatch):
    """huggingface/trl#7010, with windows so small that the records span several."""
    monkeypatch.setattr(engine, "WINDOW", 7)
    scorer = jaxrm.Scorer(stranger, cpu_devices=devices)
    for count in (1, 9, 16, 17):
        pairs = runs.pairs(count)
        chosen, rejected = (
            stock_scores(stranger, [pair["prompt"] + pair[side] for pair in pairs])
            for side in ("chosen", "rejected")
        )
        lines = scorer.score(pairs)
        np.testing.assert_allclose([x["chosen_score"] for x in lines], chosen, atol=1e-5)
        np.testing.assert_allclose([x["rejected_score"] for x in lines], rejected, atol=1e-5)
        metrics = scorer.evaluate(pairs)
        assert metrics["count"] == count
        assert metrics["accuracy"] == pytest.approx(np.mean(chosen > rejected))
        assert metrics["loss"] == pytest.approx(np.logaddexp(0, rejected - chosen).mean(), abs=1e-5)


def test_training_and_scoring_read_the_same_terminator(run):
    """NVIDIA/NeMo-Aligner#231. The chat template ends in EOS and a line break."""
    plain = {"prompt": "Hi", "chosen": " Hello", "rejected": " No" * 99}
    chat = {"chosen": CHAT, "rejected": [CHAT[0], {"role": "assistant", "content": "No " * 99}]}
    scorer = jaxrm.Scorer(run, cpu_devices=1)
    for record, ending in ((plain, "</s>"), (chat, "</s>\n")):
        config = runs.config(run / "export", [record], run, {"data.valid": [record]})
        splits, (line,) = load_data(config)[1], scorer.score([record], ids=True)
        for examples in (splits.train, splits.valid["valid"]):
            trained = [text.ids.tolist() for text in examples[0].texts]
            assert trained == [line["chosen_input_ids"], line["rejected_input_ids"]]
        assert len(trained[1]) == 128
        model = tiny_models.load(run / "export")
        for side, ids in zip(("chosen", "rejected"), trained, strict=True):
            assert scorer._engine.tokenization.tokenizer.decode(ids).endswith(ending)
            expected = tiny_models.last_scores(model, ids).item()
            assert line[f"{side}_score"] == pytest.approx(expected, abs=1e-5)


def test_the_command_takes_a_run_an_export_and_a_checkpoint(run, tmp_path, capsys):
    records = [{"text": "Hi there"}, {"prompt": "Hi", "response": " there"}, {"messages": CHAT}]
    file = runs.write_jsonl(tmp_path / "texts.jsonl", records)
    best = json.loads((run / "summary.json").read_text())["best_step"]
    model = tiny_models.load(run / "export")
    for name in (run, run / "export", run / "checkpoints" / str(best)):
        status, out, _ = runs.command(capsys, "score", name, file, "--ids", "--cpu-devices", 1)
        lines = [json.loads(line) for line in out.splitlines()]
        assert (status, [set(line) for line in lines]) == (0, [{"score", "input_ids"}] * 3)
        assert lines[0]["input_ids"] == lines[1]["input_ids"]
        expected = [tiny_models.last_scores(model, line["input_ids"]).item() for line in lines]
        np.testing.assert_allclose([line["score"] for line in lines], expected, atol=1e-5)


def test_eval_repeats_the_validation_of_the_run(run, capsys):
    valid = run.parent / "valid.jsonl"
    status, out, _ = runs.command(capsys, "eval", run, valid, "--json", "--cpu-devices", 1)
    summary, metrics = json.loads((run / "summary.json").read_text()), json.loads(out)
    assert (status, metrics["count"]) == (0, 20)
    for name in ("loss", "accuracy"):
        assert metrics[name] == pytest.approx(summary[f"valid/{name}"], abs=1e-5)


def test_lines_come_before_the_whole_source_is_scored(scorer, monkeypatch):
    monkeypatch.setattr(engine, "WINDOW", 4)
    inner, seen = scorer._engine, []
    examples = inner.read([{"prompt": "Q", "responses": ["a", "b", "c"]}] * 10, scoring=True)
    readouts = inner.lines().readouts
    next(inner.run(examples, lambda example: seen.append(example) or readouts(example)))
    assert len(seen) == 4
    assert [len(line["scores"]) for line in inner.score(examples, inner.lines())] == [3] * 10


def test_rows_are_as_long_as_the_texts_need(stranger):
    inner = engine.InferenceEngine(stranger, cpu_devices=1, max_length=4096)
    lengths = [inner.forward(longest).shapes[0].length for longest in (9, 257, 1024, 1025, 4096)]
    assert lengths == [256, 384, 1024, 1536, 4096]


def test_mistakes_are_named_before_weights_load(tiny, stranger, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(definition, "place_all")
    good = runs.write_jsonl(tmp_path / "good.jsonl", [{"text": "a"}])
    bad = runs.write_jsonl(tmp_path / "bad.jsonl", [{"text": "a"}, {"text": ["b"]}])
    mistakes = {
        "no head to score with": ("score", tiny("llama"), good),
        "There is no file": ("score", stranger, tmp_path / "none.jsonl"),
        "bad.jsonl, line 2: field": ("score", stranger, bad),
        "holds unlabelled texts": ("eval", stranger, good),
        "needs 3 devices": ("score", stranger, good, "--mesh", "dp=3"),
    }
    for message, argv in mistakes.items():
        status, out, err = runs.command(capsys, *argv)
        assert (status, out) == (2, "")
        assert message in err


def test_any_iterable_of_records_is_taken(scorer, tmp_path):
    file = tmp_path / "texts.jsonl"
    runs.write_jsonl(file, [{"body": "a"}, {"body": "b"}])
    assert scorer.score([]) == []
    assert scorer.score(iter("ab")) == scorer.score(file, columns="text=body")
