"""One run, as each agent framework saves it, gives the tokens of its plain messages."""

import json

import pytest

from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from tests.data.samples import assistant, user
from tests.data.test_chats import ASK, GOOD, ROUTE, SCHEMAS, SYSTEM, TOOLS, calling

OWN = TokenizationMode(ending="last_turn", turns="own")
THOUGHT, WORDS, FOUND, NAME, ARGUMENTS = "I need a map.", "Wait.", "465 km", *ROUTE.values()
RESULT = {"role": "tool", "content": FOUND}
RUN = [ASK, calling(ROUTE, content=WORDS) | {"reasoning_content": THOUGHT}, RESULT, GOOD]
SPELT = json.dumps(ARGUMENTS)
OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": NAME, "arguments": SPELT}}
TEXT, THINKING = {"type": "text", "text": WORDS}, {"type": "thinking", "thinking": THOUGHT}
TOOL_USE = {"type": "tool_use", "id": "c", "name": NAME, "input": ARGUMENTS}

RESPONSES = [
    {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": ASK["content"]}],
    },
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": THOUGHT}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": WORDS}]},
    {"type": "function_call", "id": "f", "call_id": "c", "name": NAME, "arguments": SPELT},
    {"type": "function_call_output", "call_id": "c", "output": FOUND},
    {"type": "reasoning", "id": "s", "summary": [], "encrypted_content": "gAAA"},
    GOOD,
]
LANGCHAIN = [
    {"type": "human", "content": ASK["content"], "additional_kwargs": {}},
    {
        "type": "ai",
        "content": [TEXT, TOOL_USE],
        "additional_kwargs": {"reasoning_content": THOUGHT},
        "tool_calls": [{"name": NAME, "args": ARGUMENTS, "id": "c", "type": "tool_call"}],
        "invalid_tool_calls": [],
    },
    {"type": "tool", "content": FOUND, "tool_call_id": "c", "status": "success"},
    {"type": "ai", "content": GOOD["content"], "id": "run-1"},
]
INSPECT = [
    ASK | {"source": "input"},
    assistant([{"type": "reasoning", "reasoning": THOUGHT, "redacted": False}, TEXT])
    | {"tool_calls": [{"id": "c", "function": NAME, "arguments": ARGUMENTS, "type": "function"}]},
    RESULT | {"tool_call_id": "c", "function": NAME},
    GOOD | {"source": "generate"},
]
ATIF = [
    {"step_id": 1, "source": "user", "message": ASK["content"]},
    {
        "step_id": 2,
        "source": "agent",
        "message": [TEXT],
        "reasoning_content": THOUGHT,
        "tool_calls": [{"tool_call_id": "c", "function_name": NAME, "arguments": ARGUMENTS}],
        "observation": {"results": [{"source_call_id": "c", "content": FOUND}]},
        "metrics": {"cost_usd": 0.1},
    },
    {"step_id": 3, "source": "agent", "message": GOOD["content"]},
]
SWE_AGENT = [
    ASK | {"message_type": "observation", "agent": "main"},
    assistant(WORDS)
    | {"thought": WORDS, "action": "route Lyon", "tool_calls": [OPENAI_CALL]}
    | {"thinking_blocks": [THINKING | {"signature": "x"}]},
    RESULT | {"content": [{"type": "text", "text": FOUND}], "tool_call_ids": ["c"]},
    GOOD,
]
TAU2 = [
    {"role": "user", "content": None, "tool_calls": [{"id": "u", "name": "look", "arguments": {}}]},
    {"role": "tool", "id": "u", "content": "A road.", "requestor": "user"},
    ASK | {"cost": 0.1, "turn_idx": 2},
    RUN[1] | {"tool_calls": [{"id": "c", **ROUTE, "requestor": "assistant"}]},
    {"role": "tool", "tool_messages": [RESULT | {"id": "c", "error": False}]},
    GOOD,
]
CHATS = {
    "OpenAI's Responses": RESPONSES,
    "Anthropic": [
        ASK,
        assistant([THINKING, {"type": "redacted_thinking", "data": "x"}, TEXT, TOOL_USE]),
        user([{"type": "tool_result", "tool_use_id": "c", "content": FOUND}]),
        GOOD,
    ],
    "Gemini": [
        {"role": "user", "parts": [{"text": ASK["content"]}]},
        {
            "role": "model",
            "parts": [
                *({"text": THOUGHT, "thought": True}, {"text": WORDS}),
                {"functionCall": {"name": NAME, "args": ARGUMENTS}, "thoughtSignature": "x"},
            ],
        },
        {"role": "user", "parts": [{"function_response": {"name": NAME, "response": FOUND}}]},
        GOOD,
    ],
    "LangChain": LANGCHAIN,
    "LangChain's dictionaries": [{"type": turn["type"], "data": turn} for turn in LANGCHAIN],
    "LangChain's dumps": [
        {"lc": 1, "type": "constructor", "id": ["langchain", f"{name}Message"], "kwargs": turn}
        for name, turn in zip(["Human", "AI", "Tool", "AI"], LANGCHAIN, strict=True)
    ],
    "LiteLLM": [
        ASK,
        RUN[1]
        | {"tool_calls": [OPENAI_CALL], "thinking_blocks": [THINKING], "function_call": None},
        *RUN[2:],
    ],
    "Inspect": INSPECT,
    "ATIF": ATIF,
    "SWE-agent": SWE_AGENT,
    "tau2-bench": TAU2,
    "mini-swe-agent": [*RUN, {"role": "exit", "content": "Submitted", "extra": {}}],
}


