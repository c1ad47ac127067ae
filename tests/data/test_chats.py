"""What a record says reaches the model, in the ids of `transformers`, or the user is told."""

import datetime
import io
import json
import sys

import datasets
import pandas as pd
import pytest

from jaxrm.data.layouts import layouts
from jaxrm.errors import UserError
from tests.data.samples import SAMPLES, UNLABELLED, assistant, user

SYSTEM = {"role": "system", "content": "Answer in French."}
ASK, GOOD, BAD = user("How far is Lyon?"), assistant("Loin."), assistant("Blue.")
EARLIER = [user("Hello"), assistant("Bonjour")]
RESULT = {"role": "tool", "content": "465 km"}
ROUTE = {"name": "route", "arguments": {"to": "Lyon"}}
FARE = {"name": "fare", "arguments": {"seats": "two"}}


def schema(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"name": name, "description": "Looks it up", "parameters": parameters}


SCHEMAS = [schema("route", "to"), schema("fare", "seats")]
TOOLS = [{"type": "function", "function": function} for function in SCHEMAS]


def calling(*calls, content=""):
    listed = [{"type": "function", "function": call} for call in calls]
    return assistant(content) | {"tool_calls": listed}


def spelt(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def parts(role, **typed):
    return {"role": role, "content": [{"type": t, "value": v} for t, v in typed.items()]}


CALLS = {
    "plain": [calling(ROUTE, FARE), RESULT],
    "OpenAI": [calling(spelt(ROUTE), spelt(FARE), content=None), RESULT],
    "OpenAI's responses": [
        *({"type": "function_call", "call_id": "1", **spelt(call)} for call in (ROUTE, FARE)),
        {"type": "function_call_output", "call_id": "1", "output": "465 km"},
    ],
    "ms-swift": [
        *({"role": "tool_call", "content": json.dumps(call)} for call in (ROUTE, FARE)),
        RESULT | {"role": "tool_response"},
    ],
    "LLaMA-Factory": [
        {"from": "function_call", "value": json.dumps([ROUTE, FARE])},
        {"from": "observation", "value": "465 km"},
    ],
    "LLaMA-Factory's parts": [
        assistant([{"type": "tool_call", "value": json.dumps(call)} for call in (ROUTE, FARE)]),
        parts("tool", text="465 km"),
    ],
}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder"])
@pytest.mark.parametrize("spelling", CALLS)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(SCHEMAS), list(map(json.dumps, TOOLS))])
def test_spellings_of_tool_calls(data, templated, caplog, template, spelling, tools):
    data = data.using(templated(template))
    record = {"messages": [ASK, *CALLS[spelling], GOOD], "tools": tools}
    assert data.ids([record]) == [data.stock(ASK, *CALLS["plain"], GOOD, tools=TOOLS)]
    assert not caplog.text


@pytest.mark.parametrize(
    ("template", "given", "meant"),
    [
        ("llama3_1", [calling(ROUTE), RESULT | {"content": {"km": 465}}], None),
        ("llama3_1", [GOOD | {"tool_calls": []}, ASK], [GOOD, ASK]),
        (
            "qwen2_5",
            [assistant(None) | {"function_call": spelt(ROUTE)}, RESULT | {"role": "function"}],
            [calling(ROUTE), RESULT],
        ),
        (
            "qwen2_5",
            [assistant("Wait."), {"role": "tool_call", "content": json.dumps(ROUTE)}, RESULT],
            [calling(ROUTE, content="Wait."), RESULT],
        ),
        ("qwen2_5", [{"from": "function_call", "value": "{oh"}, ASK], [assistant("{oh"), ASK]),
        (  # It can only join strings.
            "smollm2",
            [GOOD, RESULT | {"content": {"km": 465}}],
            [GOOD, RESULT | {"content": '{"km": 465}'}],
        ),
    ],
)
def test_other_tool_turns(data, templated, template, given, meant):
    data = data.using(templated(template))
    assert data.ids([{"messages": [ASK, *given, GOOD]}]) == [data.stock(ASK, *meant or given, GOOD)]


CHAT = [SYSTEM, *EARLIER, ASK]
HISTORY = {"system": SYSTEM["content"], "history": [["Hello", "Bonjour"]]}
STEER = "Hello\n<extra_id_1>Assistant\nBonjour\n<extra_id_1>User\nHow far is Lyon?"
WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
PLAIN = {"prompt": ASK["content"], "chosen": "Loin.", "rejected": "Blue."}


