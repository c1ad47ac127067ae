"""The same records give the same tokens, however they were saved."""

import csv
import datetime
import gzip
import io
import json
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrm.data.record import MAX_NESTING, MAX_RECORD_CHARACTERS
from jaxrm.errors import UserError

TYPED = ["NA", "007", "1.50", "null", "2024-01-02", ' a, "b"; c\td ', "one\n\ntwo", "é\u2028字", ""]
RECORDS = [{"prompt": "Say: ", "response": text, "label": i / 4} for i, text in enumerate(TYPED)]
TABLE = pa.Table.from_pylist(RECORDS)
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def delimited(separator=",", header=tuple(RECORDS[0]), point="."):
    rows = [[r["prompt"], r["response"], str(r["label"]).replace(".", point)] for r in RECORDS]
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [header, *rows]
    )
    return file.getvalue()


def binary(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def arrow(new_writer):
    def write(sink):
        with new_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=4)

    return binary(write)


SAVED = {
    "plain.jsonl": JSONL,
    "lines.json": JSONL,
    "no_suffix": JSONL,
    "bom_crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank_lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no_last_break.jsonl": JSONL.rstrip("\n"),
    "letter_case.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"label"', '"LABEL "'),
    "string_labels.jsonl": [{**r, "label": f" {r['label']}"} for r in RECORDS],
    "unused.jsonl": [{**r, "x": [1, "a", {}, None][i % 4]} for i, r in enumerate(RECORDS)],
    "array.json": json.dumps(RECORDS),
    "indented.json": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "from_jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": delimited(),
    "UPPER.CSV": delimited(header=["PROMPT", "Response", "Label"]),
    "excel.csv": "\ufeff" + delimited(";", point=",").replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + delimited(";"),
    "title.csv": "Text\nExported on 2 May, 2024\n,,\n" + delimited(),
    "blank_rows.csv": delimited().replace("\nSay", "\n\n,,\nSay") + ",,\n",
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "tabs.tsv": delimited("\t"),
    "tabs.txt": delimited("\t"),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "table.parquet": binary(lambda sink: pq.write_table(TABLE, sink, row_group_size=4)),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


def assert_is_the_records(data, examples):
    assert [e.texts[0].ids.tolist() for e in examples] == [
        data.tokenizer(f"Say: {text}</s>").input_ids for text in TYPED
    ]
    assert [e.texts[0].labels.item() for e in examples] == [r["label"] for r in RECORDS]
    assert examples.fingerprint == data.load(RECORDS).fingerprint


@pytest.mark.parametrize("name", SAVED)
def test_file(data, name):
    assert_is_the_records(data, data.load(data.write(name, SAVED[name])))


@pytest.mark.parametrize("name", ["plain.jsonl", "indented.json", "excel.csv"])
def test_standard_input(data, monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED[name].encode())))
    assert_is_the_records(data, data.load("-"))


@pytest.mark.parametrize("place", ["shards", "shards/*.jsonl", "shards/**"])
def test_folders_and_globs(data, place):
    data.write("shards/b.jsonl", RECORDS[4:])
    data.write("shards/a.jsonl", RECORDS[:4])
    data.write("shards/.ipynb_checkpoints/a.jsonl", RECORDS[:4])
    assert_is_the_records(data, data.load(str(data.folder / place)))


def test_a_name_with_the_marks_of_a_list_is_one_file(data):
    assert_is_the_records(data, data.load(data.write("lr=1,run[2]@3", JSONL)))


def test_a_folder_with_train_and_test_files_is_not_read_as_one(data):
    data.write("all/train.jsonl", RECORDS)
    data.write("all/test.jsonl", RECORDS)
    with pytest.raises(UserError, match="both train and test files"):
        data.load(str(data.folder / "all"))


def test_datasets_objects_and_saved_folders(data):
    dataset = datasets.Dataset.from_list(RECORDS[::-1]).select(range(len(RECORDS))[::-1])
    dataset.save_to_disk(data.folder / "one")
    both = datasets.DatasetDict(train=dataset.take(2), held=dataset)
    both.save_to_disk(data.folder / "both")
    for source in (dataset, dataset.to_iterable_dataset(), data.folder / "one"):
        assert_is_the_records(data, data.load(source))
    assert_is_the_records(data, data.load(f"{data.folder}/both:held"))
    assert len(data.splits(train=f"{data.folder}/both").train) == 2
    with pytest.raises(UserError, match=r"no split 'validation'.*'train', 'held'"):
        data.splits(train=both, valid=both)