@pytest.fixture
def qwen3(data, templated):
    return data.using(templated("qwen3"))


@pytest.mark.parametrize("spelling", CHATS)
def test_spellings_of_a_run(qwen3, caplog, spelling):
    assert qwen3.ids([{"messages": CHATS[spelling]}]) == [qwen3.stock(*RUN)]
    assert not caplog.text


def test_gemmas_results_come_before_the_words_of_their_turn(qwen3):
    turn = calling(ROUTE, content="Loin.") | {"tool_responses": [{"name": NAME, "response": FOUND}]}
    record = {"messages": [ASK, turn], "turn_labels": [0.5], "reward": 1}
    (text,) = qwen3.load([record], mode=OWN)[0].texts
    assert text.ids.tolist() == qwen3.stock(ASK, calling(ROUTE), RESULT, GOOD)
    assert [turn.label for turn in text.turns] == [0.5, 0.5]


ANTHROPIC_TOOLS = [
    {"input_schema" if key == "parameters" else key: value for key, value in schema.items()}
    for schema in SCHEMAS
]
SAMPLE = {"id": 7, "epoch": 1, "input": ASK["content"], "target": "Far", "messages": INSPECT}
SAMPLE |= {"output": {"completion": "Loin."}, "scores": {"match": {"value": "C"}}}
SAMPLE |= {"events": [{"event": "sample_init"}, {"event": "model", "tools": SCHEMAS}]}
SIMULATION = {"task_id": "7", "reward_info": {"reward": 1.0}, "messages": TAU2, "tools": TOOLS}
FILES = {
    "tau2-bench": {"timestamp": "2025", "info": {"git_commit": "x"}, "tasks": []}
    | {"simulations": [SIMULATION]},
    "Inspect": {"version": 2, "status": "success", "eval": {}, "samples": [SAMPLE]},
    "ATIF": {"agent": {"tool_definitions": TOOLS}, "steps": ATIF, "reward": 1},
    "SWE-agent": {"trajectory": [{"action": "route"}], "history": SWE_AGENT, "resolved": True}
    | {"tools": ANTHROPIC_TOOLS},
    "verifiers": {"example_id": 7, "prompt": RUN[:1], "completion": RUN[1:], "reward": 1.0}
    | {"answer": "Far", "oai_tools": TOOLS},
    "Responses": {"input": RESPONSES[:1], "output": RESPONSES[1:], "tools": SCHEMAS, "reward": 1},
    "Gemini": {"contents": CHATS["Gemini"], "tools": TOOLS, "reward": 1},
    "NeMo Gym": {
        "responses_create_params": {"input": RESPONSES[:1], "tools": SCHEMAS},
        "response": {"object": "response", "output": RESPONSES[1:]},
        "reward": 1.0,
    },
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("program", FILES)
def test_a_file_loads_as_it_is_saved(qwen3, caplog, program, indent):
    path = qwen3.write("run.json", json.dumps(FILES[program], indent=indent))
    (example,) = qwen3.load(path, mode=OWN, kinds=["labelled"], max_length=4096)
    (text,) = example.texts
    assert text.ids.tolist() == qwen3.stock(*RUN, tools=TOOLS)
    assert (text.labels.tolist(), len(text.turns), caplog.text) == ([1], 2, "")


def test_a_file_of_results_may_be_larger_than_a_record(qwen3, monkeypatch):
    monkeypatch.setattr("jaxrm.data.sources.json_text.MAX_RECORD_CHARACTERS", 10_000)
    results = FILES["tau2-bench"] | {"simulations": [SIMULATION] * 30}
    assert len(qwen3.load(qwen3.write("run.json", json.dumps(results, indent=2)))) == 30


def test_a_bare_list_of_messages_is_one_chat(qwen3):
    for name in ("a.traj.json", "b.traj"):
        qwen3.write(f"runs/{name}", json.dumps(RUN, indent=2))
    lines = qwen3.write("lists.jsonl", [RUN, RUN])
    assert qwen3.ids(str(qwen3.folder / "runs")) == qwen3.ids(lines) == [qwen3.stock(*RUN)] * 2


def test_lines_of_messages_are_parted_by_their_conversation(qwen3):
    lines = [turn | {"conversation_id": number} for number in (1, 2) for turn in RUN]
    assert qwen3.ids(qwen3.write("lines.jsonl", lines)) == [qwen3.stock(*RUN)] * 2


LOOK = {"name": "look", "arguments": {}}
ODD_RUNS = {
    "no inline results": [ASK, RUN[1] | {"tool_responses": None}, *RUN[2:]],
    "another key for the result": [*RUN[:2], {"role": "tool", "output": FOUND}, GOOD],
    "camel case": [
        ASK,
        RUN[1] | {"tool_calls": None, "toolCalls": [ROUTE | {"time": 1}]},
        *RUN[2:],
    ],
    "a streamed call": [
        ASK,
        LANGCHAIN[1] | {"content": [TEXT, TOOL_USE | {"input": {}}]},
        *RUN[2:],
    ],
    "a refusal": [*RUN[:3], assistant("") | {"refusal": GOOD["content"]}],
    "a user's empty call": [user("") | {"tool_calls": [LOOK]}, RESULT, *RUN],
    "a user's call with words": [ASK | {"tool_calls": [LOOK]}, RESULT, *RUN[1:]],
}


@pytest.mark.parametrize("oddity", ODD_RUNS)
def test_odd_spellings_of_a_run(qwen3, oddity):
    assert qwen3.ids([{"messages": ODD_RUNS[oddity]}]) == [qwen3.stock(*RUN)]


def test_the_system_prompts_of_responses_and_gemini(qwen3):
    told = SYSTEM["content"]
    records = [
        {"instructions": told, "input": ASK["content"], "output": RESPONSES[1:4]},
        {"systemInstruction": {"parts": [{"text": told}]}, "contents": CHATS["Gemini"][:2]},
    ]
    assert qwen3.ids(records) == [qwen3.stock(SYSTEM, *RUN[:2])] * 2


def test_tools_that_a_provider_ran_and_data_that_looks_like_a_part(qwen3):
    ran = {"type": "code_interpreter_call", "id": "i", "code": "1+1", "outputs": [{"logs": "2"}]}
    listed = RESULT | {"content": [{"type": "document", "title": "Map"}]}
    (text,) = qwen3.texts(qwen3.load([{"messages": [ASK, ran, *RUN[1:2], listed, GOOD]}])[0])
    assert all(said in text for said in ('{"code": "1+1"}', '"logs": "2"', '"title": "Map"'))


@pytest.mark.parametrize("revision", [1, 2])
@pytest.mark.parametrize("template", ["gemma4", "gemma4_v2", "gemma4_v10"])
def test_gemmas_template_gets_its_own_form(data, templated, template, revision):
    data, results = data.using(templated(template)), [{"name": NAME, "response": {"km": 465}}]
    turns = [ASK, calling(ROUTE, content="Loin.") | {"tool_responses": results}]
    assert data.ids([{"messages": turns}], revision=revision) == [data.stock(*turns)]


def test_masks_on_items_and_parts(qwen3):
    masked = [item | {"weight": 0} for item in RESPONSES[1:4]]
    (text,) = qwen3.load([{"messages": [ASK, *masked, *RESPONSES[4:]]}], mode=OWN)[0].texts
    assert [bool(turn.stop) for turn in text.turns] == [False, True]
    halves = [GOOD | {"loss": False}, RESPONSES[3] | {"loss": True}]
    for turns in (halves, [assistant([TEXT | {"weight": 0}, TEXT])]):
        with pytest.raises(UserError, match="a turn is trained whole or not"):
            qwen3.load([{"messages": [ASK, *turns]}], mode=OWN)


def test_rows_that_merely_have_a_role_stay_rows(qwen3):
    rows = qwen3.write("rows.jsonl", [{"role": "buyer", "content": "Good."}] * 2)
    assert len(qwen3.load(rows, columns="text=content")) == 2


def test_columns_take_dotted_names(qwen3):
    record = {"run": {"Log": RUN}, "info": json.dumps({"checks": [{"passed": False}]})}
    options = {"columns": "messages=run.log,reward=info.checks.0.passed", "kinds": ["labelled"]}
    (text,) = qwen3.load([record], **options)[0].texts
    assert (text.ids.tolist(), text.labels.tolist()) == (qwen3.stock(*RUN), [0])
    with pytest.raises(UserError, match=r"names 'run\.lag'"):
        qwen3.load([record], columns="messages=run.lag")


def test_other_keys_are_listed(qwen3):
    (summary,) = qwen3.load([{"messages": ATIF, "trial": 1}]).summaries
    assert summary.unused_columns == ["trial", "step_id (in messages)", "metrics (in messages)"]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (calling({"name": NAME, "params": ARGUMENTS}), "arguments in `arguments`, not 'params'"),
        (assistant([{"type": "image_url", "image_url": "a.png"}]), "without images"),
        (GOOD | {"audio": {"id": "a"}}, "without images or sound"),
        ({"type": "item_reference", "id": "a"}, "item_reference"),
    ],
)
def test_what_cannot_be_read_is_refused(qwen3, reply, words):
    with pytest.raises(UserError, match=words):
        qwen3.load([{"messages": [ASK, reply]}])


