"""Where an answer is found, and which answers are equal."""

import contextlib
import json
import sys

import pytest

from jaxrm.errors import UserError
from jaxrm.solving.answers import AnswerExtractor
from jaxrm.solving.checker import Checker
from jaxrm.solving.equality import are_equal, equal_without_algebra, normalize
from tests.solving.scripted import PROBLEM, label, verdicts


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        (r"\boxed{1}. No: \boxed{\frac{1}{2}}.", [r"\frac{1}{2}"]),
        (r"\boxed{\{1\}}", [r"\{1\}"]),
        (r"\boxed{y = \boxed{3}}", ["3"]),
        (r"\boxed{1}, no: \boxed{2", []),
        (r"In \boxed{} as asked: \fbox{6}", ["6"]),
        ("It is 7.", []),
        # Without braces.
        (r"So $\boxed 71$.", ["71"]),
        (r"So \(\boxed -1.5\), I think", ["-1.5"]),
        (r"So \boxed\frac{1}{9}.", [r"\frac{1}{9}"]),
        # Several boxes.
        (r"Try \boxed{0}. Take \boxed{3.5} or maybe \boxed{4}.", ["3.5", "4"]),
        ("So\n\\[ \\boxed{3} \\]\nand\n\\[ \\boxed{4} \\]", ["3", "4"]),
        ("Half: \\boxed{3}\nAll: \\boxed{6}", ["6"]),
        (r"So \boxed{\frac12}, that is \boxed{0.5}", ["0.5"]),
        (r"So \boxed{x = 2} or \boxed{y = 2}", ["x = 2", "y = 2"]),
        # Hashes.
        ("#### 1\n#### 1,000 \nThanks", ["1,000"]),
        ("#### 1\nOr rather \\boxed{2}", ["2"]),
        ("\\boxed{2} is half.\n#### 4", ["4"]),
        (r"#### \boxed{2} hens", ["2"]),
        ("####\n9", ["9"]),
        ("#### 9 which is all of them", ["9"]),
        ("#### 9. It took 3 steps", ["9"]),
        ("#### 9 or 10", ["9 or 10"]),
        ("#### 2 and a half", ["2 and a half"]),
        ("It is blue.\n#### blue", ["blue"]),
        ("#### B\nBye", ["B"]),
        # Headings.
        ("#### Step 1: add\nWe add.", []),
        ("#### 2. Multiply them\nWe do.", []),
        ("\\boxed{9}\n\n#### Proof\nClear.\n\n#### Notes", ["9"]),
        ("#### Setup\nFine.\n### **Final Answer:**\n\n\\[\n9\n\\]", ["9"]),
        ("#### Final answer: 9\nBye", ["9"]),
        ("#### Answer\nblue\n\nBye", ["blue"]),
        ("\\boxed{9}\n### Final Answer\n**9** hens in 3 coops", ["9"]),
        ("**Final Answer:** 9", ["9"]),
        ("**Final Answer**\n\n9\nBye", ["9"]),
        ("### \N{WHITE HEAVY CHECK MARK} Final Answer: 9", ["9"]),
        ("Final Answer: The final answer is $9$. I hope it is correct.", ["$9$"]),
        ("\\boxed{9}\nFinal answer: 9 (rounded)", ["9"]),
        ("The final answer depends on it.", []),
        (r"\boxed{9}. That is within \boxed{}.", ["9"]),
        ("#### Answer check\nIt holds.", []),
        ("\\boxed{9}\n#### Final answer\nShe has 9 hens.", ["9"]),
    ],
)
def test_a_replys_answer(reply, parts):
    assert AnswerExtractor().parts(reply) == parts


def test_a_pattern_applies_to_a_worked_right_answer_and_not_to_a_bare_one():
    assert AnswerExtractor(r"^Z: (.*)").parts("Z: 1\nZ: 2\n#### 3") == ["2"]
    assert AnswerExtractor(r"^Z: (.*)").expected("Add them.\nZ: 2") == "2"
    assert AnswerExtractor(r"^Z: (.*)").expected("Add them.\n#### 3") == "3"
    digits = AnswerExtractor(r"\d+")
    assert digits.parts("3 or 4") == ["4"]
    assert [digits.expected(t) for t in ("3/4", r"\frac{3}{4}")] == ["3/4", r"\frac{3}{4}"]


