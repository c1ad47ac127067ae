"""A judge's metrics, against scikit-learn and SciPy on the probabilities of `transformers`."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn

import jaxrm
from jaxrm.inference.evaluation.statistics import acceptance
from tests.judges import references as ref
from tests.judges.references import HERE, QUESTIONS, RUBRIC, WORDINGS, exchange, user


def test_each_question_has_its_metrics(tiny, tmp_path):
    records = ref.labelled(12)
    for number, record in enumerate(records):
        record["questions"]["damage"]["label"] = number % 3 == 0
    shares, targets = {name: [] for name in QUESTIONS}, {name: [] for name in QUESTIONS}
    for record in records:
        for name, target in ref.targets_of(record):
            chat = [user(record["state"])]
            shares[name].append(ref.probabilities(tiny(), chat, *WORDINGS[name], temperature=2))
            targets[name].append(target)
    shares, targets = ({n: np.array(x, float) for n, x in d.items()} for d in (shares, targets))
    scorer, listing = jaxrm.Scorer(tiny(), temperature=2, **HERE), tmp_path / "worst.jsonl"
    found = scorer.evaluate(records, records_file=listing, against=jaxrm.Scorer(tiny(), **HERE))

    losses = np.concatenate([-(targets[n] * np.log(shares[n])).sum(1) for n in QUESTIONS])
    assert (found["answers"], found["loss"]) == pytest.approx((len(losses), losses.mean()), 1e-5)
    damage, team, anger = (found["questions"][name] for name in QUESTIONS)
    yes, is_true = shares["damage"][:, 1], targets["damage"][:, 1]
    assert damage["auc"] == pytest.approx(sklearn.roc_auc_score(is_true, yes))
    assert damage["brier"] == pytest.approx(sklearn.brier_score_loss(is_true, yes), 1e-4)
    assert damage["accuracy"] == pytest.approx(sklearn.accuracy_score(is_true, yes > 0.5))
    right, picked = targets["team"].argmax(1), shares["team"].argmax(1)
    assert team["accuracy"] == pytest.approx(sklearn.accuracy_score(right, picked))
    brier = sklearn.brier_score_loss(right, shares["team"][:, 1], scale_by_half=False)
    assert team["brier"] == pytest.approx(brier, 1e-4)
    top = shares["team"].max(1)
    bins = np.ceil(10 * top).astype(int)
    gaps = abs(np.bincount(bins, top) - np.bincount(bins, picked == right))
    assert team["ece"] == pytest.approx(gaps.sum() / len(top), 1e-4)
    levels = [own["anger"] @ np.arange(3) for own in (shares, targets)]
    assert anger["spearman"] == found["mean_spearman"] == pytest.approx(stats.spearmanr(*levels)[0])
    assert found["types"]["score"]["pearson"] == pytest.approx(stats.pearsonr(*levels)[0], 1e-3)
    assert found["against"]["difference"] == found["against"]["disagreement"] == 0
    worst = [json.loads(line)["loss"] for line in listing.read_text().splitlines()]
    assert len(worst) == 12 and worst == sorted(worst, reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_the_accepted_share_is_the_best_of_all_thresholds(seed):
    rng = np.random.default_rng(seed)
    sureness = rng.uniform(0.5, 1, 200).round(2)
    hits = (rng.random(200) < sureness**0.5).astype(float)
    fine = [t for t in sureness if hits[sureness >= t].mean() >= 0.95 - 1e-9]
    expected = {"accepted_at_5_percent": np.mean(sureness >= min(fine)), "accept_from": min(fine)}
    assert acceptance(sureness, hits, np.ones(200)) == pytest.approx(expected)
    assert acceptance(sureness, 0 * hits, np.ones(200))["accepted_at_5_percent"] == 0


def test_a_rubric_without_labels_gives_the_score_that_preferences_judge(judge, tiny):
    sides = [("one", "two"), ("red cat", "x"), ("up", "sun rain"), ("x", "red cat")]
    pairs = [{"prompt": "Hi", "chosen": a, "rejected": b, "rubric": RUBRIC} for a, b in sides]
    scores = np.array([[ref.reward(tiny(), exchange("Hi", x)) for x in pair] for pair in sides])
    assert judge.evaluate(pairs)["accuracy"] == pytest.approx(np.mean(scores[:, 0] > scores[:, 1]))
    with pytest.raises(jaxrm.UserError, match="records that lack a rubric"):
        judge.evaluate([*pairs, pairs[0] | {"rubric": None}])


def test_negative_scores_keep_their_order(judge):
    rubric = [{"criterion": "Is kind", "points": 1}, {"criterion": "Is rude", "points": -8}]
    records = [{"text": x, "rubric": rubric} for x in ("one", "two", "red cat", "x", "up", "sun")]
    scores = np.array([line["score"] for line in judge.score(records)])
    labelled = [
        r | {"label": int(s > np.median(scores))} for r, s in zip(records, scores, strict=True)
    ]
    assert scores.max() < 0 and judge.evaluate(labelled)["auc"] == 1


def test_a_number_is_a_level_even_if_it_describes_another(judge):
    def loss(label):
        question = {"type": "score", "criteria": ["1", "2", "good"], "label": label}
        return judge.evaluate([{"state": "Hi", "questions": {"q": question}}])["loss"]

    assert loss(2) == loss("2") == loss({"2": 1}) == loss("good") != loss(1)


def test_each_response_has_its_own_label(judge, tiny):
    rubric = [{"criterion": "Is kind", "label": [True, None, 0.25]}, "Is rude"]
    responses = ["one", "two", "red"]
    found = judge.evaluate([{"prompt": "Hi", "responses": responses, "rubric": rubric}])
    first, _, last = (ref.met(tiny(), exchange("Hi", x))[0] for x in responses)
    loss = -(np.log(first) + 0.25 * np.log(last) + 0.75 * np.log(1 - last)) / 2
    assert (found["answers"], found["dropped"]) == (2, 1)
    assert found["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize(
    ("name", "label", "words"),
    [
        ("damage", 2, "from 0 to 1"),
        ("damage", [1, 0], "a label or null for each of 1 responses"),
        ("team", "sales", r"one of \['billing', 'shipping'\]"),
        ("team", {"billing": 0.5}, "add up to 1"),
        ("anger", 3, "a level from 0 to 2"),
    ],
)
def test_a_wrong_label_is_refused_but_stops_no_scoring(judge, name, label, words):
    record = {"state": "Hi", "questions": {name: QUESTIONS[name] | {"label": label}}}
    with pytest.raises(jaxrm.UserError, match=f"in the question {name!r}.*{words}"):
        judge.evaluate([record])
    assert name in judge.score([record])[0]["answers"]
