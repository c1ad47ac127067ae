"""Each labelling method's records, on examples that are worked by hand."""

import pytest

from jaxrm import UserError
from tests.solving.scripted import PROBLEM, label

RIGHT, WRONG = "#### 7", "#### 0"


def test_outcome():
    (line,) = label({"": [f"a\n{RIGHT}", WRONG, "on and ..."]}, samples=3).line
    assert line == {
        "question": "Q?",
        "ground_truth": "7",
        "outputs": [
            {"response": f"a\n{RIGHT}", "label": True},
            {"response": WRONG, "label": False},
            {"response": "on and ...", "label": False, "cut": True},
        ],
    }


@pytest.mark.parametrize(
    ("hard", "labels"), [(False, [[0.75, 0, 0], [0.75, 1]]), (True, [[1, 0, 0], [1, 1]])]
)
def test_rollouts(hard, labels):
    script = {"": [f"a\nb\n{WRONG}", f"a\n{RIGHT}"], "a\n": [RIGHT] * 3 + [WRONG]}
    lines, asked, _ = label(
        script | {"a\nb\n": [WRONG]}, method="rollouts", samples=2, rollouts=4, hard=hard
    )
    assert [line["labels"] for line in lines] == labels
    assert [line["completions"] for line in lines] == [["a", "b", WRONG], ["a", RIGHT]]
    assert [line["outcome"] for line in lines] == [False, True]
    assert asked[1] == [("a\n", 4), ("a\nb\n", 4)]


@pytest.mark.parametrize(
    "own",
    [
        {"steps": ["a", WRONG]},
        {"completions": ["a\n", WRONG], "labels": [0, 1]},
        {"response": f"a\n{WRONG}"},
        {"responses": [f"a\n{WRONG}"]},
        {"outputs": [{"response": f"a\n{WRONG}", "label": True}]},
    ],
)
def test_the_step_methods_take_a_files_own_solutions(own):
    (line,) = label({"a\n": [RIGHT, WRONG]}, [PROBLEM | own], method="rollouts").line
    assert (line["completions"], line["labels"]) == (["a", WRONG], [0.5, 0])


def test_the_last_step_of_a_cut_solution_has_no_label():
    (line,) = label({"": ["a\nb ..."], "a\n": [RIGHT]}, method="rollouts", samples=1).line
    assert (line["labels"], line["cut"]) == ([1, None], True)


def test_a_step_with_no_room_for_a_rollout_has_no_label():
    """The context cuts the rollouts after b short, and --max-new-tokens those after a."""
    script = {"a\n": ["1 2 3 ..."], "a\nb\n": ["1 ..."], "a\nb\nc\n": [None]}
    records = [PROBLEM | {"steps": ["a", "b", "c", WRONG]}]
    for method, labels in [("rollouts", [0, None, None, 0]), ("bisect", [None] * 3 + [False])]:
        (line,) = label(script, records, method=method, max_new_tokens=4).line
        assert line["labels"] == labels


def test_a_prompt_with_no_room_is_refused_or_passed_over(caplog):
    records = [PROBLEM, {"prompt": "Q?\nlong", "answer": 7}, PROBLEM]
    script = {"": [RIGHT], "long": [None]}
    with pytest.raises(UserError, match=r"record 2: .* --skip-long-prompts"):
        label(script, records)
    lines = label(script, records, skip_long_prompts=True).line
    assert [line["question"] for line in lines] == ["Q?"] * 2
    assert "record 2: passed over" in caplog.text
    with pytest.raises(UserError, match="Every prompt is too long"):
        label(script, records[1:2], skip_long_prompts=True)


def test_only_right_solutions_are_kept_and_completed():
    script = {"": [f"a\n{RIGHT}", f"b\n{WRONG}"], "a\n": [RIGHT]}
    options = {"samples": 2, "only_right": True}
    (line,) = label(script, [PROBLEM, PROBLEM | {"answer": 3}], **options).line
    assert line["outputs"] == [{"response": f"a\n{RIGHT}", "label": True}]
    (line,) = label(script, method="rollouts", **options).line
    assert line["labels"] == [1, 1]
    (line,) = label({}, [PROBLEM | {"responses": script[""]}], method="rest_mcts", **options).line
    assert (line["response"], line["label"]) == (f"a\n{RIGHT}", 1)


