"""Run one side in a fresh process with one GPU, since JAX and PyTorch both keep what they take."""

import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
PEER_PACKAGES = ("torch",)
_MARK = "figures: "


def environment() -> dict[str, str]:
    """For a child that uses this checkout, installed or not, and no network."""
    paths = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    }


def in_child(function: str, *arguments: Any) -> Iterator[Figures]:
    """What `module.function` yields, as it does. A side that breaks off yields `failed`."""
    command = [sys.executable, "-m", __name__, function, json.dumps(arguments, default=str)]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = environment() | {"CUDA_VISIBLE_DEVICES": first_gpu}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        for line in process.stdout:
            if line.startswith(_MARK):
                yield json.loads(line.removeprefix(_MARK))
    if process.returncode:
        yield {"side": function, "failed": f"its process ended with status {process.returncode}"}


def show(figures: Figures) -> None:
    """One line of JSON, to four digits."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded), flush=True)


def failure(side: str, error: Exception) -> Figures:
    traceback.print_exception(error)
    return {"side": side, "failed": f"{type(error).__name__}: {str(error)[:300]}"}


def _run(name: str, arguments: list[Any]) -> Iterator[Figures]:
    module, function = name.split(".")
    try:
        yield from getattr(importlib.import_module(f"gpu_suite.{module}"), function)(*arguments)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in PEER_PACKAGES:
            yield {"side": name, "skipped": f"{error.name} is not installed"}
        else:
            yield failure(name, error)


if __name__ == "__main__":
    for found in _run(sys.argv[1], json.loads(sys.argv[2])):
        print(_MARK + json.dumps(found), flush=True)