@pytest.mark.parametrize(
    "record",
    [
        HISTORY | PLAIN,
        HISTORY | WHOLE,
        HISTORY | WHOLE | {"prompt": ASK["content"]},
        HISTORY | PLAIN | {"history": EARLIER},
        HISTORY | {"chosen": [*CHAT, GOOD], "rejected": [*CHAT, BAD]},
        HISTORY | {"query": ASK["content"], "response": "Loin.", "rejected_response": "Blue."},
        WHOLE | {"prompt": CHAT},
        WHOLE | {"prompt": [turn | {"loss_weight": 0} for turn in CHAT]},
        {"prompt": CHAT, "chosen": [*CHAT[1:], GOOD], "rejected": [*CHAT[1:], BAD]},
        {"chosen": [*CHAT, GOOD], "rejected": [BAD]},
        {"chosen": [*CHAT, GOOD], "rejected": "Blue."},
        {"messages": [*CHAT, GOOD], "rejected_response": [BAD]},
        {"messages": [*CHAT, GOOD], "rejected_messages": [*CHAT, BAD]},
        {"messages": CHAT[:-1], **WHOLE},
        {"messages": [*CHAT, GOOD], "chosen": [GOOD], "rejected": [BAD]},
        {"messages": CHAT, "responses": ["Loin.", "Blue."], "ranks": [0, 1]},
        {"context": CHAT, "chosen": "Loin.", "rejected": "Blue."},
        {
            "chosen_messages": [*CHAT, parts("assistant", text="Loin.")],
            "rejected_messages": [*CHAT, parts("assistant", text="Blue.")],
        },
        {
            "system": SYSTEM["content"],
            "conversation": [
                {"human": "Hello", "assistant": "Bonjour"},
                {"human": ASK["content"], "assistant": "Loin."},
            ],
            "rejected_response": "Blue.",
        },
        {"system": SYSTEM["content"], "prompt": STEER}
        | {"response_1": "Blue.", "response_2": "Loin.", "preference_strength": 2},
    ],
)
def test_spellings_of_a_pair_with_a_past(qwen, caplog, record):
    assert qwen.ids([record]) == [qwen.stock(*CHAT, reply) for reply in (GOOD, BAD)]
    assert not caplog.text


def test_a_prompt_may_end_with_a_result_and_a_reply_may_have_its_own_column(qwen):
    asked = [ASK, calling(ROUTE), RESULT]
    expected = [qwen.stock(*asked, reply) for reply in (GOOD, BAD)]
    assert qwen.ids([{"messages": asked, "chosen": [GOOD], "rejected": [BAD]}]) == expected
    assert qwen.ids([{"messages": asked, "response": "Loin."}]) == expected[:1]
    assert qwen.ids([{"prompt": asked, "messages": [GOOD]}]) == expected[:1]
    told = {"prompt": ASK["content"], "response": [RESULT, GOOD]}
    assert qwen.ids([told]) == [qwen.stock(ASK, RESULT, GOOD)]
    assert qwen.ids([{"messages": asked, "steps": ["Loin."]}], scoring=True) == [
        qwen.stock(*asked, assistant("Loin.\n"))
    ]


@pytest.mark.parametrize("name", sorted(layouts().keys() - {"value", "rollouts"}))
@pytest.mark.parametrize(
    ("column", "value"), [("system", "route"), ("history", [["route", "?"]]), ("tools", TOOLS)]
)
def test_every_layout_takes_its_context(qwen, caplog, name, column, value):
    examples = qwen.load(
        [SAMPLES[name] | {column: value}], max_length=4096, scoring=name in UNLABELLED
    )
    assert all("route" in text for example in examples for text in qwen.texts(example))
    assert examples.layout == name and not caplog.text