@pytest.mark.parametrize(
    "marks", [{"is_demo": True}, {"is_copied_context": True}, {"source": "input"}, {"masked": True}]
)
def test_a_turn_that_the_model_did_not_write_is_not_trained(qwen3, marks):
    (text,) = qwen3.load([{"messages": [ASK, GOOD | marks, ASK, GOOD]}], mode=OWN)[0].texts
    assert [bool(turn.stop) for turn in text.turns] == [False, True]


def test_no_column_joins_a_whole_run_unless_it_is_mapped(qwen3):
    ended, greeted = RUN[:3], [assistant("Hello"), ASK, GOOD]
    with pytest.raises(UserError, match="response=output for the first, or output= for"):
        qwen3.load([{"messages": ended, "label": 1, "output": "Loin."}])
    for name in ("answer", "response", "output"):
        record = {"messages": ended, "reward": 0, name: "Loin."}
        assert qwen3.ids([record]) == [qwen3.stock(*ended)]
        assert qwen3.ids([record], columns=f"response={name}") == [qwen3.stock(*RUN)]
    assert qwen3.ids([{"messages": ended, "answer": "Loin."}]) == [qwen3.stock(*ended)]
    record = {"messages": greeted, "reward": 1, "instruction": SYSTEM["content"]}
    assert qwen3.ids([record]) == [qwen3.stock(*greeted)]
    joined = qwen3.stock(user(SYSTEM["content"]), *greeted)
    assert qwen3.ids([record], columns="prompt=instruction") == [joined]


def test_step_labels_may_name_their_messages(qwen3):
    record = {"messages": RESPONSES, "step_labels": {"2": 1, "6": 0}, "label": 0}
    (text,) = qwen3.load([record], mode=OWN, kinds=["labelled"])[0].texts
    assert [turn.label for turn in text.turns] == [1, 0]
    with pytest.raises(UserError, match="index of an assistant's message, but is 4"):
        qwen3.load([record | {"step_labels": {"4": 1}}], mode=OWN)


def test_the_samples_of_qwen_math_and_the_pairs_of_judgebench(qwen3):
    samples = qwen3.load([{"question": "Q", "response": ["a", "b"], "score": [True, False]}])
    assert [(qwen3.texts(e), e.texts[0].labels[0]) for e in samples] == [
        (["<s>Q\na</s>"], 1),
        (["<s>Q\nb</s>"], 0),
    ]
    pair = {"question": "Q", "response_A": "a", "response_B": "b", "label": "B>A"}
    assert qwen3.ids([pair]) == [qwen3.stock(user("Q"), assistant(said)) for said in "ba"]
