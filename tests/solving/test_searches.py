"""Each search method's choices, on examples that are worked by hand."""

import pytest

from jaxrm.errors import UserError
from tests.solving.scripted import search

VOTERS = {"": ["a #### 5", "b #### 7", "c #### 7.0", "d #### 9", "e #### 9", "f #### 9"]}
VOTES = dict(zip(VOTERS[""], [0.9, 0.6, 0.5, 0.3, 0.3, 0.3], strict=True))


@pytest.mark.parametrize(
    ("method", "response", "correct"),
    [
        ("best_of_n", "a #### 5", False),
        ("weighted_vote", "b #### 7", True),  # 7 and 7.0 have 1.1 together.
        ("majority", "d #### 9", False),
    ],
)
def test_whole_solutions(method, response, correct):
    assert search(VOTERS, VOTES, method=method, samples=6).line == {
        "id": 0,
        "question": "Q?",
        "method": method,
        "samples": 6,
        "response": response,
        "answer": response[-1],
        "score": VOTES[response],
        "correct": correct,
        "tokens": 18,
    }


def test_logits_vote_as_probabilities():
    """As they are, two logits of -0.5 would add up to less than one of -0.2."""
    scores = {"a #### 5": -0.2, "b #### 7": -0.5, "c #### 7": -0.5}
    found = search(
        {"": list(scores)},
        scores,
        {"score_spec": {"read_at": "tokens", "scale": "log_odds"}},
        method="weighted_vote",
        samples=3,
    )
    assert (found.line["answer"], found.line["score"]) == ("7", -0.5)


def test_solutions_without_an_answer_are_no_majority():
    scores = {"no idea": 0.9, "#### 7": 0.1}
    script = {"": ["no idea", "no idea", "#### 7"]}
    assert search(script, scores, method="majority", samples=3).line["correct"]


@pytest.mark.parametrize(
    "method", ["best_of_n", "weighted_vote", "majority", "beam", "dvts", "mcts"]
)
def test_a_cut_solution_is_picked_only_if_none_finished(method):
    scores = {"#### 5 ...": 1.0, "#### 7": 0.1}
    script = {"": ["#### 5 ...", "#### 5 ...", "#### 7"]}
    line = search(script, scores, method=method, samples=3, width=3).line
    assert (line["response"], "cut" in line) == ("#### 7", False)
    found = search({"": ["#### 5 ..."]}, scores, method=method, samples=3, width=3)
    assert found.line["cut"]
    assert found.rated[0] == [{"question": "Q?", "unfinished": ["#### 5 ..."]}]


def test_samples_that_methods_share_are_counted_once(caplog):
    scores = {"#### 5 ...": 1.0, "#### 7": 0.1}
    search({"": ["#### 5 ...", "#### 7", "#### 7"]}, scores, method="majority,best_of_n", samples=3)
    assert "1 of 3 solutions were cut" in caplog.text


TREE = {
    "": ["a\n", "b\n", "c\n", "d\n"],
    "a\n": ["aa\n", "ab\n"],
    "b\n": ["ba\n", "#### 1"],
    "c\n": ["#### 7", "#### 7"],
    "a\naa\n": ["#### 2", "#### 3"],
    "a\nab\n": ["#### 4", "#### 5"],
}
VALUES = {"a": 0.9, "b": 0.8, "c": 0.5, "d": 0.1, "aa": 0.7, "ab": 0.6, "ba": 0.4}
VALUES |= {f"#### {n}": v for n, v in {1: 0.3, 2: 0.2, 3: 0.1, 4: 0.65, 5: 0.2, 7: 0.95}.items()}


def test_beam_keeps_the_best_of_all_candidates():
    line, asked, rated = search(TREE, VALUES, method="beam", samples=4, width=2)
    assert asked == [[("", 4)], [("a\n", 2), ("b\n", 2)], [("a\naa\n", 2), ("a\nab\n", 2)]]
    assert (line["response"], line["score"], line["tokens"]) == ("a\nab\n#### 4", 0.65, 17)
    assert [len(records) for records in rated] == [4, 4, 4]
    assert rated[1][2:] == [
        {"question": "Q?", "unfinished": ["b\nba\n"]},
        {"question": "Q?", "response": "b\n#### 1"},
    ]


def test_beam_picks_a_solution_that_it_set_aside():
    line = search(TREE, VALUES | {"#### 1": 0.7}, method="beam", samples=4, width=2).line
    assert line["response"] == "b\n#### 1"