@pytest.mark.parametrize("first_wrong", range(8))
def test_bisect_finds_the_first_error_among_eight_steps_in_three_tries(first_wrong):
    script = {"s\n" * n: [WRONG, RIGHT if n <= first_wrong else WRONG] for n in range(1, 8)}
    record = PROBLEM | {"steps": [*["s"] * 7, WRONG]}
    (line,), asked, _ = label(script, [record], method="bisect", rollouts=2)
    assert line["labels"] == [True] * first_wrong + [False] + [None] * (7 - first_wrong)
    assert (len(asked), asked[0]) == (3, [("s\n" * 4, 2)])


def test_bisect_spends_nothing_on_a_right_solution():
    (line,), asked, _ = label({}, [PROBLEM | {"steps": ["a", "b", RIGHT]}], method="bisect")
    assert (line["labels"], asked) == ([True] * 3, [])


def test_rest_mcts_values():
    solutions = [f"a\nb\nc\n{RIGHT}", f"a\nd\n{RIGHT}", f"a\nb\ne\n{WRONG}", f"f\n{WRONG}"]
    lines = label({}, [PROBLEM | {"responses": solutions}], method="rest_mcts").line
    a = 1 / 3  # Its nearest right leaf is three steps away, by d.
    b = a + (1 - a) / 3
    e = b - (1 - b) / 3
    assert {line["response"]: line["label"] for line in lines} == pytest.approx(
        {
            "a\n": a,
            "a\nb\n": b,
            "a\nb\nc\n": b + (1 - b) / 2,
            f"a\nb\nc\n{RIGHT}": 1,
            "a\nb\ne\n": e,
            f"a\nb\ne\n{WRONG}": e - (1 - e) / 3,
            "a\nd\n": a + (1 - a) / 2,
            f"a\nd\n{RIGHT}": 1,
            "f\n": 0,
            f"f\n{WRONG}": 0,
        }
    )


def test_rest_mcts_shares_its_attempts_out_among_branches():
    script = {"": ["a\n", "b\n"], "a\n": ["c\n", RIGHT], "b\n": [WRONG], "a\nc\n": [f"d\n{WRONG}"]}
    lines, asked, _ = label(script, method="rest_mcts", samples=3)
    assert asked == [[("", 2)], [("a\n", 2)], [("b\n", 1), ("a\nc\n", 1)]]
    assert {line["response"]: line["label"] for line in lines}["a\n"] == 0.5


def fragile(record, response):
    return 1 / (not response.endswith("?")) and response.endswith(RIGHT)


def test_a_failed_check_is_not_a_wrong_solution(caplog):
    (line,) = label({"": [RIGHT, "?", WRONG]}, check=fragile, samples=3).line
    assert [output["label"] for output in line["outputs"]] == [True, False]
    assert "failed once: it raised ZeroDivisionError" in caplog.text
    records = [PROBLEM | {"steps": ["a", "b", WRONG]}]
    script = {"a\n": [RIGHT, "?"], "a\nb\n": ["?", WRONG]}
    for options, labels in [
        ({"method": "rollouts"}, [1, 0, 0]),
        ({"method": "rollouts", "hard": True}, [True, None, False]),
        ({"method": "bisect"}, [True, None, False]),
    ]:
        assert label(script, records, fragile, **options).line[0]["labels"] == labels


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"question": "Q?"}, {}, "there is no right answer"),
        ({"answer": "7"}, {}, "there is no prompt"),
        (PROBLEM | {"answer": [1, 2]}, {}, "should be text or a number"),
        (PROBLEM, {"method": "beam"}, "--method must be one of"),
        (PROBLEM, {"samples": 10**9}, "--samples must be at most 65536"),
        (PROBLEM, {"hard": True}, "--hard is for"),
        (PROBLEM, {"answer_pattern": "("}, "no regular expression"),
        (PROBLEM, {"check": "missing.py:f"}, "no such file"),
    ],
)
def test_mistakes_are_named_before_anything_is_drawn(record, options, message):
    with pytest.raises(UserError, match=message):
        label({}, [PROBLEM, record], **options)
