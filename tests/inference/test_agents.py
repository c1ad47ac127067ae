"""What people who judge agents get from `score`, `eval`, `--eval.best_by` and the report."""

import html
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn

import jaxrm
from jaxrm.config.run import EvalConfig
from jaxrm.data.tokenization import examples
from jaxrm.inference.evaluation import choosing
from jaxrm.reporting import samples
from tests import runs
from tests.inference.references import solutions

RULES = "Be kind.\nBe brief.\nAsk first."
MARKUP = "<b>7</b>"


def trials():
    """Three of each of six tasks. They differ after their first turn, and failures are longer."""
    rng, found = random.Random(0), []
    for trial in range(3):
        for task in (0, 1, 2, 3, 4, MARKUP):
            reward = int(trial == 0 or (trial == 1 and task in (0, 2)))
            said = [
                RULES,
                f"Book {task}.",
                "Which day is it?",
                f"Day {trial}" + "!" * 9 * (1 - reward),
            ]
            said.append(runs.words(rng, 1, 3))
            roles = ["system", "user", "assistant", "user", "assistant"]
            turns = [{"role": r, "content": c} for r, c in zip(roles, said, strict=True)]
            found.append({"job": task, "reward": reward, "traj": turns})
    return found


TRIALS = trials()
SETTINGS = {
    "objective.name": "verifier",
    "objective.lm_weight": 0.0,
    "data.columns": "task=job",
    "data.valid_fraction": 0.5,
    "data.max_length": 256,
    "train.micro_batch_tokens": 256,
    "train.max_steps": 3,
    "eval.every": 1,
    "eval.best_by": "auc",
}


@pytest.fixture(scope="module")
def verifier(tiny, tmp_path_factory, _short_rows):
    """A finished run, with its data beside it."""
    folder = tmp_path_factory.mktemp("agents")
    file = runs.write_jsonl(folder / "trials.jsonl", TRIALS)
    jaxrm.train(runs.config(tiny("llama"), file, folder / "run", SETTINGS))
    return folder / "run"


@pytest.fixture(scope="module")
def judge(verifier):
    return jaxrm.Scorer(verifier, cpu_devices=1)


@pytest.fixture(scope="module")
def lines(judge):
    return judge.score(TRIALS, columns="task=job", ids=True)


def printed(capsys, *argv):
    status, out, err = runs.command(capsys, "eval", *argv, "--json", "--cpu-devices", 1)
    return json.loads(out) if status == 0 else err


def test_a_line_has_its_task_as_the_record_writes_it(lines, judge):
    assert [line["task"] for line in lines] == [trial["job"] for trial in TRIALS]
    records = [{"text": "a", "instance_id": "django-1"}, {"text": "a", "task": "a category"}]
    assert [line.get("task") for line in judge.score(records)] == ["django-1", None]


def test_eval_takes_the_trials_of_the_tasks_that_were_held_out(verifier, judge, tmp_path, capsys):
    found = printed(capsys, verifier, "--records", tmp_path / "worst.jsonl")
    listed = list(map(json.loads, (tmp_path / "worst.jsonl").read_text().splitlines()))
    held = [trial for trial in TRIALS if trial["job"] in {line["task"] for line in listed}]
    assert found["count"] == len(held) == 9
    assert found["auc"] == judge.evaluate(held, columns="task=job")["auc"]
    summary = json.loads((verifier / "summary.json").read_text())
    for name in ("loss", "accuracy", "auc", "best_of_2", "best_of_3"):
        assert found[name] == pytest.approx(summary[f"valid/{name}"], abs=1e-5)
    assert judge.evaluate(TRIALS, split="valid")["loss"] == pytest.approx(found["loss"])
    shorter = printed(capsys, verifier / "export", "--split", "valid", "--max-length", 100)
    assert shorter["count"] == shorter["truncated"] == 9
    assert shorter["length_bias"]["label_spearman"] == found["length_bias"]["label_spearman"]


def test_the_held_out_records_stay_when_prompts_get_other_keys(judge, monkeypatch, tmp_path):
    before, key = judge.evaluate(), examples._key
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(examples, "_key", lambda content: key(b"corrected " + content))
    assert judge.evaluate()["loss"] == before["loss"]


