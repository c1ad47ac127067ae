"""Downloads, revisions and subfolders, on a stand-in for the hub."""

import hashlib
import http.server
import json
import re
import shutil
import threading

import pytest
from huggingface_hub import constants, hf_api

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.hub import Place, fetch, locate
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


COMMITS = {"main": "0" * 40, "v1": "1" * 40}


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves `a/b` by its files' names. It lists no tree, and its 404s are bare."""

    def do_GET(self):
        root, path = self.server.root, self.path.partition("?")[0]
        for ending, (status, headers) in self.server.refusals.items():
            if path.endswith(ending):
                return self.reply(status, b"", headers)
        if found := re.fullmatch(r"/api/models/a/b(?:/revision/(\w+))?", path):
            commit = COMMITS[found[1] or "main"]
            files = [str(file.relative_to(root / commit)) for file in (root / commit).rglob("*.*")]
            info = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self.reply(200, json.dumps(info).encode(), {})
        stored = path.removeprefix("/a/b/resolve/")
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
