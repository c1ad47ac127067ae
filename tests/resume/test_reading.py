"""A run keeps its template's date, and reads records as it did."""

import json
import shutil

import pandas as pd
import pytest

import jaxrm
from jaxrm.data.forms import Chat
from jaxrm.data.message import Message
from jaxrm.data.tokenization import texts
from jaxrm.data.tokenization.template import fixed_clock
from jaxrm.loading.opening import open_trained
from jaxrm.sampling.prompts import PromptReader, records_of
from jaxrm.training import job
from tests import runs
from tests.resume import states

TEMPLATE = "{{ strftime_now('%d %b %Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
RECORDS = [pair | {"system": "S"} for pair in runs.pairs(14)]


@pytest.fixture(scope="module")
def begun(tiny, tmp_path_factory):
    """A run that took one step on 9 February 2024."""
    folder = tmp_path_factory.mktemp("dated")
    shutil.copytree(tiny(), folder / "model")
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    config = runs.config(folder / "model", pd.DataFrame(RECORDS), folder / "run")
    config = config.override({"train.max_steps": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "today", lambda: "2024-02-09")
        jaxrm.train(config)
    return config


@pytest.fixture
def again(begun, run):
    shutil.copytree(begun.output, run.path)
    return begun.override({"output": str(run.path)})


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_later_day_resumes_and_scores_with_the_first_one(again, run, caplog):
    assert jaxrm.train(again.override({"train.max_steps": 2}))["resumed_from"] == 1
    assert "tokens of" not in caplog.text
    for model in (run.export, run.checkpoints / "2"):
        tokenization = open_trained(model).tokenization
        asked = Chat([Message("user", "Q")], "", finished=False)
        assert tokenization.render(asked).text == "09 Feb 2024 Q"
    assert repr(fixed_clock("2024-02-09")) in (run.export / "README.md").read_text()
    with pytest.raises(jaxrm.UserError, match=r"--data\.date was '2024-02-09'"):
        runs.start(again.override({"data.date": "2024-02-10"}))


def test_an_export_without_a_date_gets_the_day_on_which_it_is_loaded(again, run, monkeypatch):
    rewrite(run.export / "jaxrm.json", lambda notes: notes["encoder"].pop("date"))
    monkeypatch.setattr(texts, "today", lambda: "2030-01-02")
    tokenization = open_trained(run.export).tokenization
    monkeypatch.undo()
    assert tokenization.but(max_length=9).settings.date == "2030-01-02"


def test_a_run_from_before_dates_were_saved_resumes_when_asked(again, run):
    def as_released(state):
        del state["config"]["data"]["date"], state["progress"]["tokenization"]

    states.rewrite_as_format_3(run.checkpoints / "1/state.json", as_released)
    with pytest.raises(jaxrm.UserError, match=r"--data\.date was ''"):
        runs.start(again)
    assert runs.start(again.override({"train.allow_changed_data": True}))[1].counters.updates == 1


def test_a_run_whose_terminator_was_the_word_none_keeps_it(again, run):
    def as_released(state):
        state["config"]["data"]["terminator"] = "None"
        state["progress"]["tokenization"]["terminator"] = "None"

    states.rewrite_as_format_3(run.checkpoints / "1/state.json", as_released)
    job = runs.start(again.override({"data.terminator": "None"}))[0]
    assert job.tokenization.terminator == "None"


def test_a_scorer_reads_a_data_frame_and_a_list_of_many_layouts(begun):
    scorer = jaxrm.Scorer(begun.output, cpu_devices=1)
    assert scorer.score(pd.DataFrame(RECORDS)) == scorer.score(RECORDS)
    records = [RECORDS[0], "a", {"prompt": "Q", "responses": ["a", "b"]}]
    keys = [next(key for key in line if "score" in key) for line in scorer.score(records)]
    assert keys == ["chosen_score", "score", "scores"]
    styled = {"prompt": "Q", "chosen": [*"abc"], "rejected": [*"def"]}
    found, (line,) = scorer.evaluate([styled]), scorer.score([styled])
    wins = [right > wrong for right in line["scores"][:3] for wrong in line["scores"][3:]]
    assert "rewardbench" not in found
    assert found["rm_bench"]["score"] == pytest.approx(sum(wins) / 9)


def test_a_prompt_to_continue_gets_its_context(begun):
    tokenization = open_trained(begun.output).tokenization
    record = {"prompt": "Q", "system": "S", "history": [["H", "h"]]}
    reader = PromptReader(tokenization, False)
    known, unknown = records_of([record, record | {"context": "C"}], ())
    assert reader.read(known, "prompt", "Q").rendered.text == "09 Feb 2024 S H h Q"
    with pytest.raises(jaxrm.UserError, match="record 2: the column 'context' would not reach"):
        reader.read(unknown, "prompt", "Q")
