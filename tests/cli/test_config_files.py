"""Configs as YAML and JSON."""

import json

import pytest

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.config.inputs import load_data
from jaxrm.config.recipes import recipe_names
from jaxrm.json_files import write_stamped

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
    write_stamped(path := tmp_path / "config.json", config.to_json())
    assert jaxrm.load_config(path) == config


def test_a_runs_own_file_names_the_records_that_came_from_python(tmp_path):
    write_stamped(path := tmp_path / "config.json", jaxrm.load_config("quickstart").to_json())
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
        ("a.yaml", "optim: {lr: fast}", "line 1: optim.lr should be a number, but is 'fast'"),
        ("a.yaml", "optim: {lr: '1,5'}", "optim.lr should be a number"),
        ("a.yaml", "train: {seed: 1.5}", "train.seed should be a whole number"),
        ("a.yaml", "model: {tune: some}", "should be one of all, lora, head"),
        ("a.yaml", "data: {train: [a, b]}", "data.train should be text, but is a list"),
        ("a.yaml", "optim: {lr: 1}\noptim.lr: 2", "line 2: optim.lr is set twice"),
        ("a.yaml", "optim: {lr: -1}", "optim.lr must be at least 0"),
        ("a.yaml", "optim: 3", "optim should hold names with their values"),
        ("a.yaml", "optim:\n\tlr: 1", "line 2: this is not YAML"),
        ("a.yaml", "extends: rm_lama", "nor one of the recipes"),
        ("a.yaml", "extends: a.yaml", "leads back to itself"),
        ("a.yaml", "output: !!python/object/apply:os.getcwd []", "output should be text"),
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
