"""What each layout makes of a record, and how a layout is chosen."""

import json

import numpy as np
import pytest

from jaxrm.data.layouts import layouts
from jaxrm.data.prepare import load_examples
from jaxrm.errors import UserError
from tests.data.samples import SAMPLES, UNLABELLED, assistant, user


def chat(*turns):
    """What the test template makes of turns that alternate, unless their role is given."""
    roles = ["user", "assistant"] * len(turns)
    turns = [t if isinstance(t, dict) else {"role": roles.pop(0), "content": t} for t in turns]
    return "<s>" + "".join(f"<|turn|>{t['role']}\n{t['content']}<|end|>\n" for t in turns)


def plain(*texts):
    return [f"<s>{text}</s>" for text in texts]


def known(values, flags):
    return [value if flag else None for value, flag in zip(values.tolist(), flags, strict=True)]


def steps(data, text):
    """Each step's label, under the text up to its read-out."""
    prefixes = (data.decode(text.ids[text.response_start : end + 1]) for end in text.step_ends)
    return dict(zip(prefixes, known(text.step_labels, text.step_labels_known), strict=True))


SYSTEM = {"role": "system", "content": "S"}
A_BEATS_B = [[chat("Q", "a"), chat("Q", "b")]]
TEXTS = {
    "alpaca": [[chat(SYSTEM, "H", "h", "Q\nI", reply) for reply in "ab"]],
    "arena": A_BEATS_B,
    "document": [plain("Question: Q\nAnswer: long")],
    "helpsteer": [plain("Q a")],
    "helpsteer_pairs": A_BEATS_B,
    "labelled_responses": [plain("Q a"), plain("Q b")],
    "llmbar": A_BEATS_B,
    "math_shepherd": [plain("Q\nStep 1: a\nStep 2: 1-\n")],
    "named_pairs": A_BEATS_B,
    "nemo": A_BEATS_B,
    "openr": [plain("Q\n\na"), plain("Q\n\na\n\nb")],
    "openr_flat": [plain("Q\na")],
    "next_steps": [plain("Q\na\nb\n"), plain("Q\na\nc\n")],
    "ovm": [plain("Q\na\nb"), plain("Q\nc")],
    "ovm_flat": [plain("Q\na")],
    "pairs": A_BEATS_B,
    "prm800k": [plain("Q\na\nb\nc\n", "Q\nx\n", "Q\na\ny\n", "Q\na\nb\nz\n")],
    "processbench": [plain("Q\na\nb\nc\n")],
    "ranking": [plain("Q a", "Q b", "Q c")],
    "responses": [plain("Q a"), plain("Q b")],
    "rewardbench": [[chat("Q", reply) for reply in "abc"]],
    "rm_bench": [[chat("Q", reply) for reply in "abcdef"]],
    "sharegpt": A_BEATS_B,
    "stepwise": [plain("Q\na\nb\n")],
    "swift": A_BEATS_B,
    "text": [[chat("Q", "a")]],
    "trajectory": [[chat("Q", "a", "Bye")]],
    "turns": [[chat("Q", "a")]],
    "ultrafeedback": A_BEATS_B,
    "unfinished": [["<s>Q\na\nb"]],
    "value": [plain("Problem: Q\nSolution:\nStep 1: a\n")],
}


@pytest.mark.parametrize("name", sorted(layouts().keys() - {"rollouts"}))  # Those are ids.
def test_every_layout_is_recognised_and_read(data, name):
    examples = data.load([SAMPLES[name]], scoring=name in UNLABELLED)
    assert examples.layout == name
    assert [data.texts(example) for example in examples] == TEXTS[name]
    assert examples.nested == (len(TEXTS[name]) > 1)


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]},
        {  # UltraFeedback, binarized
            "prompt": "Q",
            "chosen": [user("Q"), assistant("a")],
            "rejected": [user("Q"), assistant("b")],
            "messages": [user("Q"), assistant("a")],
            "score_chosen": 8,
        },
        {
            "prompt": [user("Q")],
            "chosen": [user("Q"), assistant("a")],
            "rejected": [user("Q"), assistant("b")],
        },
        {"prompt": "Q", "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"prompt": [user([{"type": "text", "text": "Q"}])], "chosen": "a", "rejected": "b"},
        {"instruction": "Q", "input": "", "output": ["a", "b"]},
        {"prompt": "Q", "chosen": "a", "rejected": "b", "chosen_model": "m", "subset": "s"},
        {"prompt": "Q", "response_a": "b", "response_b": "a", "winner": "Model B"},
        {"prompt": "Q", "response_a": "b", "response_b": "a", "winner": "B > A"},
        {
            "prompt": '["Q"]',
            "response_a": '["b"]',
            "response_b": '["a"]',
            "winner_model_a": 0,
            "winner_model_b": 1,
        },
        {"instruction": "Q", "chosen": "a", "rejected": "b"}
        | {"chosen_response": "a", "rejected_response": "b", "output_1": "b", "output_2": "a"},
        {"prompt": "Q", "response_1": "a", "response_2": "b", "preference_strength": -1},
    ],
)
def test_other_spellings_of_one_chat_pair(data, record):
    (pair,) = data.load([record])
    assert [data.texts(pair)] == A_BEATS_B
    assert [text.rank for text in pair.texts] == [0, 1]
    assert data.decode(pair.texts[1].ids[pair.texts[1].response_start :]) == "b<|end|>\n"


