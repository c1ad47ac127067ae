"""A solution has the same tokens and read-outs in every command, under real chat templates."""

import importlib.util
import itertools
import random
from pathlib import Path

import pytest

from jaxrm.data import forms
from jaxrm.data.prepare import load_examples
from jaxrm.data.tokenization.examples import to_score
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.sampling.policy import Sample
from jaxrm.solving import commands
from jaxrm.solving.problems import ProblemReader
from jaxrm.solving.settings import LabelParams, SearchParams
from jaxrm.solving.tree import Node
from jaxrm.solving.verifier import Verifier
from tests.data.samples import assistant, user
from tests.solving import scripted

NAMED = ["qwen2_5", "qwen3", "qwen3_5_think", "deepseek_r1_distill", "llama3_1", "gemma3"]
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
OTHERS = sorted(
    path.stem
    for path in TEMPLATES.glob("*.jinja")
    if path.stem not in NAMED and "training" not in path.stem and "_v" not in path.stem
)
ONLY_PARTS = ["idefics2", "idefics3", "llava_next", "smolvlm"]
PROBLEM = {"question": "the question", "answer": 3}
STEPS = TokenizationMode(purpose="score_steps")
SEPARATORS = ["\n", "\n\n", " \n", "a"]


def solution_of(rng, opened):
    """With blank lines, white space at its ends, and often reasoning."""

    def lines():
        said = rng.choices(
            ["one two", "is right.", "is wrong.", " three", "字"], k=rng.randint(1, 4)
        )
        return "".join(line + rng.choice(["\n", "\n\n", "\n\n\n", "\n "]) for line in said)

    thought = ("" if opened else "<think>\n") + lines() + "</think>\n\n"
    reply = (thought if opened or rng.random() < 0.7 else "") + lines()
    return reply + rng.choice(["\\boxed{3}", "\\boxed{3}.\n", "\\boxed{3}\n\n"])


class Reciter(scripted.Policy):
    """It knows one solution, and keeps the ids of each prompt that it gets."""

    def __init__(self, tokenization, asked, solution):
        self.tokenization, self._whole, self.prompts = tokenization, asked + solution, []

    def sample(self, requests, sampling, separator="", logprobs=False):
        prompts = [request.prompt for request in requests]
        self.prompts += [ids.tolist() for ids in self.tokenization.encode_open(prompts)]
        rests = (self._whole.removeprefix(prompt.text) for prompt in prompts)
        return [
            [Sample(rest, "stop", 1)] * r.samples for rest, r in zip(rests, requests, strict=True)
        ]


def source_of(template):
    return (TEMPLATES / f"{template}.jinja").read_text()


def marks(text):
    return text.ids.tolist(), text.step_ends.tolist()


def starts(part, whole):
    """Apart from a last token, which may merge with what follows."""
    return part[:-1] == whole[: len(part) - 1]


def searched(tokenization, mode, separator, response, end):
    """The texts that a search scores for a node."""
    model, found = tokenization.but(mode), []

    def score(attempts, reduce):
        texts = [("", a.problem.form(a.response, a.finished, model)) for a in attempts]
        found.extend(example.texts[0] for example in to_score(model, texts))
        return [{"score": 0.0}] * len(attempts)

    read_at = "steps" if mode == STEPS else "end"
    about = scripted.VALUE_MODEL | {"score_spec": {"read_at": read_at, "scale": "value"}}
    (problem,) = ProblemReader(tokenization, separator).read([PROBLEM], "")
    verifier = Verifier("", about, score, SearchParams(step_separator=separator))
    verifier.rate([(problem, Node(response, end))])
    return found[-1]


def test_a_verifier_scores_a_problem_that_is_a_chat(data):
    tokenization, question = data.tokenization(), {"role": "user", "content": "the question"}
    (problem,) = ProblemReader(tokenization, "\n").read([{"messages": [question]}], "")
    (example,) = to_score(tokenization, [("", problem.form("one", True, tokenization))])
    reply = {"role": "assistant", "content": "one"}
    assert example.texts[0].ids.tolist() == data.stock(question, reply)


