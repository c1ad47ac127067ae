"""Agents' runs: which tokens the model wrote, as `transformers` renders each of its turns."""

import json
import random

import numpy as np
import pytest

from jaxrm.data import chat
from jaxrm.data.forms import Chat
from jaxrm.data.order import Order
from jaxrm.data.tokenization import chats
from jaxrm.data.tokenization.chats import Chats
from jaxrm.data.tokenization.template import Template
from jaxrm.data.tokenization.use import Use
from jaxrm.errors import UserError
from tests.data.samples import assistant, user
from tests.data.test_chats import RESULT, ROUTE, SYSTEM, calling

OWN = Use(ending="last_turn", turns="own")
COUNTING = "{% for m in messages %}{{ loop.index }}. {{ m.role }}: {{ m.content }}\n{% endfor %}"


def run_of(rng, rounds, tools=True):
    """A chat in which the model thinks and calls tools. A user has the last word."""

    def words():
        return " ".join(
            rng.choices(["one", "two", "is right.", "the\n\nanswer"], k=rng.randint(1, 5))
        )

    def thought():
        return f"<think>\n{words()}\n</think>\n\n" if rng.random() < 0.6 else ""

    turns = [SYSTEM, user(words())]
    for _ in range(rounds):
        for _ in range(rng.randint(0, 2) if tools else 0):
            turns += [calling(ROUTE, content=thought()), RESULT]
        turns += [assistant(thought() + words()), user(words())]
    return turns


def replies(turns):
    return [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]


def chat_of(text, turn):
    return [*text.ids[: turn.shared].tolist(), *turn.own.tolist()]


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "phi3", "gptoss"]
)
def test_each_turn_ends_the_chat_as_it_was_then(data, templated, template):
    data, rng = data.using(templated(template)), random.Random(0)
    runs = [run_of(rng, rounds, tools="qwen" in template) for rounds in (2, 3, 4)]
    path = data.write("runs.jsonl", [{"traj": turns, "reward": 1} for turns in runs])
    examples = data.load(path, use=OWN, max_length=10_000)
    for turns, example in zip(runs, examples, strict=True):
        (text,) = example.texts
        assert text.ids.tolist() == data.stock(*turns[:-1])
        for number, turn in zip(replies(turns), text.turns, strict=True):
            ids = chat_of(text, turn)
            assert ids == data.stock(*turns[: number + 1])
            asked = data.decode(data.stock(*turns[:number], add_generation_prompt=True))
            assert asked.startswith(data.decode(ids[: turn.start]))
            assert not asked.startswith(data.decode(ids[: turn.start + 1]))
    has_branches = template in ("qwen3", "qwen3_5_think", "phi3", "gptoss")
    assert (examples.most_branches() > 1) == has_branches


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gptoss", "counting"]
)
def test_a_long_chat_has_the_same_turns_for_linear_work(templated, template, monkeypatch):
    """Unless the template counts the turns, so that none can be left out."""
    tokenizer = templated("qwen2_5" if template == "counting" else template)
    source = COUNTING if template == "counting" else None
    renderer, rendered = Chats(Template(tokenizer, source, ""), "auto"), []

    def render(tokenizer, source, turns, arguments, render=chat.render):
        rendered.append(len(turns))
        return render(tokenizer, source, turns, arguments)

    monkeypatch.setattr(chat, "render", render)
    tools = "qwen" in template
    *before, last, _ = run_of(random.Random(0), 40 if tools else 80, tools)
    text = Chat(before, [last])
    whole, work, found = renderer.render(text), [], []
    for few in (chats.FEW_TURNS, 1000):
        monkeypatch.setattr(chats, "FEW_TURNS", few)
        rendered.clear()
        found.append(renderer.turns(text, whole, 0))
        work.append(sum(rendered))
    assert found[0] == found[1]
    assert (work[0] < 0.3 * work[1]) == (template != "counting")


def test_data_that_needs_no_spans_keeps_its_fingerprint(qwen):
    single = [{"messages": [SYSTEM, user("Q"), assistant("a")], "label": 1}]
    assert qwen.load(single, use=OWN).fingerprint == qwen.load(single).fingerprint
    assert not qwen.load(single, use=OWN).has_turns