@pytest.mark.parametrize(
    ("record", "ranks"),
    [
        (SAMPLES["ranking"], [0, 0, 1]),
        ({"prompt": "Q", "responses": ["a", "b", "c"], "ranks": [7, 1, 7]}, [0, 1, 1]),
        (SAMPLES["rewardbench"], [0, 1, 1]),
        (SAMPLES["arena"] | {"winner": "tie (bothbad)"}, [0, 0]),
        (SAMPLES["pairs"] | {"tie": True}, [0, 0]),
        (SAMPLES["llmbar"] | {"label": 0}, [0, 0]),
    ],
)
def test_ranks_and_ties(data, record, ranks):
    assert [text.rank for text in data.load([record])[0].texts] == ranks


def test_scoring_keeps_the_order_of_the_record(data):
    (ranking,) = data.load([SAMPLES["ranking"]], scoring=True)
    assert data.texts(ranking) == plain("Q c", "Q a", "Q b")
    assert [text.rank for text in ranking.texts] == [1, 0, 0]


def test_optional_columns_of_a_pair(data):
    extras = {"margin": "1.5", "weight": 0, "preference": 0.75, "subset": "chat"}
    given, default = data.load([SAMPLES["pairs"] | extras, SAMPLES["pairs"] | {"weight": None}])
    assert (given.margin, given.weight, given.preference, given.subset) == (1.5, 0, 0.75, "chat")
    assert (default.margin, default.weight, default.preference, default.subset) == (0, 1, 1, "")


def test_a_transcript_has_its_prompt_found_and_can_become_a_chat(data):
    prompt = "\n\nHuman: Q\n\nAssistant: h\n\nHuman: R\n\nAssistant:"
    whole = [{"chosen": f"{prompt} a", "rejected": f"{prompt} b"}]
    split = [{"prompt": prompt, "chosen": " a", "rejected": " b"}]
    assert data.load(whole).fingerprint == data.load(split).fingerprint
    assert data.texts(data.load(whole, as_chat=True)[0]) == [chat("Q", "h", "R", x) for x in "ab"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stepwise", [{"a\n": 1, "a\nb\n": 0.25}]),
        ("processbench", [{"a\n": 1, "a\nb\n": 0, "a\nb\nc\n": None}]),
        ("math_shepherd", [{"Step 1: a\n": 1, "Step 1: a\nStep 2: 1-\n": 0}]),
        ("ovm", [{"a\n": 1, "a\nb": 0}]),
        (
            "prm800k",
            [
                {"a\n": 1, "a\nb\n": 1, "a\nb\nc\n": 0},
                {"x\n": 0},
                {"a\n": None, "a\ny\n": 0},
                {"a\n": None, "a\nb\n": None, "a\nb\nz\n": 1},
            ],
        ),
    ],
)
def test_step_labels(data, name, expected):
    assert [steps(data, text) for text in data.load([SAMPLES[name]])[0].texts] == expected


def test_boolean_step_labels_survive_the_cache(data):
    labels = [[True, False, False], [False], [True, True]]
    records = [{"prompt": "Q", "completions": ["s"] * len(x), "labels": x} for x in labels]
    for _ in ("built", "cached"):
        texts = [example.texts[0] for example in data.load(data.write("a.jsonl", records))]
        assert sum(text.step_labels_known.sum() for text in texts) == 6
        assert sum(text.step_labels.sum() for text in texts) == 3


