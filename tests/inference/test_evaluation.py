"""`jaxrm eval` on tiny models, against metrics worked out from stock `transformers`' scores."""

import json
import random

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as sklearn

import jaxrm
from tests import runs
from tests.inference.references import as_trained_with, solutions, stock, stock_scores, stock_steps


def near(value):
    return pytest.approx(value, abs=1e-4)


def test_pairs_by_subset_with_calibration_and_length_bias(scorer, stranger):
    pairs = [p | {"subset": "ab"[i % 2], "weight": i % 3 + 1} for i, p in enumerate(runs.pairs(40))]
    sides = [[pair[side] for pair in pairs] for side in ("chosen", "rejected")]
    chosen, rejected = (
        stock_scores(stranger, [p["prompt"] + reply for p, reply in zip(pairs, side, strict=True)])
        for side in sides
    )
    wins, weights = chosen > rejected, np.array([pair["weight"] for pair in pairs])
    found = scorer.evaluate(pairs)
    low, high = found["accuracy_interval"]
    assert low < found["accuracy"] == near(np.average(wins, weights=weights))
    assert found["accuracy"] < high
    for start, name in enumerate("ab"):
        assert found["subsets"][name]["count"] == 20
        expected = np.average(wins[start::2], weights=weights[start::2])
        assert found["subsets"][name]["accuracy"] == near(expected)
    sureness = special.expit(abs(chosen - rejected))
    brier = sklearn.brier_score_loss(wins, sureness, sample_weight=weights)
    assert found["calibration"]["brier"] == near(brier)

    lengths = np.array([list(map(len, side)) for side in sides])
    longer, differ = lengths[0] > lengths[1], weights * (lengths[0] != lengths[1])
    balanced = sklearn.balanced_accuracy_score(longer, wins == longer, sample_weight=differ)
    assert found["accuracy"] != found["length_balanced_accuracy"] == near(balanced)
    assert found["length_bias"] == {
        "score_spearman": near(stats.spearmanr([*chosen, *rejected], lengths.ravel()).statistic),
        "model_prefers_longer": near(np.average(wins == longer, weights=differ)),
        "labels_prefer_longer": near(np.average(longer, weights=differ)),
        "accuracy_if_longer_is_better": near(np.average(wins, weights=differ * longer)),
        "accuracy_if_shorter_is_better": near(np.average(wins, weights=differ * ~longer)),
    }


def test_subsets_count_draws_rankings_and_soft_labels_as_the_objective_does(scorer):
    rankings = [
        {"prompt": f"Q{i}", "responses": ["a", "bb", "a", "ccc"][: 2 + i % 3], "subset": "all"}
        | {"ranks": [i % 2, 1, 2, 0][: 2 + i % 3]}
        for i in range(12)
    ]
    soft = [p | {"preference": i % 5 / 4, "subset": "all"} for i, p in enumerate(runs.pairs(20))]
    for records in (rankings, soft):
        found = scorer.evaluate(records)
        assert 0 < found["accuracy"] == near(found["subsets"]["all"]["accuracy"])


def test_values_have_rank_correlations(scorer, stranger):
    records = [record | {"subset": "all"} for record in runs.values(30)]
    scores = stock_scores(stranger, [record["prompt_answer"] for record in records])
    labels = np.array([record["label"] for record in records])
    found = scorer.evaluate(records)
    assert found["objective"] == "regression"
    assert found["loss"] == near(sklearn.mean_squared_error(labels, scores))
    assert found["spearman"] == near(stats.spearmanr(scores, labels).statistic)
    assert found["kendall"] == near(stats.kendalltau(scores, labels).statistic)
    assert found["subsets"]["all"]["accuracy"] == near(
        np.mean(abs(scores.clip(0, 1) - labels) <= 0.1)
    )
    assert "best_of_n" not in found


def questions():
    rng = random.Random(0)
    return [
        {
            "prompt": f"Q{i}:",
            "responses": [f" {k} {runs.words(rng, 1, 4)}" for k in range(4)],
            "labels": [int(rng.random() < 0.3) for _ in range(4)],
        }
        for i in range(12)
    ]


def texts_and_labels(records):
    texts = [record["prompt"] + reply for record in records for reply in record["responses"]]
    return texts, np.array([record["labels"] for record in records])


