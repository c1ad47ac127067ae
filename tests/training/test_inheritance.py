"""A run that starts from a trained model reads texts as that model did, unless told otherwise."""

import dataclasses
import json

import pytest

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.config.inputs import make_tokenization
from jaxrm.hf.writing.export import export
from jaxrm.loading.inheritance import inherit
from jaxrm.loading.opening import open_trained
from tests import runs
from tests.hf import scores
from tests.resume import states

RECORDS = [{"prompt": f"Is {i} odd?", "response": "Yes", "label": i % 2} for i in range(7)]
BINARY = {"objective.name": "binary", "train.max_steps": 1, "data.max_length": 256}
FORMAT = {"as_chat": True, "prefix": "Rate: ", "terminator": "none", "step_separator": ";"}


def first_loss(model, folder, changes=()):
    jaxrm.train(runs.config(model, RECORDS, folder, BINARY | dict(changes)))
    return runs.metrics(folder)[0]


@pytest.fixture(scope="module")
def verdict(tiny, tmp_path_factory):
    """A finished run whose verdict has a question, and whose every other setting is unusual."""
    changes = {f"data.{name}": value for name, value in FORMAT.items()}
    changes |= {"model.verdict_tokens": ("n", "y"), "model.verdict_prompt": "Right?"}
    changes |= {"data.truncate": "left", "optim.lr": 1e-2}
    first_loss(tiny(), folder := tmp_path_factory.mktemp("verdict"), changes)
    return folder


def tokenization_of(*flags):
    return make_tokenization(*inherit(parse_config(list(map(str, flags)), "train")))


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["", "export"])
def test_a_run_starts_at_the_loss_that_eval_gives_its_model(inside, verdict, tmp_path, caplog):
    expected = jaxrm.Scorer(verdict, cpu_devices=1).evaluate(RECORDS)["loss"]
    assert first_loss(verdict / inside, tmp_path) == pytest.approx(expected, abs=1e-5)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    old, new = open_trained(verdict), open_trained(tmp_path)
    assert (new.tokenization.settings, new.score_spec) == (
        old.tokenization.settings,
        old.score_spec,
    )
    saved = jaxrm.load_config(tmp_path / "config.json")
    assert (saved.model.verdict_prompt, saved.data.prefix) == ("Right?", "Rate: ")


@pytest.mark.slow
def test_a_verdict_without_a_question_stays_one_also_in_an_adapter(tiny, tmp_path):
    lora = {"model.tune": "lora", "model.quantize": "nf4"}
    first_loss(tiny(), tmp_path / "a", lora | {"model.verdict_tokens": ("n", "y")})
    expected = jaxrm.Scorer(tmp_path / "a", cpu_devices=1).evaluate(RECORDS)["loss"]
    further = {"model.adapter": str(tmp_path / "a"), "model.tune": "lora"}
    assert first_loss(tiny(), tmp_path / "b", further) == pytest.approx(expected, abs=1e-5)


def test_flags_come_before_the_model_and_the_model_before_a_recipe(verdict, tmp_path):
    recipe = ["--config", "rm_gpt_neo", "--model.name", verdict]
    kept = tokenization_of(*recipe)
    assert (
        vars(kept.settings).items() >= (FORMAT | {"max_length": 1024, "truncate": "left"}).items()
    )
    assert (kept.mode.ending, kept.mode.question) == ("reply_start", "Right?")

    # These values are the defaults, or the recipe's own.
    flags = ["--data.as_chat", "false", "--data.terminator", "<|endoftext|>"]
    told = tokenization_of(*recipe, *flags, "--model.verdict_prompt", "")
    changes = {"as_chat": False, "terminator": "<|endoftext|>"}
    assert told.settings == dataclasses.replace(kept.settings, **changes)
    assert told.mode.ending == "whole"
    (path := tmp_path / "own.yaml").write_text("extends: rm_gpt_neo\ndata.prefix: ''")
    assert tokenization_of("--config", path, "--model.name", verdict).settings.prefix == ""

    agent = tokenization_of("--config", "agent_verifier", "--model.name", verdict)
    assert (agent.settings.truncate, agent.mode.ending) == ("middle", "last_turn")
    own = jaxrm.Config(jaxrm.ModelConfig(str(verdict)), jaxrm.DataConfig(prefix="Mine: "))
    assert inherit(own)[0].data.prefix == "Mine: "


def test_a_recipe_comes_before_a_language_model_whose_head_is_new(tiny, tmp_path):
    tuned = {"objective.name": "causal_lm", "data.as_chat": True}
    export(scores.as_if_trained(tiny(), tuned), tmp_path)
    settings = tokenization_of("--config", "vm_mistral", "--model.name", tmp_path).settings
    assert (settings.terminator, settings.as_chat) == ("none", True)


def test_a_setting_without_a_flag_is_kept_by_a_run_and_by_its_resume(tiny, tmp_path):
    """A process model of TRL's has no line break after its prompt."""
    model, steps = tiny("qwen2", "token", num_labels=2), ["a", "b"]
    records = [{"prompt": "Q", "completions": steps, "labels": [True, False]}]
    changes = {"objective.name": "process", "train.max_steps": 1}
    jaxrm.train(config := runs.config(model, records, tmp_path, changes))
    (line,) = jaxrm.Scorer(model, cpu_devices=1).score(records, ids=True)
    job = runs.start(config)[0]
    assert not job.tokenization.settings.prompt_ends_line
    assert job.splits.train[0].texts[0].ids.tolist() == line["input_ids"]


def test_a_stored_run_that_inherited_nothing_resumes_as_it_was(verdict, tmp_path):
    plain = {f"data.{name}": getattr(jaxrm.DataConfig, name) for name in FORMAT}
    first_loss(verdict, tmp_path, plain | {"model.verdict_prompt": ""})
    job = runs.start(runs.config(verdict, RECORDS, tmp_path, BINARY))[0]
    assert (
        job.splits.train.fingerprint == states.latest(tmp_path).progress.fingerprints["data.train"]
    )
    assert (job.config.data.as_chat, job.score_spec.ending) == (False, "whole")


def test_a_critic_keeps_the_format_for_whoever_scores_its_export(verdict, tmp_path):
    jaxrm.Critic(verdict, cpu_devices=1).save(tmp_path / "saved")
    jaxrm.Critic.load(tmp_path / "saved", cpu_devices=1).export(tmp_path / "export")
    critic = open_trained(tmp_path / "export")
    assert vars(critic.tokenization.settings).items() >= FORMAT.items()
    assert critic.score_spec.ending == "whole"


def test_inspect_and_plan_take_a_run_and_a_checkpoint_names_its_export(verdict, tmp_path, capsys):
    path = runs.write_jsonl(tmp_path / "a.jsonl", RECORDS)
    assert "R|i|g|h|t|?" in runs.command(capsys, "inspect", path, "--model.name", verdict)[1]
    out = runs.command(capsys, "plan", "--model.name", verdict, "--no-compile", "--json")[1]
    assert json.loads(out)["fits"]
    with pytest.raises(jaxrm.UserError, match=r"run `jaxrm export .*checkpoints/1 --output"):
        first_loss(verdict / "checkpoints/1", tmp_path / "run")
