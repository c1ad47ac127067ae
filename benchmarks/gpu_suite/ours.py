"""jaxrm's sides."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrm
from gpu_suite import workloads
from gpu_suite.child import Figures, failure
from jaxrm.doctor import inputs
from jaxrm.nn.attention import Needs, tree_attention
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.parallel import runtime


class EnoughSteps(Exception):
    """Ends the run before it saves and exports."""


def train(
    folder: str, name: str, tiny: bool, steps: int, attention: Any = "auto"
) -> Iterator[Figures]:
    """Two epochs, of which the second is timed: the first has compiled the shapes.

    Leaves the model and the batches in `folder`, for the peer.
    """
    from jaxrm.training.job import TrainingJob

    work = workloads.workload(name, tiny)
    config = jaxrm.Config(
        model=jaxrm.ModelConfig(name=f"{folder}/model", dtype="bfloat16", attention=attention),
        data=jaxrm.DataConfig(
            train=f"{folder}/pairs.jsonl",
            max_length=work.max_length,
            terminator="none",
            cache_dir=folder,
        ),
        train=jaxrm.TrainConfig(batch_size=work.batch, epochs=3),
        optim=jaxrm.OptimConfig(lr=workloads.LR, schedule="constant"),
        output=f"{folder}/run-{attention}",
    )
    with runtime.taking_most_memory():
        mesh = runtime.start(config.mesh, None)
    _require_gpu(tiny)
    if not Path(folder, "model").exists():
        _make_inputs(Path(folder), work, steps)
    lines: list[dict[str, Any]] = []

    def watch(line: dict[str, Any], total: int) -> None:
        lines.append(line)
        if len(lines) == 2 * steps:
            raise EnoughSteps

    with contextlib.suppress(EnoughSteps):
        jaxrm.train(config, watch)
    job = TrainingJob(config, mesh)
    batches = [[item.example for item in job.items(step)] for step in range(2 * steps)]
    ids = [[[text.ids.tolist() for text in pair.texts] for pair in b] for b in batches]
    Path(folder, "batches.json").write_text(json.dumps(ids))
    timed = lines[steps:]
    yield {
        "side": "jaxrm" if attention == "auto" else f"jaxrm, {attention}",
        "first_loss": lines[0]["loss"],
        "seconds": [line["seconds"] for line in timed],
        "share_of_peak": statistics.median(line["utilization"] for line in timed),
        "row_fill": statistics.mean(line["row_fill"] for line in timed),
        "first_epoch_seconds": sum(line["seconds"] for line in lines[:steps]),
        "peak_gib": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30,
        "shapes": job.forward.shapes,
        "execution": str(job.forward.execution),
        "device": jax.devices()[0].device_kind,
    }


def train_portably(*arguments: Any) -> Iterator[Figures]:
    """With the loop over experts in place of the grouped product, and portable attention."""
    return train(*arguments, attention="portable")


def _make_inputs(folder: Path, work: workloads.Workload, steps: int) -> None:
    inputs.save_model(folder / "model", work.model, jnp.dtype(jnp.bfloat16))
    rng, ids = np.random.default_rng(0), (len(inputs.SPECIAL), work.model["vocab_size"])
    with (folder / "pairs.jsonl").open("w") as file:
        for _ in range(work.batch * steps):
            lengths = work.lengths or workloads.hh_lengths(rng)
            texts = (inputs.text(rng.integers(*ids, length)) for length in lengths)
            print(json.dumps(dict(zip(workloads.PARTS, texts, strict=True))), file=file)


def attention(length: int, tiny: bool, repeats: int, kernel: Any) -> Iterator[Figures]:
    _require_gpu(tiny)
    arrays = [jnp.asarray(x, jnp.bfloat16) for x in workloads.attention_inputs(length, tiny)]
    hardware, needs = runtime.Hardware.of(runtime.start("auto", None)), Needs(arrays[0].shape[-1])
    for path in dict.fromkeys(("portable", "pallas", kernel)):
        if obstacle := BACKENDS[path].obstacle(hardware, arrays[0].dtype, needs):
            yield {"side": path, "skipped": obstacle}
            continue
        try:
            for name, row in workloads.rows(length).items():
                trees, seconds = [jnp.asarray(x[None]) for x in row], []
                for _ in range(workloads.WARM_UPS + repeats):
                    start = time.perf_counter()
                    results = jax.block_until_ready(_both_passes(path, trees, *arrays))
                    seconds.append(time.perf_counter() - start)
                yield {
                    "side": path,
                    "row": name,
                    "seconds": seconds[workloads.WARM_UPS :],
                    "sample": workloads.sample([np.asarray(x, np.float32) for x in results]),
                    "device": jax.devices()[0].device_kind,
                }
        except Exception as error:
            yield failure(path, error)


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(path: str, trees: list[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    def attend(*qkv: jax.Array) -> jax.Array:
        scale = qkv[0].shape[-1] ** -0.5
        return tree_attention(*qkv, *trees, scale=scale, window=None, soft_cap=None, path=path)

    out, pull_back = jax.vjp(attend, *arrays[:3])
    return [out, *pull_back(arrays[3])]


def _require_gpu(tiny: bool) -> None:
    if not tiny and jax.default_backend() != "gpu":
        raise RuntimeError("JAX finds no GPU. --tiny runs on a CPU.")
