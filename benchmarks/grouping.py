"""Measure whether keeping a problem's records in one batch costs quality, on the `value` data.

python benchmarks/grouping.py --data FOLDER [--model NAME] [--caps 1 4 8 24] [--seeds 0 1 2]

Each cap is a value of `--data.max_group`, and 1 is a plain shuffle. Each run is evaluated at its
last step.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jaxrm


def run(settings: dict[str, Any]) -> tuple[float, float, int]:
    """Train once, and return the validation loss, the test loss and the tokens computed."""
    lines: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        config = jaxrm.load_config("vm_mistral").override(settings | {"output": folder})
        summary = jaxrm.train(config, lambda line, _: lines.append(line))
    if not summary["finished"]:
        raise SystemExit("Stopped by a signal.")
    return summary["valid/loss"], summary["test/loss"], sum(line.get("tokens", 0) for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--caps", type=int, nargs="+", default=[1, 4, 8, 24])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    settings = {
        f"data.{name}": str(options.data / f"value/{name}_en.json")
        for name in ("train", "valid", "test")
    } | {
        "model.name": options.model,
        "model.head": "hidden",
        "model.dtype": "float32",
        "optim.lr": options.lr,
        "eval.every": 10**9,
    }
    print("cap | validation loss | test loss | tokens computed", "--- | " * 3 + "---", sep="\n")
    for cap in options.caps:
        runs = [run(settings | {"data.max_group": cap, "train.seed": n}) for n in options.seeds]
        *losses, tokens = zip(*runs, strict=True)
        cells = (f"{statistics.mean(s):.4f} ({min(s):.4f} to {max(s):.4f})" for s in losses)
        print(cap, *cells, f"{statistics.mean(tokens):,.0f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