def check(data, rng, separator):
    settings = {"as_chat": True, "step_separator": separator, "max_length": 4096}
    tokenizer, base = data.tokenizer, data.tokenization(**settings)
    question = PROBLEM["question"]
    if tokenizer.chat_template in map(source_of, ONLY_PARTS):
        question = [{"type": "text", "text": question}]
    asked = tokenizer.apply_chat_template(
        [user(question)], tokenize=False, add_generation_prompt=True
    )
    solution = solution_of(rng, asked.rstrip().endswith("<think>")).lstrip(base.marks.gap)
    solution = base.marks.channel + solution  # A model names its channel itself.
    asked += base.marks.gap
    written = tokenizer(asked + solution, add_special_tokens=False).input_ids

    def labelled(method, **options):
        policy = Reciter(base, asked, solution)
        options = LabelParams(method=method, samples=1, step_separator=separator, **options)
        (done,) = commands.label(policy, [PROBLEM | {"response": solution}], options, "")
        return done.lines, policy.prompts

    def trained(lines):
        splits = data.splits(train=lines, kinds=("steps", "labelled"), **settings)
        return splits.tokenization, [example.texts[0] for example in splits.train]

    def scored(tokenization, mode, **fields):
        record = {"question": PROBLEM["question"]} | fields
        examples = load_examples(
            [record], tokenization.but(mode), config=data.config(), scoring=True
        )
        return examples[0].texts[0]

    lines, rollouts = labelled("rollouts", rollouts=1)
    model, (text,) = trained(lines)
    steps = lines[0]["completions"]
    assert data.decode(text.ids).startswith(asked + solution)
    assert marks(scored(model, STEPS, steps=steps)) == marks(text)
    assert marks(scored(model, STEPS, response=solution)) == marks(text)
    assert marks(scored(model, STEPS, response=[assistant(solution)])) == marks(text)
    assert marks(searched(model, STEPS, separator, solution, "stop")) == marks(text)
    if tokenizer.chat_template in map(source_of, NAMED):
        rendered = {"text": asked + solution + model.marks.ending}
        (one,) = load_examples([rendered], model.but(STEPS), config=data.config(), scoring=True)
        assert one.texts[0].step_ends.tolist() == text.step_ends.tolist()
    # Each rollout starts after a whole token of the policy's, the one at which its step is read.
    assert rollouts == [written[: end + 1] for end in dict.fromkeys(text.step_ends[:-1].tolist())]
    for count, prompt in enumerate(rollouts, 1):
        so_far = data.decode(prompt).removeprefix(asked)
        for part in (
            scored(model, STEPS, steps=steps[:count]),
            searched(model, STEPS, separator, so_far, "step"),
        ):
            assert starts(part.ids[: part.step_ends[-1] + 1].tolist(), text.ids.tolist())
            assert part.step_ends[:-1].tolist() == text.step_ends[: count - 1].tolist()

    at_end = TokenizationMode(purpose="score_text")
    model, (text,) = trained(labelled("outcome")[0])
    assert data.decode(text.ids) == asked + solution + model.marks.ending
    assert marks(scored(model, at_end, response=solution)) == marks(text)
    assert marks(searched(model, at_end, separator, solution, "stop")) == marks(text)
    model, texts = trained(labelled("rest_mcts")[0])
    for prompt, part in zip(rollouts, texts, strict=False):
        so_far = data.decode(prompt).removeprefix(asked)
        assert data.decode(part.ids) == asked + so_far + model.marks.ending
        assert searched(model, at_end, separator, so_far, "step").ids.tolist() == prompt


@pytest.mark.parametrize("template", NAMED)
def test_a_solution_has_the_same_tokens_in_every_command(data, templated, template):
    rng = random.Random(template)
    # As Qwen's and Llama's do, the second has tokens of several line breaks.
    merging = templated(template, corpus="one two\n\nis right.\n\nis wrong.\n", breaks=r"\n+|\s")
    for tokenizer, separator in [
        *itertools.product((templated(template), merging), SEPARATORS[:2])
    ] * 3:
        check(data.using(tokenizer), rng, separator)


@pytest.mark.slow
def test_so_it_has_under_other_templates(data, templated):
    for template in OTHERS:
        check(data.using(templated(template)), random.Random(template), "\n")


def test_steps_are_listed_and_joined_without_loss():
    rng = random.Random(0)
    for _ in range(500):
        text, separator = (
            "".join(rng.choices("a \n\n", k=rng.randint(0, 9))),
            rng.choice(SEPARATORS),
        )
        steps = forms.steps_of(text, separator)
        assert "".join(steps) == text and all(step.strip() for step in steps[1:])
        assert forms.joined(forms.listed(steps, separator), separator) == forms.joined(
            steps, separator
        )


@pytest.mark.parametrize("template", ["qwen3", "llama3_1"])
def test_pairs_and_rated_replies_stay_as_the_template_renders_them(data, templated, template):
    data = data.using(templated(template))
    expected = data.stock(user("Q"), assistant(" one\n"))
    for record in ({"chosen": " one\n", "rejected": "two"}, {"response": " one\n", "label": 1}):
        splits = data.splits(train=[{"prompt": "Q"} | record], as_chat=True)
        assert splits.train[0].texts[0].ids.tolist() == expected
        model, reply = (
            splits.tokenization.but(TokenizationMode(purpose="score_text")),
            {"response": " one\n"},
        )
        (example,) = load_examples(
            [{"question": "Q"} | reply], model, config=data.config(), scoring=True
        )
        assert example.texts[0].ids.tolist() == expected


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("gemma4", "<|channel>thought\nHm<channel|>4"),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>4"),
    ],
)
def test_a_rated_reply_keeps_the_reasoning_in_its_channels(data, templated, template, reply):
    data = data.using(templated(template))
    (example,) = data.load(
        [{"prompt": "Q", "response": reply, "label": 1}], as_chat=True, max_length=999
    )
    (text,) = example.texts
    assert data.decode(text.ids[text.response_start :]).startswith(reply)


def test_a_separator_may_be_spelt_with_backslashes(data):
    record = {"prompt": "Q", "completions": ["a", "b"], "labels": [1, 0]}
    assert data.texts(data.load([record], step_separator=r"\n\n")[0]) == ["<s>Q\na\n\nb\n\n</s>"]
    assert data.tokenization(step_separator=r"\neq").settings.step_separator == r"\neq"