def test_labels_are_numbers_booleans_or_strings_of_either(data):
    labels = [1, 0.5, True, "FALSE", " -2e0 ", "[invalid]"]
    examples = data.load([{"prompt": "Q", "completion": "a", "label": x} for x in labels])
    assert [example.texts[0].labels.item() for example in examples] == [1, 0.5, 1, 0, -2, 0]


def test_attributes_with_missing_values(data):
    records = [SAMPLES["helpsteer"], {"prompt": "Q", "response": "a", "coherence": ""}]
    examples = data.load(records)
    (text,) = examples[0].texts
    assert dict(zip(examples.label_names, known(text.labels, text.labels_known), strict=True)) == {
        "helpfulness": 3,
        "correctness": None,
        "coherence": None,
        "complexity": None,
        "verbosity": 0,
    }
    assert examples.dropped == {"no label": 1}
    chosen = data.load(records, attributes=("Verbosity", "helpfulness"))
    assert chosen.label_names == ("verbosity", "helpfulness")
    assert chosen[0].texts[0].labels.tolist() == [0, 3]
    with pytest.raises(UserError, match="names 'verbose', but no training record has it"):
        data.splits(train=records, attributes=("helpfulness", "verbose"))


def test_documents_have_their_own_tokens_and_length(data, roberta):
    from jaxrm.data.prepare import load_examples
    from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings

    config = data.config(form="short", max_document_length=5)
    tokenization = Tokenization(data.tokenizer, TokenizationSettings.from_config(config), roberta)
    record = SAMPLES["document"] | {"document": ["one", "two three four five six"]}
    (example,) = load_examples(data.write("a.jsonl", [record]), tokenization, config=config)
    assert data.texts(example) == plain("Question: Q\nAnswer: a")
    assert (example.answers, example.document_scores.tolist()) == (("a", "A"), [2, 1])
    expected = roberta(record["document"], truncation=True, max_length=5).input_ids
    assert [ids.tolist() for ids in example.documents] == expected
    (single,) = data.load([{"question": "Q", "answer": "a", "document": "one"}])
    assert [data.decode(ids) for ids in single.documents] == ["<s>one"]


def test_the_objective_settles_which_layout_is_meant(data):
    record = {"text": "t", "label": 1, "chosen": "a", "rejected": "b"}
    for kinds, layout in [(["text"], "text"), (["steps", "preference", "labelled"], "pairs")]:
        assert data.load([record], kinds=kinds).layout == layout
    assert data.load([record], layout="value").layout == "value"
    with pytest.raises(UserError, match=r"could be pairs \(chosen, rejected\) or value .*layout"):
        data.load([record])


def test_columns_can_be_mapped_and_ignored(data):
    record = {"Ask": "Q ", "good": "a", "chosen": "b", "weight": "70 kg", "id": 1}
    examples = data.load([record], columns="prompt=ask, chosen=good, rejected=chosen, weight=")
    assert data.texts(examples[0]) == plain("Q a", "Q b")
    assert examples.summaries[0].unused_columns == ["weight", "id"]


PAIR = {"question": "Q", "chosen": "a", "rejected": "b"}


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([PAIR], {"kinds": ["labelled"]}, "holds pairs or rankings.* needs labelled texts"),
        ([{"a": 1, "b": 2}], {}, "no known layout: it has the columns 'a', 'b'.*--data.columns"),
        ([PAIR], {"layout": "pears"}, "Did you mean pairs"),
        ([PAIR], {"columns": "prompt=qestion"}, "names 'qestion'"),
        ([PAIR], {"columns": "promt=question"}, "maps 'promt'"),
        ([PAIR], {"columns": "question"}, "should look like"),
        ([PAIR, {"chosen": "a", "rejected": "b"}], {}, "record 2: field 'prompt' is missing"),
        ([PAIR | {"weight": -1}], {}, "'weight' should be 0 or more"),
        ([PAIR | {"rejected": [assistant("b")]}], {}, "both be text, or both be messages"),
        ([{"messages": [{"role": "judge", "content": "a"}]}], {}, "record 1: .*unknown role"),
        ([{"messages": [user([{"type": "image"}])]}], {}, "without images"),
        ([SAMPLES["stepwise"] | {"labels": [1]}], {}, "'labels' has 1 items for 2 steps"),
        ([SAMPLES["stepwise"] | {"labels": [1, -1]}], {}, "from 0 to 1, but is -1"),
        ([SAMPLES["processbench"] | {"label": 3}], {}, "from 0 to 2, or -1"),
        ([{"input": "Q", "outputs": [{"response": "a"}]}], {}, r"in outputs\[0\]: field 'label'"),
    ],
)
def test_mistakes(data, records, options, message):
    with pytest.raises(UserError, match=message):
        data.load(records, **options)