def test_outcomes_and_turn_labels_are_read_as_they_are_saved(qwen):
    turns = [user("Q"), assistant("a"), user("More"), assistant("b"), RESULT]
    for outcome in ({"reward": 1.0}, {"resolved": True}, {"label": 1}):
        record = {"messages": turns, "turn_labels": [0, None], "history": [["H", "h"]]} | outcome
        for kind in ("labelled", "steps"):
            (text,) = qwen.load([record], use=OWN, kinds=[kind])[0].texts
            np.testing.assert_equal([turn.label for turn in text.turns], [0, np.nan])
            assert text.labels.tolist() == [1]
    assert qwen.ids([record], kinds=["labelled"]) == [qwen.stock(user("H"), assistant("h"), *turns)]
    with pytest.raises(UserError, match="'turn_labels' has 1 items for 2 assistant's turns"):
        qwen.load([{"messages": turns, "turn_labels": [1]}], use=OWN)
    unanswered = {"messages": turns[:1], "reward": 0}
    examples = qwen.load([unanswered, unanswered | {"messages": turns}], use=OWN)
    assert examples.dropped == {"no assistant's turn": 1}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_middle_loses_as_few_whole_turns_as_it_can(data, templated, template):
    data, turns = data.using(templated(template)), run_of(random.Random(1), 5)[:-1]
    first, *later = replies(turns)
    for place in later[1::3]:
        expected = data.stock(*turns[:first], *turns[place:])
        options = {"max_length": len(expected), "truncate": "middle"}
        (example,) = data.load([{"messages": turns, "reward": 1}], **options)
        assert example.texts[0].ids.tolist() == expected
        assert example.tokens_cut == len(data.stock(*turns)) - len(expected)
    options = {"max_length": len(data.stock(*turns)) * 2 // 3, "truncate": "middle"}
    (text,) = data.load([{"messages": turns, "reward": 1}], use=OWN, **options)[0].texts
    kept = [bool(turn.stop) for turn in text.turns]
    assert (len(kept), kept[0], kept[-1], kept) == (len(later) + 1, False, True, sorted(kept))


def test_a_text_without_turns_keeps_its_task_and_its_end(data):
    long = {"prompt": "the question", "response": " one" * 30 + " is right", "label": 1}
    (example,) = data.load([long], max_length=8, truncate="middle")
    assert data.texts(example) == ["<s>the question one one is right</s>"]
    pair = {"prompt": "the" + " one" * 30 + " two", "chosen": " is right", "rejected": " wrong"}
    (example,) = data.load([pair], max_length=10, truncate="middle")
    assert data.texts(example) == [
        f"<s>the one one one one two{reply}</s>" for reply in (" is right", " wrong")
    ]


@pytest.mark.parametrize("truncate", ["left", "right"])
def test_a_turn_that_is_cut_has_no_span(data, templated, truncate):
    data, turns = data.using(templated("qwen3")), run_of(random.Random(2), 4)
    record = {"messages": turns, "reward": 1}
    (whole,) = data.load([record], use=OWN, max_length=10_000)[0].texts
    limit = len(whole.ids) * 2 // 3
    (text,) = data.load([record], use=OWN, max_length=limit, truncate=truncate)[0].texts
    both = [(cut, turn) for cut, turn in zip(text.turns, whole.turns, strict=True) if cut.stop]
    assert 0 < len(both) < len(whole.turns)
    for cut, turn in both:
        written = chat_of(text, cut)[cut.start :]
        assert cut.stop <= limit and written == chat_of(whole, turn)[-len(written) :]


@pytest.mark.parametrize(("name", "columns"), [("task_id", ""), ("job", "task=job")])
def test_the_trials_of_a_task_stay_together(qwen, name, columns):
    records = [
        {"messages": [user(f"{n * 7 % 24} please"), assistant("a")], "reward": 1, name: n % 6}
        for n in range(24)
    ]
    path = qwen.write("a.jsonl", records)
    splits = qwen.splits(train=path, columns=columns, valid_fraction=1 / 3)
    held_out = {example.record % 6 for example in splits.valid["valid"]}
    assert (len(held_out), len(splits.valid["valid"])) == (2, 8)
    order = Order(splits.train, batch_size=4, seed=0, share_prefixes=True, max_group=8)
    for step in range(4):
        assert len({splits.train[i].record % 6 for i in order.indices(step)}) == 1


def test_tau_bench_loads_unchanged(data, smollm, shared_data):
    runs = json.loads((shared_data / "tau_bench/gpt-4o-airline.json").read_text())[::25]
    examples = data.using(smollm).load(runs, use=OWN, max_length=100_000)
    assert [e.texts[0].labels[0] for e in examples] == [run["reward"] for run in runs]
    assert [len(e.texts[0].turns) for e in examples] == [len(replies(r["traj"])) for r in runs]
    assert len(set(examples.column("prompt_key"))) == len({run["task_id"] for run in runs})
