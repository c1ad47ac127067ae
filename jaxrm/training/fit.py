"""Decide how a model is computed on the hardware at hand: attention, remat and shapes."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from jaxrm.data import shapes
from jaxrm.data.rows import Shape
from jaxrm.errors import UserError
from jaxrm.hf.model import Model
from jaxrm.nn import fused
from jaxrm.nn.attention import AttentionPath
from jaxrm.nn.kernel import why_not_kernel
from jaxrm.nn.stack import Execution
from jaxrm.runtime import Hardware
from jaxrm.sharding import MeshShape
from jaxrm.training import memory
from jaxrm.training.config import TrainConfig

logger = logging.getLogger(__name__)

CPU_TOKENS = 1536
ACCELERATOR_TOKENS = 16384
"""Larger micro-batches than these are no faster."""
SHORTEST_FUSED_ROW = 1024
"""Shorter rows lose more to poor packing than they save in attention."""


class Demand(NamedTuple):
    """What the data asks of a row, in slots."""

    longest_text: int
    usual_example: int
    """The size that nearly all examples stay within."""
    step: int
    """A usual step, over all devices."""


def most_tokens(model: Model, hardware: Hardware) -> int:
    """Documents keep a micro-batch small: each of its tokens is compared with all of theirs."""
    return CPU_TOKENS if hardware.platform == "cpu" or model.documents else ACCELERATOR_TOKENS


def choose_attention(model: Model, hardware: Hardware, dtype: np.dtype) -> Execution:
    """The paths that suit `hardware`. No device is touched, so none has been checked."""
    spec, asked = model.spec, model.config.attention
    if asked != "auto":
        return Execution(dtype, asked, asked)
    rest: AttentionPath = "portable" if why_not_kernel(hardware, spec.head_dim) else "pallas"
    no_cudnn = fused.why_not_fused(hardware, dtype, spec.head_dim, spec.attention_cap)
    return Execution(dtype, rest if no_cudnn else "cudnn", rest)


def shapes_for(
    execution: Execution, tokens: int, row: int, eighths: tuple[float, ...]
) -> list[Shape]:
    """Shapes of at most `tokens` slots. The largest has rows of at least `row`."""
    if execution.attention_path(row) == "cudnn":
        return shapes.short_rows(tokens, shapes.round_up(row, fused.ROW_MULTIPLE), eighths)
    return shapes.long_rows(tokens, eighths)


def fit_training(
    model: Model,
    mesh: MeshShape,
    hardware: Hardware,
    dtype: np.dtype,
    config: TrainConfig,
    demand: Demand,
) -> tuple[Execution, list[Shape]]:
    execution = choose_attention(model, hardware, dtype)
    least = shapes.round_up(demand.longest_text, shapes.ROW_MULTIPLE)
    if config.micro_batch_tokens:
        least = wanted = max(least, config.micro_batch_tokens)
    else:
        most = most_tokens(model, hardware)
        wanted = max(min(int(1.15 * demand.step / mesh.data_shards), most), demand.usual_example)
    remat = None if config.remat == "auto" else config.remat
    choice = memory.choose(
        model, mesh, hardware, execution, least=least, wanted=wanted, remat=remat
    )
    if choice is None and not config.micro_batch_tokens:
        leanest = dataclasses.replace(execution, remat=remat or "full")
        need = memory.footprint(model, mesh, leanest, least).total / memory.USABLE
        raise UserError(
            f"On the mesh {mesh}, each device needs about {need / memory.GIB:.1f} GiB and has "
            f"{hardware.memory / memory.GIB:.1f}. {MEMORY_ADVICE} To try anyway, set "
            f"--train.micro_batch_tokens {least}."
        )
    execution, tokens = choice or (dataclasses.replace(execution, remat=remat or "full"), least)
    row = min(max(demand.usual_example, SHORTEST_FUSED_ROW), fused.MAX_ROW_LENGTH, tokens)
    return execution, shapes_for(
        execution, tokens, max(row, demand.longest_text), shapes.STEP_EIGHTHS
    )


MEMORY_ADVICE = (
    "Put more devices on fsdp, train fewer weights (--model.tune, --model.freeze_layers), or lower "
    "--data.max_length. `jaxrm plan` lists the meshes that fit."
)
