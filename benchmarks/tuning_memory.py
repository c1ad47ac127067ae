"""Measure the memory of full fine-tuning, LoRA and QLoRA, beside `jaxrm plan`'s estimate.

python benchmarks/tuning_memory.py [--model HuggingFaceTB/SmolLM2-135M] [--length 512]

The script needs Linux. Each run takes one step with full gradient checkpointing, and its peak
includes the interpreter and the compiler.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import tempfile
from typing import Any

MIB = 2**20
MODES: dict[str, dict[str, Any]] = {
    "all weights": {},
    "LoRA": {"model.tune": "lora"},
    "LoRA on NF4": {"model.tune": "lora", "model.quantize": "nf4"},
}


class Measured(Exception):
    """This exception ends a run before it saves anything."""


def measure(model: str, length: int, changes: dict[str, Any], folder: str) -> list[int]:
    """Return the bytes of the planned state, the live arrays, the planned total and the peak."""
    import jax

    import jaxrm
    from jaxrm.parallel import runtime
    from jaxrm.parallel.sharding import MeshShape
    from jaxrm.training.plan import Plan

    settings = {
        "model.name": model,
        "data.train": [{"text": " the" * length, "label": 1.0}],
        "data.max_length": length,
        "data.cache_dir": f"{folder}/tokens",
        "objective.name": "regression",
        "train.batch_size": 1,
        "train.max_steps": 9,
        "train.micro_batch_tokens": length,
        "train.remat": "full",
        "output": f"{folder}/run",
        "cpu_devices": 1,
    }
    config = jaxrm.Config().override(settings | changes)

    def watch(line: dict[str, Any], _: Any) -> None:
        live = sum(array.nbytes for array in jax.live_arrays())
        raise Measured(live, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    try:
        jaxrm.train(config, watch)
    except Measured as measured:
        live, peak = measured.args
    hardware = runtime.Hardware.of(runtime.start(config.mesh, 1))
    planned = Plan.make(config, MeshShape(), hardware).footprint
    return [planned.total - planned.activations, live, planned.total, peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    print("MiB | state, planned | state, measured | total, planned | peak of the process")
    print(" | ".join(["---"] * 5))
    for name, changes in MODES.items():
        fresh = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with fresh, tempfile.TemporaryDirectory() as folder:
            sizes = fresh.submit(measure, options.model, options.length, changes, folder).result()
        print(name, *(f"{size / MIB:,.0f}" for size in sizes), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
