"""Random agents' runs on every chat template that TRL ships, with a marker word in each field."""

import copy
import functools
import importlib.util
import itertools
import random
import re
from pathlib import Path

import pytest

from jaxrm.data import chat
from jaxrm.data.tokenization import chunks
from jaxrm.data.tokenization import turns as turn_rendering
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
OWN = TokenizationMode(ending="last_turn", turns="own")
MARKER = re.compile(r"zq[a-z]\d+z")
FLAG = "--data.allow_omissions"


def markers(value):
    return set(MARKER.findall(str(value)))


class Run:
    """A marker's letter says what it stands in: `r` is reasoning, and `d` a tool's description."""

    def __init__(self, rng, rounds, tools, reasoning):
        self._rng, self._numbers, self._reasoning = rng, itertools.count(), reasoning
        roles = rng.choice([[], ["system"], ["developer"], ["system", "developer"]])
        self.messages = [self._said(role) for role in roles]
        self.messages += [self._said("assistant")] * (rng.random() < 0.3)  # A greeting.
        for _ in range(rounds):
            self.messages += [self._said("user") for _ in range(rng.choice([1, 1, 1, 2]))]
            for _ in range(rng.choice([0, 1, 2, 9 if rounds > 4 else 1]) * tools):
                self.messages += self._calling()
            self.messages.append(self._reply())
        self.replies = [turn for turn in self.messages if turn["role"] == "assistant"]
        for turn in self.replies[:-1]:
            turn |= {"weight": 0} if rng.random() < 0.15 else {}
        self.record = {"messages": self.messages, "reward": 1}
        self.record["turn_labels"] = list(range(len(self.replies)))
        if tools:
            parameters = {"type": "object", "properties": {}, "required": []}
            function = {"name": "look", "description": self._marker("d"), "parameters": parameters}
            self.record["tools"] = [{"type": "function", "function": function}]

    def _marker(self, letter):
        return f"zq{letter}{next(self._numbers)}z"

    def _said(self, role):
        return {"role": role, "content": f"the {self._marker(role[0])} is right."}

    def _reply(self):
        turn = self._said("assistant")
        if self._reasoning and self._rng.random() < 0.7:
            key = self._rng.choice(["reasoning_content", "thinking", "reasoning"])
            turn[key] = self._marker("r")
        return turn

    def _calling(self):
        rng = self._rng
        turn = self._reply() | ({} if rng.random() < 0.4 else {"content": ""})
        turn["tool_calls"], results = [], []
        for _ in range(rng.choice([1, 1, 2])):
            function = {"name": self._marker("f"), "arguments": {"key": self._marker("v")}}
            result = self._said("tool")
            result |= {"content": {"key": result["content"]}} if rng.random() < 0.2 else {}
            call = {"type": "function", "function": function}
            if rng.random() < 0.5:
                call["id"] = result["tool_call_id"] = f"id_{next(self._numbers)}"
            turn["tool_calls"].append(call)
            results.append(result)
        return [turn, *results]


def without_reasoning(found):
    return {marker for marker in found if marker[2] != "r"}


def chats_of(data, text):
    """Each turn that has a span, with its chat before the span, and the span."""
    for number, turn in enumerate(text.written()):
        if turn.stop:
            ids = [*text.ids[: turn.shared].tolist(), *turn.own.tolist()]
            yield number, turn, ids, data.decode(ids[: turn.start]), data.decode(ids[turn.start :])


def load(data, run, **options):
    """Return the run's text, and whether it is whole. A refusal must name the flag that goes on."""
    options = {"mode": OWN, "max_length": 100_000, "kinds": ["labelled"]} | options
    try:
        return data.load([run.record], **options)[0].texts[0], True
    except UserError as error:
        assert "leaves out" in str(error) and FLAG in str(error)
    return data.load([run.record], allow_omissions=True, **options)[0].texts[0], False


def check_whole(data, run, text, is_whole):
    trained = [n for n, turn in enumerate(run.replies) if turn.get("weight", 1)]
    found = list(chats_of(data, text))
    assert [number for number, *_ in found] == trained
    for number, turn, ids, before, span in found:
        message = run.replies[number]
        earlier = markers(run.messages[: run.messages.index(message)])
        assert turn.label == number
        assert markers(span) == markers(message) if is_whole else markers(span) <= markers(message)
        assert markers(before) <= earlier | markers(run.record.get("tools"))
        if is_whole and any(marker[2] == "u" for marker in earlier):
            assert markers(before) >= without_reasoning(earlier)
        assert ids == data.tokenizer.encode(before + span, add_special_tokens=False)
    if is_whole:
        assert markers(data.decode(text.ids)) >= without_reasoning(markers(run.record))


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_holds_its_own_words_and_nothing_is_lost(data, tokenizer, name):
    data = data.using(tokenizer := copy.copy(tokenizer))
    tokenizer.chat_template, rng = (FOLDER / f"{name}.jinja").read_text(), random.Random(name)
    for tools, reasoning in itertools.product((False, True), repeat=2):
        run = Run(rng, rng.randint(2, 3), tools, reasoning)
        text, is_whole = load(data, run)
        assert is_whole or tools or reasoning
        check_whole(data, run, text, is_whole)

    side, limit = rng.choice(["middle", "middle", "left"]), len(text.ids) - 60
    cut, _ = load(data, run, truncate=side, max_length=limit)
    assert len(cut.turns) == len(run.replies)
    for number, turn, ids, _, span in chats_of(data, cut):
        assert turn.label == number and len(ids) <= limit
        assert markers(span) <= markers(run.replies[number])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name])
def test_a_long_run_has_the_turns_of_its_whole_renderings(data, tokenizer, name, monkeypatch):
    data = data.using(tokenizer := copy.copy(tokenizer))
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    run = Run(random.Random(name), 6, tools=True, reasoning=True)
    found = []
    for few in (1000, 9):
        monkeypatch.setattr(turn_rendering, "FEW_TURNS", few)
        text, _ = load(data, run)
        found.append([(turn.start, ids) for _, turn, ids, *_ in chats_of(data, text)])
    assert found[0] == found[1]

    template = data.tokenization().chats.template
    turns = template.prepared(chat.messages(run.messages))
    for options in ({"tools": run.record["tools"]}, {"add_generation_prompt": True}):
        render = functools.partial(template.render, arguments=options)
        some = turns[: -1 if "tools" not in options else None]
        assert chunks.render_in_chunks(render, some, chunk_size=2) in (None, render(some))
