"""Agents' runs: which tokens the model wrote, as `transformers` renders each of its turns."""

import itertools
import json
import random
import types

import numpy as np
import pytest

from jaxrm.data.order import Order
from jaxrm.data.prefixes import tree_size
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.template import Template
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.inference.evaluation.judgements import text_lengths
from tests.data.samples import assistant, user
from tests.data.test_chats import ASK, GOOD, RESULT, ROUTE, SYSTEM, TOOLS, calling, spelt

OWN = TokenizationMode(ending="last_turn", turns="own")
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
    examples = data.load(path, mode=OWN, max_length=10_000)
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


def tool_loop(calls, reasoning):
    """A user speaks after every 25 calls, so that templates drop the reasoning of each stretch."""
    turns = [ASK]
    for number in range(1, calls + 1):
        thought = {"reasoning_content": f"one two {number} " * 3} if reasoning else {}
        turns += [calling(ROUTE) | thought, RESULT | {"content": f"three {number}"}]
        turns += [GOOD, ASK] * (number % 25 == 0)
    return {"messages": [*turns, GOOD], "reward": 1}


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "gptoss", "gemma4_v10", "deepseekv3"])
def test_a_long_run_takes_linear_work_and_room(data, templated, template, monkeypatch):
    """Work is counted as if each rendering took the square of its messages, as Gemma 4's does."""
    data, work, tokenized = data.using(templated(template)), [], []

    def render(self, turns, arguments, apply=Template._apply):
        work.append(len(turns) ** 2)
        return apply(self, turns, arguments)

    def encode(self, texts, *options, encode=Tokenization._encode):
        tokenized.extend(map(len, texts))
        return encode(self, texts, *options)

    monkeypatch.setattr(Template, "_apply", render)
    monkeypatch.setattr(Tokenization, "_encode", encode)
    costs = []
    for calls in (75, 225):
        work.clear(), tokenized.clear()
        record = tool_loop(calls, reasoning=template != "deepseekv3")
        examples = data.load([record], mode=OWN, max_length=10**6)
        tables = examples.parts[0].store.tables
        costs.append([sum(work), sum(tokenized), len(tables["ids"]) + len(tables["turn_ids"])])
    assert (np.array(costs[1]) < 3.6 * np.array(costs[0])).all()
    # Three times the text would do for a tree that has each stretch with and without reasoning.
    (text,) = examples[0].texts
    assert costs[1][2] < 3 * len(text.ids)
    assert examples.tree_sizes[0] >= tree_size([branch.text.ids for branch in text.branches()])
    turns = record["messages"]
    if template == "deepseekv3":  # It can only join strings.
        turns = [calling(spelt(ROUTE)) if "tool_calls" in turn else turn for turn in turns]
    for number, turn in list(zip(replies(turns), text.turns, strict=True))[20::60]:
        asked = data.decode(data.stock(*turns[:number], add_generation_prompt=True))
        assert data.decode(chat_of(text, turn)).startswith(asked.removesuffix("<think>\n")[:-30])


def test_a_template_that_counts_turns_gets_every_turn_in_full(data, make_tokenizer):
    data = data.using(make_tokenizer(template=COUNTING))
    turns = run_of(random.Random(0), 70, tools=False)
    (text,) = data.load([{"messages": turns, "reward": 1}], mode=OWN, max_length=10**6)[0].texts
    for number, turn in zip(replies(turns), text.turns, strict=True):
        assert chat_of(text, turn) == data.stock(*turns[: number + 1])


def spans(data, record, mode=OWN, **options):
    (text,) = data.load([record], mode=mode, max_length=10_000, **options)[0].texts
    return [data.decode(chat_of(text, turn)[turn.start :]) for turn in text.written()]


def test_a_turn_is_seen_as_its_policy_saw_it(data, templated):
    turns = [ASK, calling(ROUTE) | {"thinking": "Hm"}, RESULT, GOOD]
    oss, record = data.using(templated("gptoss")), {"messages": turns, "reward": 1}
    reply = "<|channel|>final<|message|>Loin.<|return|>"
    asked = oss.decode(oss.stock(*turns[:-1], add_generation_prompt=True))
    assert oss.texts(oss.load([record], mode=OWN, max_length=10_000)[0]) == [asked + reply]
    assert spans(oss, record)[-1] == spans(oss, record, revision=1)[-1] == reply
    lone = {"prompt": turns[:-1], "response": turns[-1:]}  # As DPO has it.
    assert spans(oss, lone, mode=TokenizationMode(turns="response")) == [reply]

    gemma = data.using(templated("gemma4_v10"))
    (text,) = gemma.texts(gemma.load([{"messages": [ASK, calling(ROUTE)]}], mode=OWN)[0])
    assert "<|turn>model\n<|channel>thought\n<channel|><|tool_call>call:route" in text


