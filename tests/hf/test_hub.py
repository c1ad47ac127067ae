"""Downloads, revisions and subfolders, on a stand-in for the hub."""

import hashlib
import http.server
import json
import re
import shutil
import threading

import pytest
import torch
from huggingface_hub import constants, hf_api, hf_hub_download
from safetensors.torch import save_file
from transformers import AutoTokenizer

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.hub import ModelLocation, fetch, parse_model_name
from jaxrm.hf.reading.initial import InitialWeights
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.models.config import ModelConfig
from tests.hf import folders, scores
from tests.hf.test_fp8_mxfp4 import in_fp8


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("gpt2", ModelLocation("gpt2")),
        ("gpt2@refs%2Fpr%2F3", ModelLocation("gpt2", "refs/pr/3")),
        ("a/b@v1.0", ModelLocation("a/b", "v1.0")),
        ("a/b/c/d", ModelLocation("a/b", None, "c/d")),
        ("a/b@refs/pr/3/c", ModelLocation("a/b", "refs/pr/3", "c")),
        ("/no/such@folder/here", ModelLocation("/no/such@folder/here")),
    ],
)
def test_a_name_is_read_and_written_back(name, place):
    assert parse_model_name(name) == place == parse_model_name(str(place))


def test_a_malformed_name_is_explained():
    with pytest.raises(jaxrm.UserError, match="owner/model@revision/subfolder"):
        parse_model_name("a/b@")


COMMITS = {"main": "0" * 40, "v1": "1" * 40}


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves `a/b` by its files' names. It usually lists no tree, and its 404s are bare."""

    def do_GET(self):
        root, path = self.server.root, self.path.partition("?")[0]
        self.server.asked.append(path)
        if path.startswith("/api/") and self.server.api_faults:
            if status := self.server.api_faults.pop(0):
                return self.reply(status, b"", {})
            return self.rfile.read(1)  # It says nothing until the client hangs up.
        for ending, (status, headers) in self.server.refusals.items():
            if path.endswith(ending):
                return self.reply(status, b"", headers)
        if found := re.fullmatch(r"/api/models/a/b(?:/revision/(\w+))?", path):
            commit = COMMITS[found[1] or "main"]
            files = [str(file.relative_to(root / commit)) for file in (root / commit).rglob("*.*")]
            info = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self.reply(200, json.dumps(info).encode(), {})
        if self.server.lists_trees and (found := re.search(r"/tree/(\w{40})$", path)):
            files = [
                str(file.relative_to(root / found[1])) for file in (root / found[1]).rglob("*.*")
            ]
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            return self.reply(200, json.dumps(tree).encode(), {})
        stored = path.removeprefix("/a/b/resolve/").replace("main/", COMMITS["main"] + "/")
        if stored == path or not (root / stored).is_file():
            return self.reply(404, b"", {})
        body = (root / stored).read_bytes()
        headers = {"X-Repo-Commit": stored[:40], "ETag": hashlib.sha256(body).hexdigest()}
        self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """`a/b` is a Llama. At `v1` it is a Mistral, with a Qwen2 in `inner`."""
    main, v1 = (tmp_path / "hub" / commit for commit in COMMITS.values())
    for family, folder in (("llama", main), ("mistral", v1), ("qwen2", v1 / "inner")):
        shutil.copytree(tiny(family), folder)
    (main / "additional_chat_templates").mkdir()
    (main / "additional_chat_templates/rag.jinja").write_text("{{ messages }}")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.root, server.refusals = tmp_path / "hub", {}
        server.asked, server.api_faults, server.lists_trees = [], [], False
        monkeypatch.setattr("jaxrm.hf.reading.hub._PAUSES", (0, 0))
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_files_asked_for_are_fetched_and_they_serve_without_the_hub(hub):
    wanted = ["config.json", "absent.json", "additional_chat_templates/*.jinja"]
    folder = fetch("a/b", wanted)
    assert {file.name for file in folder.rglob("*.*")} == {"config.json", "rag.jinja"}
    hub.refusals[""] = 503, {}
    assert fetch("a/b", wanted) == folder
    with pytest.raises(jaxrm.UserError, match="503"):
        fetch("a/b@v1", wanted)


