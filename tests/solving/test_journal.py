"""`--output` resumes, with no record lost or doubled."""

import json
import shutil
from pathlib import Path

import pytest

from jaxrm import RunError, UserError
from jaxrm.solving.equality import NormalizedAnswer
from jaxrm.solving.journal import Journal, open_journal
from tests.solving.scripted import PROBLEM, label, search

RECORDS = [PROBLEM | {"id": f"é{n}"} for n in range(3)]
FORMAT_1 = Path(__file__).with_name("format_1")


def run(path, records=RECORDS, **options):
    script = {"": ["#### 7", "#### 0"]}
    settings = {"method": "rollouts", "samples": 2, "batch_size": 1, "output": str(path)}
    return label(script, records, **settings | options)


def test_a_kill_at_any_moment(tmp_path):
    """After every seventh byte, and after each around the end of a line."""
    path, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    expected = run(path).line
    output, entries = path.read_bytes(), journal.read_bytes()
    head, *own = entries.splitlines(keepends=True)
    lines = output.splitlines(keepends=True)
    writes = [(journal, head)]
    for n, entry in enumerate(own):
        writes += [(journal, entry), (path, b"".join(lines[2 * n : 2 * n + 2]))]
    in_order = [(file, byte) for file, content in writes for byte in content]
    ends = [n for n, (_, byte) in enumerate(in_order) if byte == ord("\n")]
    for kill in {*range(0, len(in_order), 7), *(end + n for end in ends for n in range(-1, 3))}:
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


def test_only_what_jaxrm_wrote_is_taken_away(tmp_path):
    path = tmp_path / "out.jsonl"
    run(path)
    *kept, right, wrong = path.read_text().splitlines(keepends=True)
    start = "".join(kept)
    for content in [
        "mine",
        "mine\n",
        '{"id": "\\u00e90", "question": "Q?"}',
        '{"id": "\\u00e90", "question": "Q?", "mine": 1}\n',
        start + wrong,
        start + right + wrong.replace("false", "true"),
        start + right + "a note",
        start + right + wrong + "a note",
    ]:
        path.write_text(content)
        with pytest.raises(UserError, match="was changed"):
            run(path)
        assert path.read_text() == content


class Fragile:
    """A checker that is down for some problems."""

    def __init__(self, *down):
        self.down = down

    def __call__(self, record, response):
        assert record["id"] not in self.down
        return response == "#### 7"


@pytest.mark.parametrize("kill", [None, (shutil, "copymode"), (Journal, "_finish_replacing")])
def test_problems_whose_checks_all_failed_are_tried_again(kill, tmp_path, monkeypatch):
    """A kill comes just before the new output takes the old one's place, or just after."""
    path, unbroken = tmp_path / "out.jsonl", tmp_path / "unbroken.jsonl"
    run(unbroken, check=Fragile())
    assert len(run(path, check=Fragile("é0", "é2")).line) == 2
    if kill:
        original = getattr(*kill)

        def die(*arguments):
            if list(tmp_path.glob(".*.draft")):
                raise KeyboardInterrupt
            original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*kill, die)
            run(path, check=Fragile())
    asked = run(path, check=Fragile()).asked
    assert asked.count([("", 2)]) == (0 if kill and kill[0] is Journal else 2)
    assert path.read_text() == unbroken.read_text()
    assert (run(path, check=Fragile()).asked, len(list(tmp_path.iterdir()))) == ([], 4)


def test_a_searchs_unjudged_picks_are_replaced(tmp_path):
    def correct(check):
        options = {"samples": 1, "output": str(tmp_path / "out.jsonl"), "check": check}
        search({"": ["#### 7"]}, {"#### 7": 0.5}, record=RECORDS[0], **options)

    with pytest.raises(RunError, match="failed on every"):
        correct(Fragile("é0"))
    assert json.loads((tmp_path / "out.jsonl").read_text())["correct"] is None
    correct(Fragile())
    assert json.loads((tmp_path / "out.jsonl").read_text())["correct"] is True


def test_another_function_is_refused(tmp_path):
    def ends_with(ending):
        return lambda record, response: response.endswith(ending)

    for number, (one, same, other) in enumerate(
        [
            (lambda r, text: "7" in text, lambda r, text: "7" in text, lambda r, text: "0" in text),
            (ends_with("7"), ends_with("7"), ends_with("0")),
        ]
    ):
        run(tmp_path / str(number), RECORDS[:1], check=one)
        run(tmp_path / str(number), RECORDS[:2], check=same)
        with pytest.raises(UserError, match="another checking function"):
            run(tmp_path / str(number), check=other)


def test_a_report_never_takes_the_outputs_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("out")
    for report in ("./out", str(tmp_path / "out"), "link", ".out.journal"):
        with pytest.raises(UserError, match="name one file"):
            search({}, {}, output="out", report=report)


def test_a_journal_of_format_1_resumes_when_asked(tmp_path):
    """The files are as d24f853 wrote them, less the output's last bytes."""
    path, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    shutil.copy(FORMAT_1 / "journal.jsonl", journal)
    before = (FORMAT_1 / "output.jsonl").read_text()
    path.write_text(before[:-20])
    with pytest.raises(UserError, match="another only right"):
        run(path, only_right=True)
    with pytest.raises(UserError, match="--keep-old-lines"):
        run(path)
    assert run(path, keep_old_lines=True).asked.count([("", 2)]) == 2
    assert (path.read_text()[: len(before)], path.read_text().count("\n")) == (before, 6)
    journal.write_text(journal.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(UserError, match="Upgrade"):
        run(path)


def test_what_the_first_rules_misjudged_is_redone_and_the_rest_stays(tmp_path, monkeypatch):
    path, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal"
    records = [PROBLEM, PROBLEM | {"answer": "Yes"}]

    def labels():
        found = label({"": ["#### yes", "#### 7"]}, records, samples=2, output=str(path))
        drawn = sum(map(len, found.asked))
        return [[output["label"] for output in line["outputs"]] for line in found.line], drawn

    with monkeypatch.context() as patch:
        patch.setattr(NormalizedAnswer, "key", property(lambda form: form.value))
        assert labels() == ([[False, True], [False, False]], 2)
    journal.write_text(journal.read_text().replace(', "rules": 2', ""))
    assert labels() == ([[False, True], [True, False]], 1)
    assert labels() == ([[False, True], [True, False]], 0)