EQUAL = [
    ["1000", "$1,000.00", "1e3", r"\text{1000}", "1000.", "10^3", r"1,\!000", "1 thousand"],
    ["0.5", ".50", "1/2", r"\dfrac{1}{2}", r"\frac12", r"\frac 1{2}", r"5 \cdot 10^{-1}"],
    ["-0.5", r"-\frac{1}{2}", "\N{MINUS SIGN}0.5", "-5E-1", "t = -0.5"],
    ["1.5", r"1\frac{1}{2}"],
    ["x + 1", "x+1", r"\(x\, +1\)"],
    [r"7 \sqrt2 k^{2}", r"7\sqrt{2}k^2"],
    ["60", r"60^\circ", r"60^{\circ}", "60\N{DEGREE SIGN}", "60 degrees"],
    ["35", r"35\%", "35 %", r"35 \text{ percent}"],
    ["8", r"8\text{ cm}^2", "8 square centimeters", r"8\,\mathrm{cm^2}", r"\text{8 sq cm}"],
    ["9", "9 hens", r"9 \mbox{ hens}"],
    ["70", "70 km/h", r"70 \text{ km/h}", "70 kilometers per hour"],
    [r"2\pi", r"2\pi \text{ inches}"],
    ["11", "11 months"],
    ["20, 70", r"20^\circ, 70^\circ"],
    ["9:05", "09:05", r"9:05 \text{ a.m.}", "9:05 AM"],
    ["C", r"\text{(C)}"],
    ["Yes", "yes", r"\text{YES}"],
    *[["c"], ["xy"], ["XY"], ["Aa"], ["aa"]],
    *[["1, 000"], ["1,5"], ["15"], ["1 5"], ["1/0"], ["9m"], [r"9\mathrm{i}"]],
    *[["9 million"], ["9 or more"], ["9 squared"], ["9 tenths"], ["New York"], ["New"], ["9 xy"]],
]


def test_exact_ignores_decoration_and_nothing_else():
    forms = [(n, normalize(answer), answer) for n, group in enumerate(EQUAL) for answer in group]
    wrong = [(a, b) for m, x, a in forms for n, y, b in forms if are_equal(x, y) != (m == n)]
    assert wrong == []
    for one, other in [
        ("3 cm", r"3\text{ m}"),
        ("x = 3", "y = 3"),
        ("3%", r"3^\circ"),
        ("3 m/s", "3 s/m"),
    ]:
        assert not are_equal(normalize(one), normalize(other))


def test_math_takes_algebra_from_math_verify_and_nothing_else():
    """One worker's start serves all of these."""
    equal = [
        (r"So it is \boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}"),
        (r"\sqrt{8} \text{ cm}", r"2\sqrt2"),
        (r"\frac{2}{3}", "0.666667"),
        (r"40\%", "0.4"),
        ("4e9", r"2^2 \times 10^{9}"),
        (r"\frac{1}{7^{30}}", "7^{-30}"),
        ("(2e-20, 1)", r"(2 \times 10^{-20}, 1)"),
        ("Yes", r"\text{yes}"),
        ("xy", "yx"),
        (r"10\%, 30\%", r"30\%, 10\%"),
        (r"\begin{pmatrix} 1/4 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 0.25 \\ 3 \end{pmatrix}"),
        ("1, 4", r"4} and \boxed{1"),
        ("2:3", r"\frac{2}{3}"),
        ("9:16", r"\frac{9}{16}"),
        ("y = 2x + 2", "y = 2(x + 1)"),
    ]
    unequal = [
        (r"\frac{\sqrt{2}}{2}", r"\sqrt{2}"),
        (r"4.8 \times 10^{-11}", r"2.4 \times 10^{-11}"),
        ("0.0000001", "0.0000002"),
        (r"\frac{1}{7^{30}}", r"\frac{1}{7^{31}}"),
        (r"\frac{1}{30000000}", "0.00000004"),
        ("(2e-20, 1)", "(3e-20, 1)"),
        ("6:20", "3:10"),
        ("1/15", "3:45"),
        ("3:45", r"\frac{1}{15}"),
        ("7:30 pm", "7/30"),
        ("1:05", "0.2"),
        ("6 p.m.", "6 a.m."),
        ("below", "elbow"),
        ("7h", "7"),
        ("7", r"7 \text{ billion}"),
        (r"\sqrt{8} \text{ kg}", r"2\sqrt{2} \text{ g}"),
        ("4", r"1} or \boxed{4"),
        ("5", "7" * 20_000 + "x"),
    ]
    records = [
        {"question": "Q?", "answer": truth, "steps": [rf"\boxed{{{answer}}}"]}
        for truth, answer in equal + unequal
    ]
    lines = label({}, records, "math", method="bisect", check_timeout=120).line
    found = dict(zip(equal + unequal, (line["outcome"] for line in lines), strict=True))
    assert [pair for pair in found if found[pair]] == equal
    with contextlib.closing(Checker("math", 120, AnswerExtractor())) as checker:
        keys, failures = checker.group([r"2\sqrt{2}", "3", r"\sqrt{8}"])
    assert (keys[0] == keys[2] != keys[1], failures) == (True, [])


