"""Run one side in a fresh process with one GPU, since JAX and PyTorch both keep what they take."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from gpu_suite.figures import Figures
from gpu_suite.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
PEER_PACKAGES = ("torch", "trl", "peft", "liger_kernel", "fla")
_MARK = "figures: "


def environment() -> dict[str, str]:
    """Return the variables for a child that uses this checkout, installed or not, offline."""
    paths = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # Otherwise `transformers` asks the hub as it loads a model.
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    }


def in_child(function: str, work: Workload) -> Iterator[Figures]:
    """Yield what `module.function` yields, as it does. A side that breaks off yields `failed`."""
    command = [sys.executable, "-m", __name__, function, json.dumps(dataclasses.asdict(work))]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = environment() | {"CUDA_VISIBLE_DEVICES": first_gpu}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        for line in process.stdout:
            if line.startswith(_MARK):
                yield json.loads(line.removeprefix(_MARK))
    if process.returncode:
        yield {"side": function, "failed": f"its process ended with status {process.returncode}"}


def failure(side: str, error: Exception) -> Figures:
    traceback.print_exception(error)
    return {"side": side, "failed": f"{type(error).__name__}: {str(error)[:300]}"}


def _run(name: str, work: Workload) -> Iterator[Figures]:
    module, function = name.split(".")
    try:
        yield from getattr(importlib.import_module(f"gpu_suite.{module}"), function)(work)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in PEER_PACKAGES:
            yield {"side": name, "skipped": f"{error.name} is not installed"}
        else:
            yield failure(name, error)


if __name__ == "__main__":
    for found in _run(sys.argv[1], Workload(**json.loads(sys.argv[2]))):
        print(f"\n{_MARK}{json.dumps(found)}", flush=True)