@pytest.mark.parametrize(
    ("spelling", "config", "split"),
    [
        ("org/set", None, None),
        ("org/set:train[:9]", None, "train[:9]"),
        ("org/set:en:test[0:9]", "en", "test[0:9]"),
    ],
)
def test_hub_ids_pass_their_config_and_split(data, monkeypatch, spelling, config, split):
    calls = []

    def load_dataset(path, name=None, split=None):
        calls.append((path, name, split))
        dataset = datasets.Dataset.from_list(RECORDS)
        return dataset if split else datasets.DatasetDict(train=dataset)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert_is_the_records(data, data.splits(train=spelling).train)
    assert calls == [("org/set", config, split)]


def test_a_missing_file_is_not_looked_for_on_the_hub(data, monkeypatch):
    monkeypatch.chdir(data.folder)
    data.write("data/train.jsonl", RECORDS)
    for place in ("other/train.jsonl", "data/train"):
        with pytest.raises(UserError, match=f"no file or folder {place}"):
            data.load(place)


def test_numpy_values_from_pandas(data):
    record = {"prompt": "q", "completions": np.array(["a", "b"]), "labels": np.array([True, False])}
    assert data.load([record])[0].texts[0].step_labels.tolist() == [1, 0]


def test_an_unused_column_that_python_cannot_hold_is_not_converted(data):
    far = pa.array([2**62] * len(RECORDS), pa.timestamp("ms"))
    with pytest.raises((OverflowError, ValueError)):
        far.to_pylist()
    content = binary(lambda sink: pq.write_table(TABLE.append_column("when", far), sink))
    assert_is_the_records(data, data.load(data.write("a.parquet", content)))


def test_a_json_number_in_a_text_field_keeps_its_spelling(data):
    (pair,) = data.load(data.write("a.jsonl", '{"chosen": 1.50, "rejected": 1e3}'))
    assert data.texts(pair) == ["<s>1.50</s>", "<s>1e3</s>"]


def test_a_row_of_totals_is_dropped_and_counted(data):
    examples = data.load(data.write("a.csv", "id,text,label\n1,a\0,2\n2,b,3\nTotal,,5\n"))
    assert (len(examples), examples.dropped) == (2, {"empty text": 1})


def test_commas_are_text_in_a_file_of_one_column(data):
    examples = data.load(data.write("a.csv", 'text\none, two\n"a ""b"""\n'))
    assert [data.texts(e) for e in examples] == [["<s>one, two</s>"], ['<s>a "b"</s>']]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_lists_and_messages_in_csv_cells(data, spell):
    turns = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "a"}]
    for record in (
        {"chosen": turns, "rejected": turns[:1]},
        {"prompt": "q", "completions": ["a", "b"], "labels": [True, False]},
    ):
        cells = {k: v if isinstance(v, str) else spell(v) for k, v in record.items()}
        path = data.write("a.csv", pd.DataFrame([cells]).to_csv(index=False))
        assert data.load(path).fingerprint == data.load([record]).fingerprint


def test_a_reply_that_is_json_stays_text_in_csv(data):
    record = {"chosen": '[{"content": 1}]', "rejected": '{"role": "admin"}'}
    path = data.write("a.csv", pd.DataFrame([record]).to_csv(index=False))
    assert data.texts(data.load(path)[0]) == [f"<s>{text}</s>" for text in record.values()]


def test_an_array_longer_than_the_read_buffer_keeps_its_lines(data):
    records = [{"text": "x" * 997, "label": 1}] * 200 + [{"text": "x", "label": "high"}]
    with pytest.raises(UserError, match="line 802: field 'label'"):
        data.load(data.write("a.json", json.dumps(records, indent=1)))


