"""`--output` resumes, with no record lost or doubled."""

import pytest

from jaxrm import UserError
from jaxrm.solving.journal import open_journal
from tests.solving.scripted import PROBLEM, label

RECORDS = [PROBLEM | {"id": f"é{n}"} for n in range(3)]


def run(path, records=RECORDS, **options):
    script = {"": ["#### 7", "#### 0"]}
    settings = {"method": "rollouts", "samples": 2, "batch_size": 1, "output": str(path)}
    return label(script, records, **settings | options)


def test_a_kill_after_any_byte(tmp_path):
    path, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    expected = run(path).line
    output, entries = path.read_bytes(), journal.read_bytes()
    head, *own = entries.splitlines(keepends=True)
    lines = output.splitlines(keepends=True)
    writes = [(journal, head)]
    for n, entry in enumerate(own):
        writes += [(journal, entry), (path, b"".join(lines[2 * n : 2 * n + 2]))]
    in_order = [(file, byte) for file, content in writes for byte in content]
    for kill in range(len(in_order) + 1):
        for file in (path, journal):
            file.write_bytes(bytes(byte for where, byte in in_order[:kill] if where == file))
        left = 3 - path.read_bytes().count(b"\n") // 2
        found = run(path)
        assert (found.line, path.read_bytes(), journal.read_bytes()) == (expected, output, entries)
        assert sum(asked == [("", 2)] for asked in found.asked) == left


def test_more_records_are_added(tmp_path):
    run(tmp_path / "a", RECORDS[:1])
    run(tmp_path / "a", batch_size=8)
    run(tmp_path / "b")
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


def test_what_cannot_be_resumed_is_left_as_it_is(tmp_path):
    path, other = tmp_path / "out.jsonl", tmp_path / "other.jsonl"
    run(path)
    other.write_text(before := path.read_text())
    for arguments, options, message in [
        ([path], {"seed": 1}, "another seed: 0, not 1"),
        ([path, RECORDS[::-1]], {}, "record 1 differs"),
        ([path, RECORDS[:2]], {}, "record 3 differs"),
        ([other], {}, "did not write it"),
        ([tmp_path / "no/folder"], {}, "Can't write"),
    ]:
        with pytest.raises(UserError, match=message):
            run(*arguments, **options)
    with open_journal(str(path)), pytest.raises(UserError, match="Another command"):
        run(path)
    assert path.read_text() == other.read_text() == before
    path.write_text(edited := before.replace("false", "true ", 1))
    with pytest.raises(UserError, match="was changed"):
        run(path)
    assert path.read_text() == edited