def test_words_before_a_call_stay_in_its_turn(data, templated):
    turns = [ASK, calling(ROUTE, content="Wait."), RESULT, GOOD]
    oss = data.using(templated("gptoss"))
    (text,) = oss.load([{"messages": turns}], mode=OWN, max_length=10_000)[0].texts
    assert chat_of(text, text.turns[0]) == oss.stock(*turns[:2])
    assert "Wait." in oss.decode(oss.ids([{"messages": turns}])[0])
    for name in ("gemma4", "gemma4_v10"):
        first, _ = spans(data.using(templated(name)), {"messages": turns})
        assert first.startswith("Wait.<|tool_call>call:route")


@pytest.mark.parametrize("truncate", ["left", "middle", "right"])
def test_a_long_branch_costs_the_text_nothing(data, templated, truncate):
    data, record = data.using(templated("qwen3")), tool_loop(25, reasoning=True)
    whole = data.stock(*record["messages"])
    examples = data.load([record], mode=OWN, max_length=len(whole), truncate=truncate)
    (text,) = examples[0].texts
    assert text.ids.tolist() == whole and 0 < sum(not turn.stop for turn in text.turns) < 25
    assert examples.most_branches() == len(text.branches()) == 2


def test_the_length_of_a_whole_run_leaves_out_its_branches(data, templated):
    data, record = data.using(templated("qwen3")), tool_loop(25, reasoning=True)
    mode = TokenizationMode(purpose="score_text", turns="own")
    examples = data.load([record], mode=mode, max_length=500, truncate="middle")
    scored = [types.SimpleNamespace(example=examples[0])]
    (length,) = text_lengths(types.SimpleNamespace(scored=scored, examples=examples))
    assert length == len(data.stock(*record["messages"]))


def test_a_greeting_has_only_its_own_words_and_keeps_its_label(qwen):
    turns = [assistant("Hi"), ASK, *[assistant("one " * 20), ASK] * 6, GOOD]
    record = {"messages": turns, "turn_labels": [*range(8)], "reward": 1, "tools": TOOLS}
    assert spans(qwen, record, kinds=["labelled"])[0] == "Hi<|im_end|>\n"
    limit = len(qwen.stock(*turns[:4], *turns[-3:], tools=TOOLS))
    (text,) = qwen.load(
        [record], mode=OWN, max_length=limit, truncate="middle", kinds=["labelled"]
    )[0].texts
    assert [turn.label for turn in text.turns if turn.stop] == [0, 5, 6, 7]


@pytest.mark.parametrize("key", ["weight", "loss", "loss_mask", "train", "loss_weight"])
def test_a_mask_is_obeyed_or_refused(qwen, key):
    def record(first, asked=None):
        return {"messages": [ASK | {key: asked}, assistant("41") | {key: first}, ASK, GOOD]}

    own = TokenizationMode(turns="own", is_language_model=True)
    assert spans(qwen, record(0, asked=False), own) == ["", "Loin.<|im_end|>\n"]
    assert all(spans(qwen, record(0), TokenizationMode(purpose="score_text", turns="all")))
    for mode, given, words in [
        (own, record(0.5), "other than 0 or 1"),
        (own, record([0, 1]), "other than 0 or 1"),
        (own, record(1, asked=True), "only the assistant's turns"),
        (TokenizationMode(is_language_model=True), record(0), "--objective.assistant_only"),
    ]:
        with pytest.raises(UserError, match=words):
            qwen.load([given], mode=mode)
    assert qwen.ids([record(0.5) | {"label": 1}]) == [qwen.stock(ASK, assistant("41"), ASK, GOOD)]


def test_assistant_only_is_refused_where_it_could_not_act(qwen):
    own, rendered = (
        TokenizationMode(turns="own", is_language_model=True),
        qwen.decode(qwen.stock(ASK, GOOD)),
    )
    with pytest.raises(UserError, match="which words are the assistant's"):
        qwen.load([{"text": rendered}], mode=own)
    with pytest.raises(UserError, match=r"--data\.join_blocks false"):
        qwen.load([{"messages": [ASK, GOOD]}], mode=own, join_blocks=True)