def test_a_split_that_cannot_be_repeated_is_refused(verifier, stranger, tmp_path, capsys):
    fewer = runs.write_jsonl(tmp_path / "fewer.jsonl", [t for t in TRIALS if t["job"] != 0])
    for words, argv in {
        "which records it held out is unknown": (verifier, fewer, "--split", "valid"),
        "has no test data": (verifier, "--split", "test"),
        "no set 'hard'. It has valid.": (verifier, "--split", "hard"),
        "belongs to no run": (stranger,),
    }.items():
        assert words in printed(capsys, *argv)


def test_two_runs_are_compared_on_what_both_held_out(verifier, tiny, tmp_path, capsys):
    changes = SETTINGS | {"data.split_seed": 1, "train.max_steps": 1}
    data = str(verifier.with_name("trials.jsonl"))
    jaxrm.train(runs.config(tiny("llama"), data, other := tmp_path / "other", changes))

    def tasks(run):
        printed(capsys, run, "--records", file := tmp_path / f"{run.name}.jsonl")
        return {json.loads(line)["task"] for line in file.read_text().splitlines()}

    both = tasks(verifier) & tasks(other)
    assert (
        0 < printed(capsys, verifier, "--against", other)["against"]["count"] == 3 * len(both) < 9
    )


def test_eval_takes_a_named_set_of_a_run(run, tmp_path, capsys):
    config = json.loads((shutil.copytree(run, tmp_path / "run") / "config.json").read_text())
    files = [runs.write_jsonl(tmp_path / f"{n}.jsonl", runs.pairs(n)) for n in (3, 4, 5)]
    config["data"] |= {"valid": "easy={},hard={}".format(*files), "test": files[2]}
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    scorer = jaxrm.Scorer(tmp_path / "run", cpu_devices=1)
    assert [scorer.evaluate(split=name)["count"] for name in ("", "hard", "test")] == [3, 4, 5]


def test_length_bias_counts_the_whole_run(lines, judge, scorer):
    lengths = [len(line["input_ids"]) for line in lines]
    labels, scores = [t["reward"] for t in TRIALS], [line["score"] for line in lines]
    of_labels = pytest.approx(stats.spearmanr(labels, lengths).statistic)
    assert judge.evaluate(TRIALS)["length_bias"] == {
        "score_spearman": pytest.approx(stats.spearmanr(scores, lengths).statistic),
        "label_spearman": of_labels,
    }
    chats = [{"messages": trial["traj"], "label": trial["reward"]} for trial in TRIALS]
    assert scorer.evaluate(chats)["length_bias"]["label_spearman"] == of_labels


def test_best_of_n_has_one_value_whatever_the_order_of_the_trials(judge):
    found, backwards = (judge.evaluate(own, columns="task=job") for own in (TRIALS, TRIALS[::-1]))
    assert [row["n"] for row in found["best_of_n"]] == [1, 2, 3]
    for row in found["best_of_n"]:
        name = f"best_of_{row['n']}"
        assert row["model"] == pytest.approx(found[name]) == pytest.approx(backwards[name])


def test_weights_count_in_the_auc(lines, judge):
    weights = np.arange(len(TRIALS)) % 4
    records = [trial | {"weight": int(w)} for trial, w in zip(TRIALS, weights, strict=True)]
    labels, scores = [t["reward"] for t in TRIALS], [line["score"] for line in lines]
    expected = sklearn.roc_auc_score(labels, scores, sample_weight=weights)
    assert judge.evaluate(records)["auc"] == pytest.approx(expected)


