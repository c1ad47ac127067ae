"""A user's own `Layout` gives what its results would give if they were the file."""

import dataclasses
import json
import sys

import pytest

import jaxrm
from jaxrm import user_code
from jaxrm.cli.main import main
from jaxrm.data.reader import SourceReader
from jaxrm.data.user_layout import Layout, is_user_layout
from jaxrm.errors import UserError
from tests import runs

CODE = """\
from jaxrm.data.user_layout import Layout

class Votes(Layout):
    columns = ("ask", "best", "others")

    def read(self, record):
        for other in record["others"]:
            yield {"prompt": record["ask"], "chosen": record["best"], "rejected": other.strip()}
"""
VOTES = [
    {"id": f"v{i}", "ask": f"Question {i}:", "best": "yes", "others": ["no", "maybe"][: i % 3]}
    for i in range(9)
]
PAIRS = [
    {"prompt": vote["ask"], "chosen": "yes", "rejected": other}
    for vote in VOTES
    for other in vote["others"]
]


class Rated(Layout):
    """It drops repeats, so it would give nothing if it were run twice."""

    columns = ("Said", "Stars")

    def __init__(self, most=5):
        self.most, self.seen = most, set()

    def read(self, record):
        if record["Said"] in self.seen:
            return None
        self.seen.add(record["Said"])
        return {"text": record["Said"], "label": float(record["Stars"]) / self.most}


@pytest.fixture
def votes(data, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return data.write("formats.py", CODE) + ":Votes"


def test_a_run_learns_the_results_and_notices_when_the_code_changes_them(
    data, votes, tiny, tmp_path
):
    def train(output, source, steps, *flags):
        main(
            [
                *("train", "--model.name", str(tiny("llama")), "--cpu_devices", "1"),
                *("--data.train", source, "--data.max_length", "128", "--train.batch_size", "4"),
                *("--train.micro_batch_tokens", "128", "--optim.schedule_steps", "3"),
                *("--train.max_steps", str(steps), "--output", str(tmp_path / output), *flags),
            ]
        )
        return runs.metrics(tmp_path / output)

    expected = train("built-in", data.write("pairs.jsonl", PAIRS), 2)
    source, flags = data.write("votes.jsonl", VOTES), ("--data.layout", votes)
    assert train("own", source, 2, *flags) == expected != []
    data.write("formats.py", CODE.replace("other.strip()", "other.upper()"))
    with pytest.raises(SystemExit):
        train("own", source, 3, *flags)
    data.write("formats.py", CODE + "# Only a comment is new.\n")
    assert len(train("own", source, 3, *flags)) > len(expected)


def test_inspect_counts_the_results_and_names_both_lines_of_an_error(data, votes, tiny, capsys):
    source = data.write("votes.jsonl", [*VOTES, VOTES[1] | {"others": [7]}, {"ask": "Q"}])
    command = ["inspect", source, "--model.name", str(tiny("llama")), "--data.layout", votes]
    with pytest.raises(SystemExit) as stopped:
        main(command)
    message = " ".join(f"{stopped.value} {capsys.readouterr().err}".split())
    assert "votes.jsonl, line 10: " in message
    assert "formats.py, line 8: AttributeError" in message
    main([*command, "--data.skip_bad_records", "--json"])
    train = json.loads(capsys.readouterr().out)["sets"]["train"]
    assert (train["layout"], train["records"], train["examples"]) == ("pairs", 6, len(PAIRS))
    assert "line 11: Votes needs the column 'best'" in train["skipped"][1]


def test_the_cache_follows_the_results_and_the_layout_runs_once(data, monkeypatch):
    source = data.write("rated.csv", "Reviews\nSAID ;stars\ngood;4\ngood;1\nbad;2\n")
    first = data.load(source, layout=Rated)
    assert first.labels().tolist() == [[pytest.approx(0.8)], [pytest.approx(0.4)]]
    assert first.column("record").tolist() == [0, 2]
    assert data.load(source, layout=Rated(most=4)).labels().tolist() == [[1.0], [0.5]]
    monkeypatch.delattr(SourceReader, "read")
    assert data.load(source, layout=Rated()).fingerprint == first.fingerprint


def test_each_record_gets_one_line_of_scores(votes, tiny):
    scorer = jaxrm.Scorer(tiny("llama", "sequence", num_labels=1), cpu_devices=1)
    one, two = scorer.score(VOTES[1:3], layout=votes)
    alone = scorer.score(PAIRS[:3])
    assert one == pytest.approx({"id": "v1"} | alone[0], abs=1e-5)
    sides = [line[f"{side}_score"] for line in alone[1:] for side in ("chosen", "rejected")]
    assert two == {"id": "v2", "scores": pytest.approx(sides, abs=1e-5)}
    with pytest.raises(UserError, match="record 2: Votes gave nothing to score"):
        scorer.score([VOTES[1], VOTES[0]], layout=votes)


def test_a_held_out_record_takes_all_its_examples_along(data, votes):
    splits = data.splits(train=data.write("votes.jsonl", VOTES), layout=votes, valid_fraction=0.5)
    train, valid = (set(e.column("record")) for e in (splits.train, splits.valid["valid"]))
    assert sorted([*train, *valid]) == [1, 2, 4, 5, 7, 8]


@dataclasses.dataclass
class Gives(Layout):
    result: object
    output_layout: str = ""

    def read(self, record):
        return self.result


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (len, "should be a subclass of jaxrm.Layout"),
        (Layout, "needs a method read"),
        (Gives, "TypeError: .* 'result'"),
        (Gives(None), "Gives gave nothing for any record"),
        (Gives("words"), "record 1, result of Gives: a record should have named fields"),
        (Gives([{"good": "a"}]), "no known layout: it has the columns 'good'"),
        (Gives({"text": "a"}, "pairs"), "result of Gives: field 'chosen' is missing"),
        (Gives({"text": "a", "more": (x for x in ())}), "not plain data"),
        (user_code.stored_name(Rated()), "layout is Rated, and jaxrm runs no code"),
        (user_code.disarmed("formats.py:Votes"), "runs no code"),
    ],
)
def test_a_mistake_in_a_layout_is_explained(data, layout, message):
    assert is_user_layout(layout)
    with pytest.raises(UserError, match=message):
        data.load([{"a": 1}], layout=layout)