GOOD = '{"text": "a", "label": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            GOOD + '\n{"text": "b", "Label": "high"}',
            "a.jsonl, line 3: .*'Label'.*'high'",
        ),
        ("a.jsonl", GOOD + '{"text": "b"}', "line 2: field 'label' is missing"),
        ("a.jsonl", GOOD + '{"text": "b", "label": NaN}', "line 2: .*finite"),
        ("a.jsonl", GOOD + '{"text": "b", "label": 1e39}', "line 2: .*finite"),
        ("a.jsonl", GOOD + '{"text": [1], "label": 1}', "line 2: field 'text' has an item"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d", "label": 1}', "line 2: field 'text'.*UTF-8"),
        ("a.jsonl", GOOD + '{"text": "b", "lab', "line 2: this is not valid JSON"),
        ("a.jsonl", GOOD + "[1]", "line 2: a record should have named fields"),
        ("a.jsonl", "\n", "a.jsonl has no records"),
        ("a.json", f"[{GOOD}, {GOOD}", "line 3: expected , or ] .* the file's end"),
        ("a.csv", 'text,label\n"a\nb",1\nc,\n', "a.csv, line 4: field 'label'"),
        ("a.csv", "text,label\na,b,1\n", "line 2: the row has 3 cells, but the header has 2"),
        ("a.csv", 'text,label\na,1\n"b,1\nc,1\n', "line 3: a quote is out of place"),
        ("a.csv", "text;label\na;1,234\n", "line 2: .*could mark thousands.*'1,234'"),
        ("a.csv", "text,label,label\na,1,0\n", "'label' occurs more than once"),
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), "line 2: field 'text'.*UTF-8"),
        ("a.csv", "text,label\na,1\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt,steps\nq,['a' 'b']\n", "'steps' should be a list"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "Cannot read .*a.jsonl.gz"),
        ("a.parquet", SAVED["table.parquet"][:-9], "Cannot read .*a.parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_message_names_the_place_and_the_cause(data, name, content, message):
    with pytest.raises(UserError, match=message):
        data.load(data.write(name, content))


def test_a_date_is_not_taken_for_text(data):
    table = pa.table({"text": [datetime.date(2024, 1, 2)], "label": [1]})
    with pytest.raises(UserError, match="row 1: field 'text' should be text"):
        data.load(data.write("a.parquet", binary(lambda sink: pq.write_table(table, sink))))


def test_a_value_in_a_message_cannot_drive_the_terminal(data):
    with pytest.raises(UserError) as caught:
        data.load([{"text": "a", "label": "\x1b[2J" + "x" * 10_000}])
    assert str(caught.value).isprintable() and len(str(caught.value)) < 250


def test_bad_records_can_be_skipped_but_never_when_scoring(data):
    path = data.write("a.jsonl", "oops\n" + GOOD + '{"label": 1}\n' + GOOD)
    for _ in ("built", "cached"):
        examples = data.load(path, skip_bad_records=True)
        assert [example.record for example in examples] == [1, 3]
        assert [message.split(": ")[0] for message in examples.skipped] == [
            f"{path}, line 1",
            f"{path}, line 3",
        ]
    with pytest.raises(UserError, match="line 1"):
        data.load(path, skip_bad_records=True, scoring=True)


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
@pytest.mark.parametrize("levels", [MAX_NESTING, 100_000])
def test_nesting_has_a_limit(data, form, levels):
    def nested(levels):
        record = '{"text": "a", "x": ' + "[" * levels + "]" * levels + "}"
        return data.write("a.json", form.format(record))

    assert len(data.load(nested(MAX_NESTING - 1))) == 1
    with pytest.raises(UserError, match=f"line 1: .*limit of {MAX_NESTING} levels"):
        data.load(nested(levels))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{{"text": "{}"}}'), ("a.json", '[{{"text": "{}"}}]'), ("a.csv", 'text\n"{}"')],
)
def test_size_has_a_limit(data, name, form):
    with pytest.raises(UserError, match="limit of 8,000,000 characters"):
        data.load(data.write(name, form.format("x" * (MAX_RECORD_CHARACTERS + 1))))


def test_a_prompt_repeated_for_each_response_counts_towards_a_limit(data):
    with pytest.raises(UserError, match="limit of 64,000,000 characters"):
        data.load([{"prompt": "x" * 1_000_000, "responses": ["a"] * 1000}])


ROWS = "Open on day 0?,Yes,0.25,1.5\nOpen on day 1?,No,1,1.5\n"


@pytest.mark.parametrize("row", ["Total,,1.25,3.0", "Average:,,0.6,1.5", ",SUM,1.25"])
def test_a_spreadsheet_s_totals_are_named_and_not_learnt(data, row):
    path = data.write("a.csv", f"prompt,response,label,weight\n{ROWS}{row}\n")
    with pytest.raises(UserError, match=r"line 4: the row '[TAS].*' sums up those above"):
        data.load(path)
    assert len(data.load(path, skip_bad_records=True)) == 2


def test_a_record_may_say_total_or_equal_a_sum(data):
    rows = "Total,5,1,1.5\nTotal,Five,2.25,4.5\nOpen?,,4.5,9\n"
    assert len(data.load(data.write("a.csv", f"prompt,response,label,weight\n{ROWS}{rows}"))) == 5
    assert len(data.load(data.write("b.csv", "text,label\nSun,1\nRain,0\nTotal,1\n"))) == 3
    with pytest.raises(UserError, match="line 4"):
        data.load(data.write("c.csv", "text,label\nSun,1\nRain,1\nTotal,2\n"))