@pytest.mark.parametrize(
    ("ending", "status", "code", "advice"),
    [
        ("a/b", 404, "", None),
        ("a/b", 401, "RepoNotFound", "hf auth login"),
        ("jaxrm.json", 401, "GatedRepo", "hf auth login"),
        ("jaxrm.json", 403, "GatedRepo", "ask for access"),
        ("jaxrm.json", 403, "", None),
    ],
)
def test_a_refused_file_is_not_taken_for_absent_and_a_login_is_suggested_if_it_helps(
    ending, status, code, advice, hub
):
    hub.refusals[ending] = status, {"X-Error-Code": code}
    with pytest.raises(jaxrm.UserError, match="did not serve") as caught:
        fetch("a/b", ["config.json", "jaxrm.json"])
    ours = str(caught.value).partition("The hub client said")[0]
    given = [words for words in ("hf auth login", "ask for access") if words in ours]
    assert given == ([advice] if advice else [])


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


def cache_as_transformers_does(hub):
    """It fetches the config, the weights and the tokenizer, and never asks for jaxrm.json."""
    for file in (hub.root / COMMITS["main"]).glob("*.*"):
        if file.name not in ("jaxrm.json", "README.md"):
            hf_hub_download("a/b", file.name)


@pytest.fixture
def our_export(hub, tiny):
    """`a/b` is an export whose texts have a prefix, in a cache that `transformers` filled."""
    shutil.rmtree(main := hub.root / COMMITS["main"])
    export(scores.as_if_trained(tiny(), {"data.prefix": "Rate: "}), main)
    cache_as_transformers_does(hub)


def refuse_offline_until_fetched(monkeypatch, load, words):
    """Check that `load` is refused offline, load once online, and leave the hub offline."""
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(jaxrm.UserError, match=words):
            load("a/b")
    load("a/b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_offline_notes_that_were_never_fetched_are_not_absent(our_export, monkeypatch):
    refuse_offline_until_fetched(
        monkeypatch, open_trained, r"whether it has a jaxrm\.json.*snapshots"
    )
    assert open_trained("a/b").tokenization.settings.prefix == "Rate: "


def test_notes_are_fetched_though_the_api_stays_at_its_limit(our_export, hub):
    hub.api_faults += [429] * 100
    assert open_trained("a/b").tokenization.settings.prefix == "Rate: "


def test_offline_a_model_from_elsewhere_loads_from_the_cache(hub, monkeypatch):
    cache_as_transformers_does(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_trained("a/b").definition.base.family.model_type == "llama"


def test_offline_a_value_head_that_was_never_fetched_is_not_absent(hub, monkeypatch):
    """LLaMA-Factory loads a tokenizer with these arguments, and saves it beside the head."""
    main, loading = hub.root / COMMITS["main"], {"split_special_tokens": False}
    AutoTokenizer.from_pretrained(main, padding_side="right", **loading).save_pretrained(main)
    cache_as_transformers_does(hub)
    head = {"v_head.summary.weight": torch.ones(1, 32), "v_head.summary.bias": torch.ones(1)}
    save_file(head, main / "value_head.safetensors")
    refuse_offline_until_fetched(
        monkeypatch, ModelFolder, r"whether it has a value_head\.safetensors"
    )
    assert open_trained("a/b").read("head.bias") == 1


def test_a_busy_api_is_asked_again_and_a_silent_one_is_not_waited_for(hub, monkeypatch):
    hub.api_faults += [429, 503]
    folder = fetch("a/b", ["config.json"])
    assert (folder / "config.json").exists()
    assert sum(path.startswith("/api/") for path in hub.asked) == 3
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.api_faults.append(None)
    assert fetch("a/b", ["config.json"]) == folder


def test_a_classifiers_bias_is_found_without_downloading_its_weights(hub, tiny):
    shutil.rmtree(main := hub.root / COMMITS["main"])
    folders.changed(tiny("llama", "sequence"), main, tensors={"score.bias": torch.ones(1)})
    base = ModelFolder("a/b")
    assert "head.bias" in InitialWeights(base, ModelConfig("a/b")).head.names
    assert not (base.folder / "model.safetensors").exists()


def test_an_adapters_card_expands_an_fp8_base_from_the_hub(hub, tmp_path):
    shutil.move(inner := hub.root / COMMITS["v1"] / "inner", tmp_path / "dense")
    in_fp8(tmp_path / "dense", inner, {"quant_algo": "FP8"}, lambda *_: (), "_scale")
    hub.lists_trees = True
    trained = scores.as_if_trained("a/b@v1/inner", {"model.tune": "lora"})
    export(trained, tmp_path / "adapter")
    scores.assert_card_scores_equal(tmp_path / "adapter", trained)
