"""Answers, and the checkers that judge them."""

import contextlib
import json

import pytest

from jaxrm import RunError, UserError
from jaxrm.solving.answers import Answers, normal_form
from jaxrm.solving.checker import Checker
from tests.solving.scripted import PROBLEM, label


@pytest.mark.parametrize(
    ("response", "pattern", "answer"),
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}.", "", r"\frac{1}{2}"),
        (r"\boxed{\{1\}}", "", r"\{1\}"),
        (r"\boxed{1}, no: \boxed{2", "", None),
        ("#### 1\n#### 1,000 \nThanks", "", "1,000"),
        ("It is 7.", "", None),
        ("A: 1\nA: 2\n#### 3", r"^A: (.*)", "2"),
        ("3 or 4", r"\d", "4"),
    ],
)
def test_a_responses_answer(response, pattern, answer):
    assert Answers(pattern).of(response) == answer


def test_equal_values_have_one_form():
    groups = [
        ["1000", "$1,000.00", "1e3", r"\text{1000}", "1000."],
        ["0.5", ".50", "1/2", r"\dfrac{1}{2}"],
        ["-0.5", r"-\frac{1}{2}", "\N{MINUS SIGN}0.5"],
        ["x + 1", "x+1"],
        *[["1, 000"], ["1,5"], ["15"], ["1 5"], ["1/0"], ["50%"], ["50"]],
    ]
    forms = [{normal_form(answer) for answer in group} for group in groups]
    assert [len(own) for own in forms] == [1] * len(groups)
    assert len(set().union(*forms)) == len(groups)


def verdicts(responses, record=PROBLEM, **options):
    (line,) = label({"": responses}, [record], samples=len(responses), **options).line
    return {output["response"]: output["label"] for output in line["outputs"]}


def test_math_knows_what_exact_does_not():
    record = PROBLEM | {"answer": r"So it is \boxed{\frac{\sqrt{2}}{2}}"}
    responses = [r"\boxed{\frac{1}{\sqrt{2}}}", r"\boxed{\sqrt{2}}", "none"]
    assert list(verdicts(responses, record, check="math").values()) == [True, False, False]
    assert not any(verdicts(responses, record).values())
    with contextlib.closing(Checker("math", 30, Answers())) as checker:
        keys, failures = checker.group([r"2\sqrt{2}", "3", r"\sqrt{8}"])
    assert (keys[0] == keys[2] != keys[1], failures) == (True, [])


def test_the_answers_of_real_gsm8k_solutions_agree_with_their_labels(shared_data):
    lines = (shared_data / "gsm8k/solutions_test.jsonl").read_text().splitlines()
    for record in map(json.loads, lines[:100]):
        expected = {output["response"]: output["label"] for output in record["outputs"]}
        if right := [response for response, is_right in expected.items() if is_right]:
            problem = PROBLEM | {"answer": right[0].rpartition("A: ")[2]}
            assert verdicts(list(expected), problem, answer_pattern="^A: (.*)") == expected


CHECKER = """
import os, time

def check(record, response):
    print("noise")
    if response == "hang":
        time.sleep(600)
    if response == "crash":
        os._exit(1)
    return {"yes": record["mine"] == [1], "no": False, "vague": "True"}[response]
"""


def test_a_checker_that_raises_hangs_or_dies_is_counted_and_named(tmp_path, caplog, capfd):
    (tmp_path / "mine.py").write_text(CHECKER)
    options = {"check": f"{tmp_path}/mine.py:check", "check_timeout": 1}
    record = {"question": "Q?", "mine": [1]}
    found = verdicts(["hang", "yes", "crash", "raise", "vague", "no"], record, **options)
    assert found == {"yes": True, "no": False}
    for said in ("timed out after 1 s", "process died", "KeyError", "returned 'True'", "4 checks"):
        assert said in caplog.text
    assert capfd.readouterr().out == ""
    with pytest.raises(RunError, match="failed on every solution"):
        verdicts(["raise"], record, **options)
    with pytest.raises(UserError, match="no function other"):
        verdicts(["yes"], record, check=f"{tmp_path}/mine.py:other")
