"""Configs from Python, YAML and JSON, and as runs have saved them."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.config.inputs import load_data
from jaxrm.config.recipes import recipe_names
from jaxrm.json_files import write_versioned
from jaxrm.objectives.registry import make_objective

SETTINGS = """\
extends: rm_llama
model:
  name: 007
  lora_targets: [q_proj, v_proj]
data: {terminator: no, as_chat: yes, valid: null}
optim:
  lr: 1e-5
train.max-steps: 1e3
eval:
"""
CHANGES = {
    "model.name": "007",
    "model.lora_targets": ("q_proj", "v_proj"),
    "data.terminator": "no",
    "data.as_chat": True,
    "optim.lr": 1e-5,
    "train.max_steps": 1000,
}


@pytest.mark.parametrize("text", [SETTINGS, "\ufeff" + SETTINGS.replace("\n", "\r\n")])
def test_yaml_overrides_its_recipe_field_by_field(text, tmp_path):
    (path := tmp_path / "run.YAML").write_bytes(text.encode())
    assert jaxrm.load_config(path) == jaxrm.load_config("rm_llama").override(CHANGES)


def test_json_extends_a_file_beside_it_and_flags_come_last(tmp_path):
    (tmp_path / "base.yml").write_text(SETTINGS)
    content = {"extends": "base.yml", "data": {"prefix": "\U0001f600\t/"}, "optim": {"lr": 2e-05}}
    (path := tmp_path / "run.json").write_text(json.dumps(content, indent="\t"))
    changes = CHANGES | {"data.prefix": "\U0001f600\t/", "optim.lr": 2e-5, "train.seed": 3}
    found = parse_config(["--config", str(path), "--train.seed", "3"], "train")
    assert found == jaxrm.load_config("rm_llama").override(changes)


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name != "quickstart"])
def test_a_runs_own_file_gives_its_config(recipe, tmp_path):
    config = jaxrm.load_config(recipe)
    write_versioned(path := tmp_path / "config.json", config.to_json())
    assert jaxrm.load_config(path) == config


def test_a_runs_own_file_names_the_records_that_came_from_python(tmp_path):
    write_versioned(path := tmp_path / "config.json", jaxrm.load_config("quickstart").to_json())
    with pytest.raises(jaxrm.UserError, match=r"data\.train came from Python"):
        load_data(jaxrm.load_config(path))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.yaml",
            "optim:\n  lrr: 1",
            "line 2: there is no setting 'optim.lrr'. Did you mean optim.lr?",
        ),
        ("a.yaml", "train:\n  lr: 1", "Did you mean optim.lr?"),
        ("a.yaml", "optimizer:\n  lr: 1", "Did you mean optim.lr?"),
        ("a.yaml", "optim: {lr: fast}", "line 1: optim.lr must be a number, not 'fast'"),
        ("a.yaml", "optim: {lr: '1,5'}", "optim.lr must be a number"),
        ("a.yaml", "train: {seed: 1.5}", "train.seed must be a whole number"),
        ("a.yaml", "model: {tune: some}", "must be one of all, lora, head"),
        ("a.yaml", "data: {train: [a, b]}", "data.train must be a single value"),
        ("a.yaml", "optim: {lr: 1}\noptim.lr: 2", "line 2: optim.lr is set twice"),
        ("a.yaml", "optim: {lr: -1}", "optim.lr must be at least 0"),
        ("a.yaml", "optim: 3", "optim should hold names with their values"),
        ("a.yaml", "optim:\n\tlr: 1", "line 2: can't read this YAML"),
        ("a.yaml", "extends: rm_lama", "nor one of the recipes"),
        ("a.yaml", "extends: a.yaml", "leads back to itself"),
        ("a.yaml", "output: !!python/object/apply:os.getcwd []", "the tag !!python/object"),
        ("a.yaml", "model:\n  name: !env MODEL", "line 2: can't read this YAML (the tag !env"),
        ("a.yaml", "optim: !include {lr: 1}", "the tag !include"),
        ("a.yaml", "model: {lora_targets: [!x q]}", "the tag !x"),
        ("a.yaml", "output: None", "output must be text"),
        ("a.yaml", "data: {step_separator: false}", "step_separator must be text"),
        ("a.yaml", "optim: {lr: None}", "optim.lr must be a number"),
        ("a.yaml", "optim: {lr: false}", "optim.lr must be a number"),
        ("a.yaml", "optim: {lr: inf}", "optim.lr must be a number"),
        ("a.json", '{"output": "a",\n}', "this is not JSON"),
        ("a.json", '{"format_version": 99}', "Upgrade jaxrm"),
    ],
)
def test_mistakes_name_the_file_and_the_key(name, text, message, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(jaxrm.UserError) as raised:
        jaxrm.load_config(path)
    assert str(path) in str(raised.value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "spellings", "expected"),
    [
        ("log.wandb", ["false", "False", "no", "off", "None", "null", ""], ""),
        ("data.terminator", ["None", "none", "NONE", "null", "~", "false"], "none"),
        ("data.terminator", ["EOS"], "eos"),
        ("data.terminator", ["'None'", "!!str None"], "None"),
        ("data.prefix", ["None", "false"], ""),
        ("data.prefix", ["="], "="),
        ("data.valid", ["None"], None),
        ("data.valid", ["none"], ""),
        ("data.valid", ["false"], ""),
        ("data.date", ["2025-01-31"], "2025-01-31"),
        ("model.adapter", ["None", "false"], ""),
        ("model.quantize", ["None", "false"], "none"),
        ("model.tune", ["LoRA"], "lora"),
        ("model.lora_targets", ["None", "[]"], ()),
        ("model.document_layers", ["3", "[3]"], (3,)),
        ("train.max_steps", ["None"], None),
        ("optim.clip", ["None", "0"], 0),
    ],
)
def test_yaml_s_words_mean_what_people_mean(name, spellings, expected, tmp_path):
    for spelling in spellings:
        (path := tmp_path / "run.yaml").write_text(f"{name}: {spelling}")
        assert jaxrm.load_config(path).flatten()[name] == expected, spelling


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrm.ModelConfig(tune="LoRA"), "--model.tune must be one of all, lora, head"),
        (lambda: jaxrm.OptimConfig(schedule="cosin"), "--optim.schedule must be one of linear"),
        (lambda: jaxrm.DataConfig(truncate="Left"), "--data.truncate must be one of"),
        (lambda: jaxrm.TrainConfig(batch_size=2.5), "batch_size must be a whole number, not 2.5"),
        (lambda: jaxrm.OptimConfig(beta1=1), "--optim.beta1 must be below 1, not 1"),
        (lambda: jaxrm.Config(output=3), "--output must be text"),
    ],
)
def test_python_s_values_are_checked_by_their_types(make, message):
    with pytest.raises(jaxrm.UserError, match=message):
        make()


def test_python_s_other_spellings_are_converted():
    loose = {"model.name": Path("m"), "optim.lr": np.float32(0.5), "train.seed": np.int64(3)}
    loose |= {"model.lora_targets": ["q_proj"], "model.adapter": None, "log.wandb": False}
    plain = {"model.name": "m", "optim.lr": 0.5, "train.seed": 3, "model.lora_targets": "q_proj"}
    found, expected = (json.dumps(jaxrm.Config().override(c).to_json()) for c in (loose, plain))
    assert found == expected


def test_a_saved_word_that_was_never_checked_keeps_its_meaning():
    saved = {
        "model": {"tune": "LoRA", "adapter_mode": "Continue", "head_bias": "false"},
        "optim": {"schedule": "cosin"},
        "data": {"truncate": "Left", "terminator": "None"},
        "eval": {"best_is": "min"},
    }
    meant = {"model.tune": "head", "model.adapter_mode": "frozen", "model.head_bias": True}
    meant |= {"optim.schedule": "constant_with_warmup", "eval.best_is": "highest"}
    meant |= {"data.terminator": "None"}
    assert jaxrm.Config.from_json(saved) == jaxrm.Config().override(meant)


def test_a_flag_s_none_is_not_put_after_each_text(tiny):
    config = parse_config(["--model.name", str(tiny()), "--data.terminator", "None"], "train")
    with pytest.raises(jaxrm.UserError, match="would put that very word"):
        load_data(config)


def test_another_objective_leaves_the_options_of_the_recipe_s_own_behind():
    def objective(*flags):
        return parse_config(["--config", "agent_verifier", *flags], "train").objective

    assert objective("--objective.name=binary") == jaxrm.ObjectiveConfig("binary")
    discounted = jaxrm.Config(objective=objective("--objective.discount=0.5"))
    process = discounted.override({"objective.name": "process"}).objective
    assert process == jaxrm.ObjectiveConfig("process", discount=0.5)
    with pytest.raises(jaxrm.UserError, match="lm_weight does not apply"):
        make_objective(objective("--objective.name=binary", "--objective.lm_weight=0.5"))


def test_a_choice_may_be_a_number_or_unset(tmp_path):
    (path := tmp_path / "run.yaml").write_text("data.revision: 1")
    for config, revision in ((jaxrm.load_config(path), 1), (jaxrm.Config(), None)):
        assert jaxrm.Config.from_json(config.to_json(), version=4).data.revision == revision
    with pytest.raises(jaxrm.UserError, match="must be one of 1, 2"):
        jaxrm.DataConfig(revision=9)