def test_scoring_needs_no_labels_and_mixes_the_forms_of_a_text(data):
    records = [{"text": "t", "label": "good"}, {"prompt": "Q ", "response": "a"}, SAMPLES["text"]]
    examples = data.load(records, kinds=["labelled"], scoring=True)
    assert [data.texts(e) for e in examples] == [plain("t"), plain("Q a"), [chat("Q", "a")]]
    (solution,) = data.load([{"prompt": "Q", "steps": ["a", "b"]}], scoring=True)
    assert steps(data, solution.texts[0]) == {"a\n": None, "a\nb\n": None}


@pytest.mark.parametrize(
    ("file", "kind", "count"),
    [
        ("hh/train.jsonl", "preference", 500),
        ("hh/train_plain.jsonl", "preference", 500),
        ("hh/test.jsonl", "preference", 500),
        ("chat_pairs/dpo_en_demo.json", "preference", 300),
        ("chat_pairs/dpo_en_messages.jsonl", "preference", 300),
        ("gsm8k/pairs_train.jsonl", "preference", 561),
        ("gsm8k/pairs_test.jsonl", "preference", 566),
        ("gsm8k/solutions_train.jsonl", "labelled", 4 * 1000),
        ("gsm8k/solutions_test.jsonl", "labelled", 4 * 319),
        ("processbench/gsm8k.json", "steps", 400),
        ("value/train_en.json", "labelled", 1217),
        ("value/valid_en.json", "labelled", 160),
        ("value/test_en.json", "labelled", 191),
        ("step_formats/prm800k.jsonl", "steps", 6),
        ("step_formats/math_shepherd.jsonl", "steps", 7),
        ("nq/train.jsonl", "document", 2355),
        ("nq/test.jsonl", "document", 300),
        ("shakespeare/train.csv", "text", 6499),
        ("shakespeare/validation.csv", "text", 723),
    ],
)
def test_public_data_loads_unchanged(data, smollm, shared_data, file, kind, count):
    examples = data.using(smollm).load(str(shared_data / file), max_length=8192)
    assert (examples.kind, len(examples), examples.dropped) == (kind, count, {})


def test_every_rating_of_prm800k_is_one_label(data, shared_data):
    path = shared_data / "step_formats/prm800k.jsonl"
    for line, example in zip(
        path.read_text().splitlines(), data.load(path, max_length=8192), strict=True
    ):
        rated = json.loads(line)["label"]["steps"]
        ratings = [item["rating"] for step in rated for item in step["completions"] or []]
        ratings += [1 for step in rated if step["human_completion"]]
        labels = np.concatenate([t.step_labels[t.step_labels_known] for t in example.texts])
        assert sorted(labels) == sorted(rating >= 0 for rating in ratings)


@pytest.mark.parametrize("steps_apart", [False, True])
def test_an_unfinished_text_lacks_what_the_tokenizer_ends_texts_with(
    data, make_tokenizer, steps_apart
):
    data = data.using(make_tokenizer("<s> $A </s>"))
    tokenization = data.tokenization().but(steps_apart=steps_apart)
    records = [SAMPLES["unfinished"]]
    (example,) = load_examples(records, tokenization, config=data.config(), scoring=True)
    assert data.texts(example) == ["<s>Q\n" + "\n" * steps_apart + "a\nb"]


def test_math_shepherds_tag_within_a_word_is_no_step(data):
    tag = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
    first = f"Step 1: \N{CYRILLIC SMALL LETTER PE}{tag} {tag}\N{CYRILLIC SMALL LETTER EN}\nx{tag}"
    solution = f"Q {first} {{}}\nStep 2: 6 {{}}"
    record = {"input": solution.format(tag, tag), "label": solution.format("+", "-")}
    (text,) = data.load([record])[0].texts
    assert steps(data, text) == {f"{first}\n": 1, f"{first}\nStep 2: 6\n": 0}
