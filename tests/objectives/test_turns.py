"""Agents' runs under Qwen3's template, which drops earlier reasoning, against PyTorch on each
turn's own chat."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jaxrm
from tests import runs, tiny_models
from tests.data.samples import assistant, user
from tests.hf.scores import run_card
from tests.inference.servers import engine_of, post, serving

CALL = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
TOOL = {"role": "tool", "content": "42"}
ASKED = [user("Hi"), assistant("<think>\nHm\n</think>\n\nWho?"), user("Me")]
GOOD = [*ASKED, assistant("<think>\nAsk\n</think>\n\n") | CALL, TOOL, assistant("42"), user("Ta")]
BAD = [*ASKED, assistant("No"), user("Do"), assistant("No!"), TOOL]
RUNS = [{"traj": GOOD, "reward": 1.0, "task_id": 3}, {"traj": BAD, "reward": 0.0, "task_id": 3}]
ONE_STEP = {"data.max_length": 512, "train.micro_batch_tokens": 512, "train.max_steps": 1}


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

    def with_template(task):
        folder = tmp_path_factory.mktemp(task) / "model"
        shutil.copytree(tiny("llama", task, max_position_embeddings=512), folder)
        shutil.copy(templates / "qwen3.jinja", folder / "chat_template.jinja")
        return folder

    return {task: with_template(task) for task in ("causal", "sequence")}


def turns_of(folder, chat, first=0):
    """For each assistant's turn: the ids of the chat that ends with it, and where it starts."""
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.chat_template = (folder / "chat_template.jinja").read_text()

    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=True, **options).input_ids

    return [
        (torch.tensor(ids(chat[: n + 1])), len(ids(chat[:n], add_generation_prompt=True)))
        for n in range(first, len(chat))
        if chat[n]["role"] == "assistant"
    ]


def values(model, ids):
    return model.score(model.model(ids[None]).last_hidden_state)[0, :, 0]


def log_probabilities(model, ids, start):
    logits = model(ids[None]).logits[0, start - 1 : -1]
    return -F.cross_entropy(logits, ids[start:], reduction="none")


@pytest.mark.parametrize("name", ["verifier", "process"])
def test_only_the_models_turns_are_trained_on_each_as_it_saw_it(thinker, tmp_path, name):
    folder, changes = thinker["sequence"], {"objective.name": name, "objective.discount": 0.5}
    changes |= {"objective.lm_weight": 0.0} if name == "verifier" else {}
    job, figures, gradients = runs.first_gradients(
        runs.config(folder, RUNS, tmp_path, ONE_STEP | changes)
    )
    model, losses = tiny_models.load(folder), []
    for run in RUNS:
        for later, (ids, start) in enumerate(reversed(turns_of(folder, run["traj"]))):
            found, target = values(model, ids), torch.tensor(run["reward"] * 0.5**later)
            if name == "verifier":
                losses.append((found[start:] - target).square().sum() / len(RUNS))
            else:
                losses.append(F.binary_cross_entropy_with_logits(found[-1], target) / 6)
    sum(losses).backward()
    assert figures["loss"] == pytest.approx(sum(losses).item(), rel=1e-5)
    runs.assert_decoder_gradients(job, gradients, model, atol=1e-3 if name == "verifier" else 1e-5)
    assert job.score_spec.ending == "last_turn"