def test_equal_candidates_take_one_place_in_the_beam():
    script = TREE | {"": ["a\n", "a\n", "a\n", "c\n"]}
    line, asked, _ = search(script, VALUES, method="beam", samples=4, width=2)
    assert (asked[1], line["correct"]) == ([("a\n", 2), ("c\n", 2)], True)


def test_dvts_keeps_the_best_of_each_tree():
    """Beam search drops c. Here it is the best of its own tree."""
    line, asked, _ = search(TREE, VALUES, method="dvts", samples=4, width=2)
    assert asked == [[("", 2), ("", 2)], [("a\n", 2), ("c\n", 2)], [("a\naa\n", 2)]]
    assert (line["response"], line["correct"]) == ("c\n#### 7", True)


@pytest.mark.parametrize(
    ("reduce", "response", "score"),
    [("last", "c\n#### 7", 0.95), ("min", "a\n#### 4", 0.65), ("product", "a\n#### 4", 0.585)],
)
def test_reduce_joins_the_scores_of_steps(reduce, response, score):
    line = search({"": ["c\n#### 7", "a\n#### 4"]}, VALUES, samples=2, reduce=reduce).line
    assert (line["response"], line["score"]) == (response, pytest.approx(score))


def test_mcts_tries_what_it_has_not_visited_and_stops_at_a_good_solution():
    """It rolls out from a, then takes b. In round 3, a has 0.8 + 0.82, and c 0.7 + 1."""
    script = TREE | {"b\nba\n": ["#### 2"]}
    line, asked, _ = search(script, VALUES | {"c": 0.7}, method="mcts", samples=10)
    assert [request for (request,) in asked] == [
        *[("", 3), ("a\n", 1), ("a\naa\n", 1)],
        *[("b\n", 3), ("b\nba\n", 1)],
        ("c\n", 3),
    ]
    assert line["response"] == "c\n#### 7"


@pytest.mark.parametrize(("ahead", "third"), [(0.1, "b\n"), (0.8, "a\n")])
def test_mcts_mixes_a_rollout_into_the_value(ahead, third):
    """After two rounds both have one visit. b has 0.6, and a has (0.8 + ahead) / 2."""
    script = {"": ["a\n", "b\n"], "a\n": ["#### 1"], "b\n": ["ba\n"], "b\nba\n": ["#### 2"]}
    values = {"a": 0.8, "b": 0.7, "#### 1": ahead, "ba": 0.6, "#### 2": 0.6}
    asked = search(script, values, method="mcts", samples=3, width=2).asked
    expanded = [text for ((text, samples),) in asked if samples == 2]
    assert expanded == ["", "b\n", {"a\n": "a\n", "b\n": "b\nba\n"}[third]]


def test_mcts_does_not_stop_at_an_unfinished_solution():
    script = {"a\n" * n: ["a\n"] for n in range(6)} | {"a\n" * 6: ["#### 7"]}
    assert search(script, VALUES | {"a": 1.0}, method="mcts", samples=1).line["correct"]


def test_steps_share_the_limit_on_new_tokens():
    script = {"a\n" * n: ["a\n"] for n in range(3)}
    line = search(script, VALUES, method="beam", samples=1, max_new_tokens=3).line
    assert (line["response"], line["cut"], line["correct"]) == ("a\na\na\n", True, False)


def test_a_stop_text_may_span_two_steps():
    script = {"": ["#### 7\n"], "#### 7\n": ["Q: next\n"]}
    line = search(script, VALUES, method="beam", samples=1, stop=["\nQ:"]).line
    assert (line["response"], "cut" in line) == ("#### 7", False)


def test_without_a_right_answer_nothing_is_judged():
    line = search(VOTERS, VOTES, record={"question": "Q?", "id": "mine"}, samples=2).line
    assert (line["id"], "correct" in line) == ("mine", False)


def test_a_model_that_only_knows_endings_searches_by_steps_only_when_told_how():
    about = {"score_spec": {"read_at": "end", "scale": "value"}, "terminator": "</s>"}
    with pytest.raises(UserError, match="--end-unfinished false"):
        search(TREE, VALUES, about, method="dvts", samples=4, width=2)
    assert search(VOTERS, VOTES, about, samples=2).line == search(VOTERS, VOTES, samples=2).line
    bare = search(TREE, VALUES, about, method="dvts", samples=2, width=2, end_unfinished=False)
    assert bare.rated[0][0] == {"question": "Q?", "unfinished": ["a\n"]}
    rated = search(
        TREE, VALUES, about, method="dvts", samples=2, width=2, end_unfinished=True
    ).rated
    assert rated[0][0] == {"question": "Q?", "response": "a\n"}