def test_data_that_needs_no_spans_keeps_its_fingerprint(qwen):
    single = [{"messages": [SYSTEM, user("Q"), assistant("a")], "label": 1}]
    assert qwen.load(single, mode=OWN).fingerprint == qwen.load(single).fingerprint
    assert not qwen.load(single, mode=OWN).has_turns


def test_outcomes_and_turn_labels_are_read_as_they_are_saved(qwen):
    turns = [user("Q"), assistant("a"), user("More"), assistant("b"), RESULT]
    for outcome in ({"reward": 1.0}, {"resolved": True}, {"label": 1}):
        record = {"messages": turns, "turn_labels": [0, None], "history": [["H", "h"]]} | outcome
        for kind in ("labelled", "steps"):
            (text,) = qwen.load([record], mode=OWN, kinds=[kind])[0].texts
            np.testing.assert_equal([turn.label for turn in text.turns], [0, np.nan])
            assert text.labels.tolist() == [1]
    assert qwen.ids([record], kinds=["labelled"]) == [qwen.stock(user("H"), assistant("h"), *turns)]
    with pytest.raises(UserError, match="'turn_labels' has 1 items for 2 assistant's turns"):
        qwen.load([{"messages": turns, "turn_labels": [1]}], mode=OWN)
    unanswered = {"messages": turns[:1], "reward": 0}
    examples = qwen.load([unanswered, unanswered | {"messages": turns}], mode=OWN)
    assert examples.dropped == {"no assistant's turn": 1}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_middle_loses_as_few_whole_turns_as_it_can(data, templated, template):
    data, turns = data.using(templated(template)), run_of(random.Random(1), 5)[:-1]
    first, *later = replies(turns)
    for place in later[1::3]:
        expected = data.stock(*turns[:first], *turns[place:])
        options = {"max_length": len(expected), "truncate": "middle", "revision": 1}
        (example,) = data.load([{"messages": turns, "reward": 1}], **options)
        assert example.texts[0].ids.tolist() == expected
        assert example.tokens_cut == len(data.stock(*turns)) - len(expected)
    options = {"max_length": len(data.stock(*turns)) * 2 // 3, "truncate": "middle", "revision": 1}
    (text,) = data.load([{"messages": turns, "reward": 1}], mode=OWN, **options)[0].texts
    kept = [bool(turn.stop) for turn in text.turns]
    assert (len(kept), kept[0], kept[-1], kept) == (len(later) + 1, False, True, sorted(kept))


def test_the_middle_keeps_opening_turns_in_a_third_of_the_room(qwen):
    exchanges = [[assistant(f"one {n}"), user(f"two {n}")] for n in range(10, 40)]
    turns, task = [ASK, *itertools.chain(*exchanges), GOOD], len(qwen.stock(ASK))
    each = len(qwen.stock(ASK, *exchanges[0])) - task
    for room, opening, ending in [(3, 0, 2), (4, 1, 2), (10, 3, 6)]:
        limit = task + room * each - 1
        (ids,) = [
            t.ids.tolist()
            for t in qwen.load([{"messages": turns}], max_length=limit, truncate="middle")[0].texts
        ]
        kept = itertools.chain(*exchanges[:opening], *exchanges[-ending:])
        assert ids == qwen.stock(ASK, *kept, GOOD)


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
    (whole,) = data.load([record], mode=OWN, max_length=10_000)[0].texts
    limit = len(whole.ids) * 2 // 3
    (text,) = data.load([record], mode=OWN, max_length=limit, truncate=truncate)[0].texts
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


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "mistral_medium_3_5"]
)
def test_tau_bench_trains_on_no_word_of_a_tool_or_a_user(data, templated, shared_data, template):
    runs = json.loads((shared_data / "tau_bench/gpt-4o-airline.json").read_text())[::25]
    for turn in (turn for run in runs for turn in run["traj"] if turn["role"] != "assistant"):
        turn["content"] = "\N{SNOWMAN}".join(["", *turn["content"][:500].split(" "), ""])
    data = data.using(templated(template))
    examples = data.load(runs, mode=OWN, max_length=100_000)
    assert [e.texts[0].labels[0] for e in examples] == [run["reward"] for run in runs]
    assert len(set(examples.column("prompt_key"))) == len({run["task_id"] for run in runs})
    for run, example in zip(runs, examples, strict=True):
        (text,), own = example.texts, [run["traj"][n] for n in replies(run["traj"])]
        for message, turn in zip(own, text.turns, strict=True):
            span = data.decode(chat_of(text, turn)[turn.start :])
            names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
            assert "\N{SNOWMAN}" not in span
            assert all(words in span for words in [(message["content"] or "").strip(), *names])
