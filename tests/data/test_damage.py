"""Seeded damage to files and records gives the right records or a clear error."""

import copy
import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrm.data.prepare import load_examples
from jaxrm.errors import UserError
from tests.data.samples import SAMPLES, UNLABELLED

RECORDS = [{"text": f'text {i}, "é"\nline two', "label": i} for i in range(12)]


def save(name):
    sink, table = io.BytesIO(), pa.Table.from_pylist(RECORDS)
    if name.endswith(".gz"):
        return gzip.compress(save(name.removesuffix(".gz")), mtime=0)
    if name == "a.jsonl":
        return "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in RECORDS).encode()
    if name == "a.json":
        return json.dumps(RECORDS, indent=1).encode()
    if name == "a.csv":
        csv.writer(text := io.StringIO()).writerows([RECORDS[0], *(r.values() for r in RECORDS)])
        return text.getvalue().encode()
    if name == "a.parquet":
        pq.write_table(table, sink, write_page_checksum=True)
    else:
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue()


def damage(content, rng):
    """Changes a file at one place. Also tells whether it was cut short there."""
    at = rng.randrange(len(content))
    junk = rng.choice([b'"', b"\n", b",", b"\\", b"{", b"]", b"\0", b"\xff", rng.randbytes(3)])
    if rng.random() < 0.2:
        return content[:at], True
    return content[:at] + rng.choice([junk, b""]) + content[at + rng.choice([0, 1, 3]) :], False


def loader(data, **fields):
    tokenization, config = data.tokenization(**fields), data.config(**fields)
    return lambda source, **options: load_examples(source, tokenization, config=config, **options)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "a.parquet", "a.arrow"]
)
def test_damaged_files(data, name):
    def contents(examples):
        return [(e.texts[0].ids.tolist(), e.texts[0].labels.tolist()) for e in examples]

    load, rng = loader(data), random.Random(name)
    right = contents(load(RECORDS))
    refused = 0
    for _ in range(100):
        content, is_cut = damage(save(name), rng)
        path = data.write(name, content)
        try:
            read = contents(load(path, kinds=["labelled"]))
        except UserError as error:
            assert path in str(error) and str(error).isprintable()
            refused += 1
            continue
        # Damage inside a value cannot be seen, but it must stay in the records that it touched.
        wrong = sum(record not in right for record in read)
        if name.endswith((".gz", ".parquet")) and not is_cut:
            assert len(read) == len(right) and not wrong
        elif name != "a.arrow":
            assert wrong <= 1 and (is_cut or len(read) >= len(right) - 1)
    assert refused > 20


def places(value):
    """Every (container, key) inside a record."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


JUNK = [None, "", " ", "x", "[", "[1]", -1, 2.5, 10**30, True, [], [[]], [None], ["x"], {}, [{}]]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("scoring", [False, True])
def test_damaged_records(data, name, scoring):
    scoring |= name in UNLABELLED
    rng = random.Random(name)
    loaders = [loader(data), loader(data, as_chat=True, max_length=9, truncate="left")]
    for _ in range(50):
        record = copy.deepcopy(SAMPLES[name])
        container, key = rng.choice(list(places(record)))
        container[key] = rng.choice(JUNK)
        if rng.random() < 0.2:
            del container[key]
        records = [SAMPLES[name], record, SAMPLES[name], SAMPLES[name]]
        try:
            examples = rng.choice(loaders)(records, scoring=scoring)
        except UserError as error:
            assert str(error).startswith("record 2")
            continue
        kept = {example.record for example in examples}
        assert kept == {0, 1, 2, 3} or (examples.dropped and not scoring)
        for text in (text for example in examples for text in example.texts):
            assert len(text.ids) and len(text.step_ends) == len(text.step_labels)
            assert all(0 <= end < len(text.ids) for end in text.step_ends)
