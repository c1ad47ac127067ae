"""Revisions and subfolders, on a stand-in for the hub."""

import functools
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.hub import Place, locate
from jaxrm.hf.writing.export import export
from tests.hf import scores


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("gpt2", Place("gpt2")),
        ("gpt2@refs%2Fpr%2F3", Place("gpt2", "refs/pr/3")),
        ("a/b@v1.0", Place("a/b", "v1.0")),
        ("a/b/c/d", Place("a/b", None, "c/d")),
        ("a/b@refs/pr/3/c", Place("a/b", "refs/pr/3", "c")),
        ("/no/such@folder/here", Place("/no/such@folder/here")),
    ],
)
def test_a_name_is_read_and_written_back(name, place):
    assert locate(name) == place == locate(str(place))


def test_a_malformed_name_is_explained():
    with pytest.raises(jaxrm.UserError, match="owner/model@revision/subfolder"):
        locate("a/b@")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """`a/b` is a Llama. At `v1` it is a Mistral, with a Qwen2 in `inner`."""
    stored = functools.partial(tmp_path.joinpath, "hub")
    for family, path in (("llama", "main"), ("mistral", "v1"), ("qwen2", "v1/inner")):
        shutil.copytree(tiny(family), stored(path))

    def download(repository, *, revision, allow_patterns, **_):
        assert repository == "a/b"
        source, cache = stored(revision or "main"), tmp_path / "cache" / (revision or "main")
        files = [str(path.relative_to(source)) for path in source.rglob("*.*")]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, cache / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


@pytest.mark.parametrize(
    ("name", "family", "recorded"),
    [
        ("a/b", "llama", ("a/b", None)),
        ("a/b@v1", "mistral", ("a/b", "v1")),
        ("a/b@v1/inner", "qwen2", ("a/b/inner", "v1")),
    ],
)
def test_an_adapter_finds_the_base_that_it_was_trained_on(name, family, recorded, hub, tmp_path):
    export(scores.as_if_trained(name, {"model.tune": "lora"}), adapter := tmp_path / "adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == recorded
    assert ModelFolder(str(adapter)).family.model_type == family
    card = (adapter / "README.md").read_text()
    assert 'base_model: "a/b"' in card
    assert ("revision='v1',\n    subfolder='inner'" in card) == name.endswith("inner")