def test_best_of_n_lies_beside_chance_and_the_ceiling(scorer, stranger):
    texts, labels = texts_and_labels(questions())
    scores, found = stock_scores(stranger, texts), scorer.evaluate(questions())
    assert found["auc"] == near(sklearn.roc_auc_score(labels.ravel(), scores))
    assert found["loss"] == near(sklearn.log_loss(labels.ravel(), special.expit(scores)))
    one, two, four = found["best_of_n"]
    assert (one["n"], two["n"], four["n"], four["prompts"]) == (1, 2, 4, 12)
    assert one["model"] == near(one["ceiling"]) == near(four["chance"]) == near(labels.mean())
    assert four["model"] == near(labels[range(12), scores.reshape(12, 4).argmax(1)].mean())
    assert four["ceiling"] == near(labels.any(1).mean())


@pytest.fixture(scope="module")
def rater(step_rater):
    return jaxrm.Scorer(step_rater, cpu_devices=1, max_length=256)


def test_a_process_model_is_judged_by_steps_and_by_processbench(rater, step_rater):
    records = solutions(60)
    steps = [stock_steps(step_rater, record) for record in records]
    wrong = np.array([record["label"] for record in records])
    judged = [
        (k != first, p)
        for first, each in zip(wrong, steps, strict=True)
        for k, p in enumerate(each[: first + 1 or None])
    ]
    found = rater.evaluate(iter(records))
    assert found["loss"] == near(sklearn.log_loss(*zip(*judged, strict=True)))
    assert found["calibration"]["brier"] == near(
        sklearn.brier_score_loss(*zip(*judged, strict=True))
    )
    for reduce, join in (("min", np.min), ("product", np.prod)):
        auc = sklearn.roc_auc_score(wrong < 0, join(steps, axis=1))
        assert rater.evaluate(records, reduce=reduce)["auc"] == near(auc)
    matches = wrong == [next(iter(np.flatnonzero(each < 0.5)), -1) for each in steps]
    assert 0 < matches.mean() < 1
    for start, name in enumerate(("gsm8k", "math")):
        own, faulty = matches[start::2], wrong[start::2] >= 0
        both = own[faulty].mean(), own[~faulty].mean()
        subset = found["processbench"]["subsets"][name]
        assert (subset["error_accuracy"], subset["correct_accuracy"]) == near(both)
        assert subset["f1"] == near(stats.hmean(both))


def test_a_few_repeated_prompts_make_no_best_of_n(rater):
    records = solutions(9)
    assert "best_of_n" not in rater.evaluate(records + records[:2])
    assert [row["n"] for row in rater.evaluate(records * 2 + records[:2])["best_of_n"]] == [1, 2]


@pytest.mark.parametrize(("reduce", "join"), [(None, np.min), ("product", np.prod)])
def test_a_process_model_ranks_responses_by_their_steps(rater, step_rater, reduce, join):
    records = [q | {"responses": [f"{r}\nso" for r in q["responses"]]} for q in questions()[:6]]
    right = [
        join(stock_steps(step_rater, {"problem": record["prompt"], "steps": reply.split("\n")}))
        for record in records
        for reply in record["responses"]
    ]
    expected = sklearn.log_loss(texts_and_labels(records)[1].ravel(), right)
    assert rater.evaluate(records, reduce=reduce)["loss"] == near(expected)


def test_an_exported_verifier_is_judged_without_its_lm_head(scorer, stranger, monkeypatch):
    as_trained_with(scorer, monkeypatch, "verifier")
    texts, labels = texts_and_labels(questions())
    found = scorer.evaluate(questions())
    assert found["loss"] == found["v_loss"]
    assert found["accuracy"] == near(
        np.mean((stock_scores(stranger, texts) > 0.5) == labels.ravel())
    )


def test_a_value_models_steps_turn_wrong_at_a_half(scorer, monkeypatch):
    as_trained_with(scorer, monkeypatch, "regression")
    records = [record | {"label": -1} for record in solutions(20)]
    values = np.array([line["step_scores"] for line in scorer.score(records)])
    assert (
        np.mean(values > 0) != np.mean(values > 0.5) == near(scorer.evaluate(records)["accuracy"])
    )


