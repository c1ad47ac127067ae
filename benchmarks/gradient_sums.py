"""Measure the error of summing gradients over `fsdp` in bfloat16 rather than float32.

python benchmarks/gradient_sums.py PAIRS.jsonl [--model NAME] [--shards 8]

The script computes each shard's gradient for the first step on one device, and sums them itself. A
CPU's own reduce-scatter would flatter bfloat16, because it rounds once, whereas a ring of GPUs
rounds at every hop. So a wider `fsdp` has a larger error.
"""

import argparse
import collections
import functools
import tempfile

import jax.numpy as jnp
import numpy as np

import jaxrm
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import zeros
from jaxrm.parallel.sharding import WEIGHT_AXES
from jaxrm.training.job import TrainingJob

TOKENS = 512
"""The number of tokens in one shard."""


def shard_gradients(config: jaxrm.Config, shards: int) -> dict[str, list[np.ndarray]]:
    """Compute each shard's gradient of the layers' matrices, as a reduce-scatter receives it."""
    job = TrainingJob(config, runtime.start("fsdp=1", cpu_devices=1))
    job.forward.shapes = job.forward.shapes[:1]
    slots, stepper = job.definition.trainable, job.stepper
    weights = job.definition.place(
        slots, job.definition.initial_readers(config.train.seed), job.mesh
    )
    batches = job.prepare(0).batches[:shards]
    if len(batches) < shards:
        raise SystemExit(f"The step fills only {len(batches)} shards.")
    found = collections.defaultdict(list)
    for batch in map(job.forward.send, batches):
        totals = zeros(stepper.abstract_totals())
        totals, _ = stepper.accumulate(totals, weights, {}, batch, np.float32(1))
        for name, slot in slots.items():
            if slot.layers and WEIGHT_AXES in slot.mesh_axes:
                found[name].append(np.asarray(totals[name]).astype(job.dtype))
    return found


def summed(parts: dict[str, list[np.ndarray]], dtype: np.dtype) -> np.ndarray:
    """Sum as a ring does: each device adds its part, and passes the sum on as `dtype`."""
    sums = (functools.reduce(np.add, (a.astype(dtype) for a in each)) for each in parts.values())
    return np.concatenate([total.ravel() for total in sums]).astype(np.float32)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    squares = (np.square(a).sum(dtype=np.float64) for a in (found - expected, expected))
    return float(np.sqrt(np.divide(*squares)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shards", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.name": options.model,
            "model.head_init": "normal",  # A head of zeros gives the layers no gradient.
            "data.train": options.pairs,
            "data.max_length": TOKENS // 2,
            "data.cache_dir": folder,
            "objective.name": "bradley_terry",
            "train.batch_size": 4 * options.shards,
            "train.micro_batch_tokens": TOKENS,
        }
        wide, narrow = (
            jaxrm.Config().override(settings | {"model.dtype": name})
            for name in ("float32", "bfloat16")
        )
        exact = summed(shard_gradients(wide, options.shards), jnp.dtype("float32"))
        parts = shard_gradients(narrow, options.shards)
    sums = {name: summed(parts, jnp.dtype(name)) for name in ("float32", "bfloat16")}
    for name, total in sums.items():
        print(f"Summed in {name}: {distance(total, exact):.4%} from a float32 model's gradient.")
    print(f"The two sums are {distance(sums['bfloat16'], sums['float32']):.4%} apart.")


if __name__ == "__main__":
    main()