@pytest.mark.parametrize(
    ("record", "column"),
    [
        (SAMPLES["value"] | {"system": "Be kind."}, "system"),
        ({"text": "Loin.", "tools": TOOLS}, "tools"),
        ({"messages": [SYSTEM, ASK, GOOD], "system": "Be kind."}, "system"),
        (WHOLE | {"prompt": "Something else"}, "prompt"),
        (PLAIN | {"history": "Two operations."}, "history"),
        (PLAIN | {"tools": ["hammer"]}, "tools"),
        (PLAIN | {"input": "From Paris."}, "input"),
        (PLAIN | {"context": "From Paris."}, "context"),
        (PLAIN | {"system_prompt": "Be kind."}, "system_prompt"),
        (PLAIN | {"chat_template_kwargs": {"mood": "calm"}}, "chat_template_kwargs"),
        (PLAIN | {"images": ["map.png"]}, "images"),
        ({"prompt": "Q", "response": "a", "responses": ["b", "c"]}, "response"),
    ],
)
def test_a_column_that_goes_unused_is_named_also_from_the_cache(qwen, caplog, record, column):
    path = qwen.write("a.jsonl", [record | {column: None}] * 120 + [record] * 2)
    for _ in ("built", "cached"):
        caplog.clear()
        qwen.load(path)
        assert f"a.jsonl, line 121 and 1 more: The column {column!r} does not reach" in caplog.text
    caplog.clear()
    qwen.load(path, columns=f"{column}=")
    assert not caplog.text


def test_a_column_that_repeats_the_text_is_no_cause_for_a_warning(qwen, caplog):
    qwen.load([WHOLE | {"prompt": ASK["content"], "messages": [ASK, GOOD], "id": 7, "images": []}])
    qwen.load([{"text": "Q: Why? A: So.", "question": "Why?", "response": "So."}])
    assert not caplog.text


@pytest.mark.parametrize("container", ["file", "pipe", "frame"])
def test_one_chat_makes_the_rows_of_a_file_chats(qwen, caplog, monkeypatch, container):
    rated = {"response": "Loin.", "helpfulness": 3}
    records = [rated | {"prompt": ASK["content"]}] * 600 + [rated | {"prompt": STEER}]
    source = pd.DataFrame(records) if container == "frame" else qwen.write("a.jsonl", records)
    if container == "pipe":
        piped = io.TextIOWrapper(io.BytesIO((qwen.folder / "a.jsonl").read_bytes()))
        monkeypatch.setattr(sys, "stdin", piped)
        source = "-"
    assert qwen.ids(source) == [qwen.stock(ASK, GOOD)] * 600 + [qwen.stock(*EARLIER, ASK, GOOD)]
    assert "--data.as_chat" in caplog.text


def test_the_records_of_a_list_do_not_affect_each_other(qwen):
    records = [PLAIN, HISTORY | PLAIN, *SAMPLES.values(), PLAIN]
    together = qwen.load(records, scoring=True)
    alone = [qwen.load([record], scoring=True) for record in records]
    assert list(map(qwen.texts, together)) == [qwen.texts(e) for each in alone for e in each]
    assert [together.layout_of(i).name for i in range(len(records))] == [e.layout for e in alone]
    pairs = [PLAIN, SAMPLES["rewardbench"], SAMPLES["rewardbench"], SAMPLES["rewardbench"]]
    assert qwen.ids(pairs) == [ids for record in pairs for ids in qwen.ids([record])]


@pytest.mark.parametrize(
    "records",
    [
        [
            {"messages": [ASK, calling(call), RESULT | {"content": result}, GOOD], "tools": [tool]}
            for call, tool, result in zip((ROUTE, FARE), TOOLS, ("far", "dear"), strict=True)
        ],
        [PLAIN | {"chosen": chosen} for chosen in (465, "Loin.", True, 'a "b"')],
    ],
)
def test_every_container_gives_the_same_ids(qwen, records):
    expected = qwen.ids(qwen.write("a.jsonl", records))
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    dataset.to_parquet(qwen.folder / "json.parquet")
    sources = [records, dataset, str(qwen.folder / "json.parquet"), pd.DataFrame(records)]
    if "tools" in records[0]:  # Structs get a null for each key that only other rows have.
        pd.DataFrame(records).to_parquet(structs := str(qwen.folder / "structs.parquet"))
        sources += [structs, pd.read_parquet(structs)]
    for source in sources:
        assert qwen.ids(source) == expected


def test_a_gap_in_a_data_frame_is_a_missing_field(qwen):
    records = [{"text": "Loin."}, {"prompt": "Q", "response": "a"}]
    assert qwen.ids(pd.DataFrame(records).convert_dtypes()) == qwen.ids(records)
    with pytest.raises(UserError, match="the DataFrame, row 2: field 'chosen' is missing"):
        qwen.load(pd.DataFrame([PLAIN, PLAIN | {"chosen": float("nan")}]))