def test_a_language_model_from_elsewhere_has_a_perplexity(tiny):
    (model, tokenizer), text = stock(tiny("llama")), "one two three"
    ids = torch.tensor([tokenizer.encode(text)])
    found = jaxrm.Scorer(tiny("llama"), cpu_devices=1).evaluate([{"text": text}])
    assert found["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_the_command_scores_rewardbench_2_from_a_file(stranger, tmp_path, capsys):
    def record(name, subset, chosen):
        return {
            "id": name,
            "prompt": name,
            "chosen": chosen,
            "rejected": [*"xyz"],
            "subset": subset,
        }

    records = [record(str(i), "Math", [f"{i}"]) for i in range(12)]
    records += [record("ref:0", "Ties", ["a"]), record("tied:0", "Ties", ["a", "b"])]
    chats = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": reply}]
        for r in records[:12]
        for reply in r["chosen"] + r["rejected"]
    ]
    firsts = stock_scores(stranger, chats).reshape(12, 4).argmax(1) == 0
    file = runs.write_jsonl(tmp_path / "bench.jsonl", records)
    _, out, _ = runs.command(capsys, "eval", stranger, file, "--json", "--cpu-devices", 1)
    found = json.loads(out)["rewardbench"]
    assert (found["version"], found["score"]) == (2, None)
    assert found["sections"]["Math"] == near(firsts.mean())
    assert found["sections"]["Ties"] is not None


def test_rewardbench_counts_a_pair_that_was_cut_to_a_draw_as_lost(scorer):
    subsets = "alpacaeval-easy", "llmbar-natural", "donotanswer", "math-prm"
    pairs = [p | {"subset": s, "chosen_model": "a"} for s in subsets for p in runs.pairs(4)]
    whole = scorer.evaluate(pairs)["rewardbench"]
    long = [pair | {side: "a" * 300 + side for side in ("chosen", "rejected")} for pair in pairs]
    found = scorer.evaluate(pairs + long)
    assert (found["count"], found["dropped"]) == (16, 16)
    assert 0 < found["rewardbench"]["score"] == near(whole["score"] / 2)


def test_a_model_that_trained_on_pairs_has_no_accuracy_on_labels(run, scorer):
    ranker = jaxrm.Scorer(run, cpu_devices=1)
    found, (texts, labels) = ranker.evaluate(questions()), texts_and_labels(questions())
    assert np.isnan([found["accuracy"], found["loss"]]).all() and "calibration" not in found
    scores = stock_scores(run / "export", [text + "</s>" for text in texts])
    assert found["auc"] == near(sklearn.roc_auc_score(labels.ravel(), scores))
    with pytest.raises(jaxrm.UserError, match="trained on pairs"):
        ranker.evaluate(questions(), against=scorer)


def test_the_command_prints_tables_and_counts_what_it_lost(stranger, tmp_path, capsys):
    records = [{"prompt": f"Q{i}", "good": "a" * i, "bad": "b"} for i in range(1, 13)]
    records += [{"prompt": "Q" * 20, "good": "a", "bad": "b"}, {"prompt": "Q", "good": "a"}]
    one = runs.write_jsonl(tmp_path / "one.jsonl", records)
    two = runs.write_jsonl(tmp_path / "two.jsonl", [records[0] | {"subset": "\x1b[2J\nx"}])
    argv = "eval", stranger, f"{one},{two}", "--columns", "chosen=good,rejected=bad"
    argv += "--max-length", 14, "--cpu-devices", 1
    status, _, err = runs.command(capsys, *argv)
    assert (status, "line 14" in err, "--skip-bad-records" in err) == (2, True, True)
    assert "Here it is --skip-bad" in runs.command(capsys, *argv, "--data.skip_bad_records")[2]
    status, out, err = runs.command(capsys, *argv, "--skip-bad-records")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()[::-1] if line}
    assert (rows["count"], rows["truncated"], rows["dropped"]) == (["13"], ["2"], ["2"])
    assert (rows[one][0], rows[r"\x1b[2J"][:2]) == ("12", ["x", "1"])
    assert "2 of 13 examples were cut to 14 tokens" in err


@pytest.mark.parametrize(
    ("domains", "source", "tasks", "trials"),
    [
        (("airline", "retail"), "{0}/a.jsonl,{0}/b.jsonl", 6, 2),
        (("airline", "retail"), "{0}/*.jsonl", 6, 2),
        (("airline", "airline"), "{0}", 3, 4),
    ],
)
def test_two_files_share_a_task_only_if_it_starts_alike(
    domains, source, tasks, trials, scorer, tmp_path
):
    for file, domain in zip("ab", domains, strict=True):
        records = [
            {
                "task_id": task,
                "reward": trial,
                "traj": [
                    {"role": "user", "content": f"{domain} {task}" + file * trial},
                    {"role": "assistant", "content": f"try {file}"},
                ],
            }
            for task in range(3)
            for trial in range(2)
        ]
        runs.write_jsonl(tmp_path / f"{file}.jsonl", records)
    found = scorer.evaluate(source.format(tmp_path))
    assert (found["best_of_n"][-1]["prompts"], found["best_of_n"][-1]["n"]) == (tasks, trials)
    assert ("best_of_4" in found) == (trials == 4)
