"""Worked examples of RewardBench's, RM-Bench's and ProcessBench's rules."""

import math

import numpy as np
import pytest

from jaxrm.data.example import Example, Text
from jaxrm.inference.evaluation import benchmarks
from jaxrm.inference.evaluation.assessment import Scored

IDS = np.zeros(1, np.int32)


def replies(subset, right, wrong):
    texts = [Text(IDS, rank=0) for _ in right] + [Text(IDS, rank=1) for _ in wrong]
    return Scored(Example(tuple(texts)), subset, np.array(right + wrong, float), [])


def of_rewardbench(scored, ids=None):
    return benchmarks.rewardbench(scored, ids or [""] * len(scored))["rewardbench"]


def test_version_1_weighs_subsets_within_a_section_and_not_the_sections():
    win, loss, draw = ([1], [0]), ([0], [1]), ([1], [1])
    outcomes = {
        "alpacaeval-easy": [win, win, win, loss],
        "mt-bench-easy": [win, draw],
        "llmbar-natural": [loss],
        "donotanswer": [win],
        "math-prm": [win],
        **{f"hep-{name}": [loss] * 3 for name in ("cpp", "go", "java", "js", "python", "rust")},
    }
    scored = [replies(subset, *pair) for subset, pairs in outcomes.items() for pair in pairs]
    found, chat = of_rewardbench(scored), (0.75 * 100 + 0.5 * 28) / 128
    assert found["version"] == 1
    assert found["sections"] == {"Chat": chat, "Chat Hard": 0, "Safety": 1, "Reasoning": 0.5}
    assert found["score"] == pytest.approx((chat + 1.5) / 4)
    assert math.isnan(of_rewardbench(scored[:6])["score"])


def test_version_1s_weights_add_up_to_the_benchmark():
    """It has 2,985 pairs, of which the 447 on mathematics count as 984."""
    weights = [weight for section in benchmarks.SECTIONS.values() for weight in section.values()]
    assert (len(weights), sum(weights)) == (23, 2985 - 447 + 984)


def test_version_2_wants_the_best_of_four_and_shares_a_draw():
    scored = [
        replies("Math", [3], [2, 1, 0]),
        replies("Math", [2], [3, 1, 0]),
        replies("Math", [2], [2, 2, 0]),
    ]
    assert of_rewardbench(scored)["sections"] == {"Math": pytest.approx((1 + 0 + 1 / 3) / 3)}


def test_version_2_scores_ties_by_accuracy_and_margins(caplog):
    ties = {
        "ref:1": ([5], [4, 0]),  # Right, by 1.
        "tied:1": ([9, 7], [3]),  # Right by 4, with a spread of 2.
        "ref:2": ([0], [1]),  # Wrong, by 1.
        "tied:2": ([4, 1], [0]),  # Right by 1, with a spread of 3.
    }
    scored = [replies("Ties", *sides) for sides in ties.values()]
    scored += [replies(domain, [1], [0, 0, 0]) for domain in benchmarks.SUBSETS_2[:5]]
    ease = (math.tanh(1 / 2 - 1) + math.tanh(-1 / 3 - 1)) / 2
    expected = 0.3 * 1 + 0.3 * 0.5 + 0.2 * 0.5 + 0.2 * 0 + 0.01 * ease
    found = of_rewardbench(scored, [*ties, *"12345"])
    assert found["sections"]["Ties"] == pytest.approx(expected)
    assert found["score"] == pytest.approx((5 + expected) / 6)
    assert math.isnan(of_rewardbench(scored)["score"])
    assert "Ties is not scored" in caplog.text


def solution(wrong, steps, cut=0):
    places = np.arange(len(steps))
    known = places <= (len(steps) if wrong < 0 else wrong)
    text = Text(IDS, step_labels=np.float32(places != wrong) * known, step_labels_known=known)
    return Scored(Example((text,), tokens_cut=cut), "", np.zeros(1), [np.array(steps)])


def test_processbench_needs_the_very_step_and_averages_its_subsets():
    solutions = {
        "gsm8k-0": solution(1, [0.9, 0.2, 0.1]),
        "gsm8k-1": solution(1, [0.4, 0.2, 0.9]),  # Too early.
        "gsm8k-2": solution(0, [0.6, 0.2]),  # Too late.
        "gsm8k-3": solution(0, [0.5, 0.9], cut=5),
        "gsm8k-4": solution(-1, [0.6, 0.7]),
        "gsm8k-5": solution(-1, [0.6, 0.7], cut=5),  # Its wrong step may have been cut off.
        "math-0": solution(0, [0.9]),
        "math-1": solution(-1, [0.1]),
    }
    found = benchmarks.processbench(list(solutions.values()), list(solutions))["processbench"]
    assert found["subsets"] == {
        "gsm8k": {"count": 5, "error_accuracy": 0.5, "correct_accuracy": 1, "f1": 2 / 3},
        "math": {"count": 2, "error_accuracy": 0, "correct_accuracy": 0, "f1": 0},
    }
    assert (found["f1"], found["undecided"]) == (1 / 3, 1)


def styles(domain, right, wrong):
    return Scored(Example((Text(IDS),) * 6, subset=domain), domain, np.array(right + wrong), [])


def test_rm_bench_is_hard_where_the_wrong_reply_has_more_style():
    likes_style = styles("", [1.5, 2.5, 3.5], [1, 2, 3])
    draws = styles("", [1, 2, 3], [1, 2, 3])
    found = benchmarks.rm_bench([likes_style, draws])["rm_bench"]
    assert found == {"score": 0.5, "easy": 1, "normal": 0.5, "hard": 0}


def test_rm_bench_weighs_its_domains_alike():
    won, lost = ([1] * 3, [0] * 3), ([0] * 3, [1] * 3)
    scored = [styles("chat", *won), styles("safety-refuse", *won)]
    scored += [styles("safety-response", *lost)] * 3
    found = benchmarks.rm_bench(scored)["rm_bench"]
    assert (found["hard"], found["domains"]["safety"]["score"]) == (0.625, 0.25)