@pytest.mark.parametrize(
    ("template", "record", "warning"),
    [
        ("qwen2_5", {"messages": [{"role": "critic", "content": "a"}, ASK, GOOD]}, "does not know"),
        ("phi3", {"messages": [ASK, GOOD, RESULT, GOOD]}, "a turn with the role tool"),
        ("llama3", {"messages": [ASK, GOOD], "tools": TOOLS}, "the tools"),
        ("llama3_1", {"messages": [ASK, calling(ROUTE, content="a")]}, "a part of the reply"),
        ("qwen2_5", {"messages": [ASK, GOOD | {"reasoning_content": "a"}]}, "a part of the reply"),
        ("deepseek_r1_distill", {"messages": [ASK, assistant("<think>Hm</think>a")]}, "a part"),
        ("qwen3", {"messages": [ASK, assistant("<think>Hm</think>a")] * 2}, ""),
        ("gemma3", {"messages": [SYSTEM, ASK, assistant(" a ")]}, ""),
    ],
)
def test_what_a_template_leaves_out_is_said(data, templated, caplog, template, record, warning):
    data = data.using(templated(template))
    assert data.ids([record]) == [data.stock(*record["messages"], tools=record.get("tools"))]
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


@pytest.mark.parametrize("scoring", [False, True])
@pytest.mark.parametrize(
    ("template", "reply"),
    [("llama3", calling(ROUTE)), ("deepseek_r1_distill", assistant("<think>Hm</think>"))],
)
def test_a_template_that_loses_the_reply_is_refused(data, templated, template, reply, scoring):
    records = [{"prompt": [ASK], "response": [said]} for said in (GOOD, reply)]
    with pytest.raises(UserError, match="record 2: the chat template leaves the reply out"):
        data.using(templated(template)).load(records, scoring=scoring)


def test_the_template_for_a_tokenizer_without_one_shows_tools(data, make_tokenizer):
    data = data.using(make_tokenizer(template=None))
    (text,) = data.texts(data.load([{"messages": [ASK, calling(ROUTE)], "tools": TOOLS}])[0])
    assert json.dumps(TOOLS) in text and json.dumps(ROUTE) in text


def test_a_pair_that_the_template_makes_identical_is_dropped(data, templated):
    data = data.using(templated("deepseek_r1_distill"))
    same = {"prompt": [ASK], "chosen": "<think>Map</think>Far", "rejected": "<think>Hm</think>Far"}
    examples = data.load([same, WHOLE])
    assert (len(examples), examples.dropped) == (1, {"identical once rendered": 1})
    assert len(data.load([same], scoring=True)) == 1


@pytest.mark.parametrize("template", ["llama3_2", "gptoss"])
def test_a_template_prints_the_date_of_the_settings(data, templated, template):
    data, today = data.using(templated(template)), datetime.datetime.now().date()
    assert data.tokenization().settings.date == today.isoformat()
    path = data.write("a.jsonl", [{"messages": [ASK, GOOD]}])
    assert data.ids(path) == [data.stock(ASK, GOOD)]
    stock = data.decode(data.stock(ASK, GOOD)).replace(today.isoformat(), "2024-02-09")
    stock = stock.replace(today.strftime("%d %b %Y"), "09 Feb 2024")
    assert data.texts(data.load(path, date="2024-02-09")[0]) == [stock]


def test_a_tree_of_openr_gives_its_prefixes(data):
    def node(text, value, *children):
        return {"text": text, "mc_value": value, "children": list(children)}

    tree = node("Q", 0.75, node("a", 0.5, node("b", 0)), node("c", 1), node("d", None))
    examples = data.load([{"question": "Q", "reasoning_steps": tree}])
    assert {data.texts(e)[0][3:-4]: e.texts[0].labels.item() for e in examples} == {
        "Q\n": 0.75,
        "Q\n\na": 0.5,
        "Q\n\na\n\nb": 0,
        "Q\n\nc": 1,
    }


@pytest.mark.parametrize("labels", [{"value": ["+", "-"]}, {"label": '["+", "-"]'}])
def test_math_shepherd_may_list_its_signs(data, labels):
    listed = {"input": SAMPLES["math_shepherd"]["input"], **labels}
    assert data.load([listed]).fingerprint == data.load([SAMPLES["math_shepherd"]]).fingerprint