@pytest.mark.slow
def test_dpo_and_a_language_model_learn_no_tools_result(thinker, tmp_path):
    folder, pair = thinker["causal"], {"chosen": GOOD, "rejected": BAD}
    changes = ONE_STEP | {"objective.name": "dpo", "train.max_steps": 2, "data.valid": [pair]}
    summary = jaxrm.train(runs.config(folder, [pair], tmp_path / "dpo", changes))

    def written(model, chat, first):
        turns = turns_of(folder, chat, first)
        return torch.cat([log_probabilities(model, *turn) for turn in turns])

    before, after = tiny_models.load(folder), tiny_models.load(summary["export"])
    rewards = [
        0.1 * (written(after, chat, 3).sum() - written(before, chat, 3).sum()).item()
        for chat in (GOOD, BAD)
    ]
    (line,) = jaxrm.Scorer(summary["export"], reference=folder, cpu_devices=1).score([pair])
    np.testing.assert_allclose([line["chosen_score"], line["rejected_score"]], rewards, atol=1e-4)
    found = [summary[f"valid/{side}_reward"] for side in ("chosen", "rejected")]
    np.testing.assert_allclose(found, rewards, atol=1e-4)

    changes = ONE_STEP | {"objective.name": "causal_lm", "objective.assistant_only": True}
    _, figures, _ = runs.first_gradients(runs.config(folder, RUNS, tmp_path / "lm", changes))
    expected = -torch.cat([written(before, chat, 0) for chat in (GOOD, BAD)]).mean()
    assert figures["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_each_turn_has_the_score_of_the_chat_that_ends_with_it(thinker, tmp_path, capsys):
    folder = thinker["sequence"]
    model, file = tiny_models.load(folder), runs.write_jsonl(tmp_path / "runs.jsonl", RUNS)
    expected = [
        [values(model, ids)[-1].item() for ids, _ in turns_of(folder, run["traj"])] for run in RUNS
    ]
    status, out, err = runs.command(capsys, "score", folder, file, "--turns", "--cpu-devices", 1)
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0, err
    np.testing.assert_allclose([line["turn_scores"] for line in lines], expected, atol=1e-5)
    engine = engine_of(folder, max_length=512)
    at_end = [line["score"] for line in engine.score_records(RUNS)]
    np.testing.assert_allclose([line["score"] for line in lines], at_end, atol=1e-5)
    with serving(engine) as client:
        served = post(client, "/score", RUNS[0] | {"turns": True})
        np.testing.assert_allclose(served["turn_scores"], expected[0], atol=1e-5)


def test_a_model_that_trained_on_turns_is_read_and_judged_at_them(thinker, tmp_path, capsys):
    labelled = [
        {"messages": run["traj"], "turn_labels": [1, None, run["reward"]], "reward": run["reward"]}
        for run in RUNS
    ]
    changes = ONE_STEP | {"objective.name": "process", "data.valid": labelled}
    summary = jaxrm.train(runs.config(thinker["sequence"], labelled, tmp_path, changes))
    scorer, model = jaxrm.Scorer(tmp_path, cpu_devices=1), tiny_models.load(summary["export"])
    expected = np.array(
        [
            [model(ids[None]).logits[0, -1].sigmoid().item() for ids, _ in turns]
            for turns in (turns_of(thinker["sequence"], run["traj"]) for run in RUNS)
        ]
    )
    for reduce, scores in ((None, expected[:, -1]), ("min", expected.min(1))):
        found = [line["score"] for line in scorer.score(RUNS, reduce=reduce)]
        np.testing.assert_allclose(found, scores, atol=1e-5)
    spelt = json.loads(json.dumps(GOOD).replace('"arguments": {}', '"arguments": "{}"'))
    by_card = run_card(Path(summary["export"]))["score"]([spelt]).sigmoid().item()
    assert by_card == pytest.approx(expected[0, -1], abs=1e-5)
    loss = -np.log([*expected[:, 0], expected[0, 2], 1 - expected[1, 2]]).mean()
    assert scorer.evaluate(labelled)["loss"] == pytest.approx(loss, abs=1e-5)
    assert summary["valid/loss"] == pytest.approx(loss, abs=1e-5)
    (best_of_2,) = (row for row in scorer.evaluate(RUNS)["best_of_n"] if row["n"] == 2)
    assert best_of_2["model"] == (expected[0, -1] > expected[1, -1])
    page = tmp_path / "report.html"
    file = runs.write_jsonl(tmp_path / "runs.jsonl", RUNS)
    runs.command(capsys, "report", tmp_path, "--data", file, "--output", page, "--cpu-devices", 1)
    assert "Values by turn" in page.read_text() and f"<b>{expected[0, 1]:.2f}" in page.read_text()
    # The template rewrites a turn once it is in the past, and the page shows only what was said.
    assert page.read_text().count("Who?") == page.read_text().count("Hm\n") > 0


def test_a_new_run_stops_if_cutting_leaves_texts_that_contradict_each_other(tiny, tmp_path, caplog):
    records = [{"text": f"{'The same start. ' * 9}{n}", "label": n % 2} for n in range(6)]
    config = runs.config(tiny(), records, tmp_path, {"train.max_steps": 1})
    with pytest.raises(jaxrm.UserError, match="6 of the 6 training examples equal one with"):
        jaxrm.train(config)
    assert "cuts 6 of the 6 examples of train" in caplog.text
    for change in ({"data.allow_cut_duplicates": True}, {"data.truncate": "middle"}):
        runs.start(config.override(change))