def test_the_best_model_has_the_highest_auc(verifier):
    logged = runs.metrics(verifier, "valid/auc")
    best = json.loads((verifier / "summary.json").read_text())["best_step"]
    assert len(logged) == 3 and best == 1 + np.argmax(logged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "records", "name", "path"),
    [
        ("dpo", runs.pairs(14), "ece", ("calibration", "ece")),
        ("process", solutions(14), "length_bias.score_spearman", ("length_bias", "score_spearman")),
    ],
)
def test_validation_gives_the_figure_of_eval(objective, records, name, path, tiny, tmp_path):
    file = runs.write_jsonl(tmp_path / "records.jsonl", records)
    changes = {"objective.name": objective, "data.valid": file, "train.max_steps": 1}
    changes |= {"eval.best_by": f"mean/{name}", "eval.best_is": "lowest", "optim.warmup": 0}
    summary = jaxrm.train(runs.config(tiny("llama"), file, tmp_path / "run", changes))
    reference = tiny("llama") if objective == "dpo" else None
    found = jaxrm.Scorer(tmp_path / "run", cpu_devices=1, reference=reference).evaluate()
    assert summary[f"valid/mean/{name}"] == pytest.approx(found[path[0]][path[1]], abs=1e-4)
    assert summary["valid/loss"] == pytest.approx(found["loss"], abs=1e-4)


def test_each_metric_has_its_direction_or_is_refused(tiny, tmp_path):
    lowest = ("v_loss", "mean/perplexity", "ece", "calibration/brier", "calibration.ece", "ties")
    highest = ("auc", "best_of_n", "kendall", "subsets/loss/accuracy", "processbench/f1")
    assert all(EvalConfig(best_by=name).improves(0, 1) for name in lowest)
    assert all(EvalConfig(best_by=name).improves(1, 0) for name in highest)
    config = runs.config(tiny("llama"), TRIALS, tmp_path / "run", SETTINGS)
    job, _, _ = runs.start(config)

    def needs_eval(name):
        about = job.objective, job.score_spec, job.splits.valid["valid"]
        return choosing.needs_eval(*about, EvalConfig(best_by=name))

    assert [needs_eval(name) for name in ("best_of_n", "brier", "best_of_2")] == [True, True, False]
    for name, words in {
        "acu": "is not one of .*calibration/ece.*Did you mean auc",
        "length_balanced_accuracy": "is not one of",
        "label_spearman": "describes the data",
        "score_spearman": "neither high nor low",
    }.items():
        with pytest.raises(jaxrm.UserError, match=words):
            needs_eval(name)
    with pytest.raises(jaxrm.UserError, match="'auc' is undefined"):
        jaxrm.train(config.override({"data.valid": TRIALS[:6]}))
    assert not Path(config.output).exists()


def test_the_report_colours_runs_and_opens_them_where_they_differ(
    verifier, lines, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(samples, "_WORTH_FOLDING", 10)
    records = [{"task_id": t["job"], "reward": t["reward"], "traj": t["traj"]} for t in TRIALS]
    file, output = runs.write_jsonl(tmp_path / "all.jsonl", records), tmp_path / "page.html"
    runs.command(capsys, "report", verifier, "--data", file, "--output", output, "--cpu-devices", 1)
    page = output.read_text()
    chart = re.search("Values by turn</h3>(.*?)</figure>", page, re.DOTALL)[1]
    assert re.findall('<g class="(good|bad)', chart) == [
        ("bad", "good")[t["reward"]] for t in TRIALS
    ]
    assert "Validation auc" in page and MARKUP not in page

    mistakes = page.partition("Worst mistakes")[2].partition("<h3>")[0].split("<article>")[1:]
    wrong = [(x["score"] > 0.5) != t["reward"] for x, t in zip(lines, TRIALS, strict=True)]
    assert len(mistakes) == min(sum(wrong), 10) > 0
    for article in map(html.unescape, mistakes):
        own, other = (TRIALS[int(n) - 1] for n in re.findall(r"[Rr]ecord (\d+)", article))
        assert own["job"] == other["job"] and own["reward"] != other["reward"]
        in_view = re.sub("<details>.*?</details>", "", article, flags=re.DOTALL)
        assert f"task {own['job']}</h4>" in in_view and f"Book {own['job']}." in in_view
        for words in ("Be brief.", "Which day is it?"):
            assert article.count(words) == 1 and words not in in_view
        assert all(trial["traj"][3]["content"] in in_view for trial in (own, other))
