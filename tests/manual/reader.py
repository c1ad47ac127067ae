"""A reader who does all that a page says, in order, on stand-ins."""

import contextlib
import importlib.util
import itertools
import json
import math
import os
import re
import runpy
import string
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

from jaxrm.server.run import Server
from tests import runs
from tests.inference import servers
from tests.manual import outputs, pages
from tests.manual.pages import ROOT
from tests.sampling import test_servers

REWRITES = {
    r"\b1200\b": "1",
    r"--port 8000": "--port 0",
    r" --log.wandb \S+": "",
    r"\b(s3|gs)://(\w+)/(?=runs)": r"\2/",
    r"\b(s3|gs)://\w+/": "",  # tests/resume/test_buckets.py has the servers.
    r"(?<=[ =])/shared/": "shared/",
    r"--gpu \w+": "--memory 80GB",  # And tests/cuda has the cards' compiler.
    r"tokens No Yes": "tokens N Y",  # The stand-ins have a token for each byte.
}
ONE_STEP = {"train.max_steps": 1, "train.micro_batch_tokens": 256}
_SERVER = re.compile(r"(http://)?(localhost|127\.0\.0\.1):8000")
_SRUN_OPTIONS = ("--nodes", "--ntasks-per-node", "--gpus-per-node")


def rewritten(text):
    for old, new in REWRITES.items():
        text = re.sub(old, new, text)
    return text


def shortened(argv):
    """One small step, on as many devices as the mesh names."""
    if argv[0] == "train":
        devices = math.prod(map(int, re.findall(r"\d+", outputs.flag(argv, "--mesh", "fsdp=1"))))
        return [*argv, *(f"--{k}={v}" for k, v in ONE_STEP.items()), "--cpu-devices", devices]
    if argv[0] in ("label", "search"):
        stops = [f"--stop={letter}" for letter in string.ascii_letters]  # Or all would be cut.
        return [*argv, *stops, "--max-new-tokens", 4, "--batch-size", 16]
    if argv[0] == "serve":
        return [*argv, "--max-length", 256, "--row-tokens", 256]
    return argv


class Reader(contextlib.ExitStack):
    """Each method in `PROGRAMS` takes a command's arguments, and returns what it has printed."""

    def __init__(self, capsys):
        super().__init__()
        self.capsys, self.printed, self.replies, self._url = capsys, "", [], ""
        self.names = {}

    def shell(self, block):
        """Run a block, and compare what it prints with what the page shows."""
        printed = "".join(map(self.call, pages.calls(rewritten(block.text))))
        self.printed += printed
        assert outputs.missing_lines(block.shown, printed) == []

    def call(self, argv):
        program, *arguments = argv
        return PROGRAMS[program](self, list(map(self.addressed, arguments))) or ""

    def python(self, text, **names):
        """Run a program that takes `names` for granted. Return its variables and its output."""
        self.capsys.readouterr()
        exec(self.addressed(rewritten(text)), names)
        return names, self.capsys.readouterr().out

    def addressed(self, text):
        """Return `text` with the address of this reader's own server. It may have no other."""
        assert "://" not in _SERVER.sub("", text), text
        if _SERVER.search(text) and not self._url:  # The page takes a policy's server for granted.
            reply = [test_servers.piece("#### 42", "stop")]
            self._url = self.enter_context(test_servers.mock(lambda request: reply))
        return _SERVER.sub(self._url, text)

    def jaxrm(self, argv):
        with mock.patch.object(Server, "run", lambda server: self._keep(server)):
            status, out, err = runs.command(self.capsys, *shortened(argv))
        print(f"$ jaxrm {' '.join(argv)}\n{err}{out}")  # For the report of a failure.
        assert status == 0 and "Traceback" not in err
        outputs.CHECKS[argv[0]](argv, out, err)
        return (err + out).replace(f"{Path.cwd()}/", "")

    def _keep(self, server, run=Server.run):
        """Leave a server running, as in another terminal."""
        self.enter_context(servers.running(server, run))
        self._url = server.url

    def curl(self, argv):
        assert self._url and sum(argument.startswith(self._url) for argument in argv) == 1
        reply = subprocess.check_output(["curl", *argv, "--noproxy", "*"], text=True)
        self.replies.append(json.loads(reply))
        outputs.assert_scored(self.replies[-1])
        return reply

    def script(self, argv):
        """Run a script of the project in this process. One that needs a GPU only plans its work."""
        name, *arguments = argv
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(sys, "argv", argv))
            if name.startswith("bin/"):
                main = stack.enter_context(mock.patch("jaxrm.cli.main.main"))
                runpy.run_path(str(ROOT / name), run_name="__main__")
            elif name == "benchmarks/gpu_all.py":
                run = stack.enter_context(mock.patch("gpu_all.run", return_value=True))
                stack.enter_context(mock.patch("signal.signal"))
                with contextlib.suppress(SystemExit):
                    importlib.import_module("gpu_all").main()
                assert set(run.call_args.args[0]) <= set(arguments)
            else:
                argv.append("--quick")
                runpy.run_path(str(ROOT / name), run_name="__main__")
        return self.jaxrm(*main.call_args.args) if name.startswith("bin/") else ""

    def cd(self, argv):
        os.chdir(*argv)

    # .ci/quickstart and .ci/run install for real. Here, only the names are checked.

    def pip(self, argv):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        package = re.fullmatch(r"install (?:-e )?(?:\.|jaxrm)\[(.*)\]", " ".join(argv))
        assert set(package[1].split(",")) <= set(project["optional-dependencies"])

    def venv(self, argv):
        assert argv == ["-m", "venv", ".venv"]

    def activate(self, argv):
        assert argv == [".venv/bin/activate"]

    def pytest(self, argv):
        assert argv == ["-n", "2"] and "pytest -n 2" in (ROOT / ".ci/run").read_text()

    # A launcher's command runs as one process. tests/resume/test_launchers.py joins several.

    def srun(self, argv):
        count = len(list(itertools.takewhile(_SRUN_OPTIONS.__contains__, argv[::2])))
        assert all(value.isdecimal() for value in argv[1 : 2 * count : 2])
        return self.call(argv[2 * count :])

    def torchrun(self, argv):
        parsed = importlib.import_module("torch.distributed.run").parse_args(argv)
        assert parsed.module
        return self.call([parsed.training_script, *parsed.training_script_args])


PROGRAMS = {
    "jaxrm": Reader.jaxrm,
    "curl": Reader.curl,
    "python": Reader.script,
    "cd": Reader.cd,
    "pip": Reader.pip,
    "python3": Reader.venv,
    ".": Reader.activate,
    "pytest": Reader.pytest,
    "srun": Reader.srun,
    "torchrun": Reader.torchrun,
}