@pytest.mark.parametrize(
    "piece", ["7", "7,", " ", "\n", "\\boxed{", "\\boxed ", "\\text{a}", "#### a\n", "\\frac{", "#"]
)
def test_a_long_answer_is_compared_at_once(piece):
    """At a cost that grew with the square of the length, this would take minutes."""
    text = piece * 30_000 + "x"
    for answer in [text, *AnswerExtractor().parts(text), *AnswerExtractor().parts(f"#### {text}")]:
        assert equal_without_algebra(normalize("5"), normalize(answer)) is not True


def test_a_formula_is_compared_as_one_unless_the_user_asks_for_exact(monkeypatch):
    asked = [r"\boxed{\sqrt{8}}"], PROBLEM | {"answer": r"2\sqrt{2}"}
    assert verdicts(*asked) == [True]
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert verdicts(["#### 7"], PROBLEM | {"answer": r"48^\circ"}) == [False]
    assert verdicts(*asked, check="exact") == [False]
    with pytest.raises(UserError, match=r"jaxrm\[math\].* --check exact"):
        verdicts(*asked)


@pytest.mark.parametrize("truth", [["7"], [7], "['7']", "<think>#### 1</think>#### 7"])
def test_a_right_answer_may_be_wrapped(truth):
    assert verdicts(["#### 7", "#### 1"], PROBLEM | {"answer": truth}) == [True, False]


def test_the_answer_comes_from_the_reply(caplog):
    replies = [r"\boxed{7}</think>It is 8.", r"\boxed{7} ...", r"\boxed{1}</think>\boxed{7}"]
    assert verdicts([f"<think>{reply}" for reply in replies]) == [False, False, True]
    assert "2 of 3 solutions have no answer" in caplog.text
    for start, end in [
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("[THINK]", "[/THINK]"),
    ]:
        spelt = [start + reply.replace("</think>", end) for reply in replies]
        assert verdicts(spelt) == [False, False, True]
    opened = {"prompt": "Q?\n<think>\n", "answer": 7}
    (line,) = label({"<think>\n": replies}, [opened], samples=3).line
    assert [output["label"] for output in line["outputs"]] == [False, False, True]
    (line,) = label({}, [opened | {"steps": ["#### 7"]}], method="bisect").line
    assert line["outcome"]


def test_words_vote_together_in_any_case():
    keys, _ = Checker("exact", 1, AnswerExtractor()).group(["Yes", "no", "yes"])
    assert keys[0] == keys[2] != keys[1]


def test_a_hedge_is_wrong_and_counted(caplog):
    assert verdicts([r"\boxed{3} or \boxed{7}", r"\boxed{3}? No, \boxed{7}"]) == [False, True]
    assert "1 of 2 solutions end in a sentence with several boxes" in caplog.text


def test_the_answers_of_real_gsm8k_solutions_agree_with_their_labels(shared_data):
    lines = (shared_data / "gsm8k/solutions_test.jsonl").read_text().splitlines()
    for record in map(json.loads, lines[:100]):
        responses, expected = zip(
            *[(o["response"], o["label"]) for o in record["outputs"]], strict=True
        )
        if True in expected:
            problem = PROBLEM | {"answer": responses[expected.index(True)]}
            assert verdicts(responses, problem, answer_pattern="^A: (.*)") == list(expected)
