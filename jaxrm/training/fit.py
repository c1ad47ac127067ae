"""Decide how a model is computed on the hardware at hand: attention, remat and shapes."""

import dataclasses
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
    short_example: int = 0
    """As `usual_example`, of those that fit cuDNN's rows. 0 if the others have most tokens."""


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


def short_example(sizes: np.ndarray) -> int:
    """`Demand.short_example`, from the sizes of all the examples."""
    short = sizes[sizes <= fused.MAX_ROW_LENGTH]
    if 2 * short.sum() <= sizes.sum():
        return 0
    return int(np.quantile(short, 0.99, method="higher"))


def shapes_for(
    execution: Execution,
    tokens: int,
    demand: Demand,
    eighths: tuple[float, ...],
    usual_tokens: int | None = None,
) -> list[Shape]:
    """Shapes of up to about `tokens` slots. The first is the usual one.

    cuDNN pays for every pair of slots in a row, so its rows are as short as most examples allow,
    and the few texts that are far longer get one more shape.
    The others are then kept to `usual_tokens`, if a long text has made `tokens` larger than that.
    """
    longest = demand.longest_text
    mostly_long = longest > fused.MAX_ROW_LENGTH and not demand.short_example
    if execution.short_rows != "cudnn" or mostly_long:
        return shapes.long_rows(tokens, eighths)
    usual = demand.short_example or demand.usual_example
    row = min(max(usual, SHORTEST_FUSED_ROW), fused.MAX_ROW_LENGTH, tokens)
    if longest <= min(2 * row, fused.MAX_ROW_LENGTH):
        row = shapes.round_up(max(row, longest), fused.ROW_MULTIPLE)
        return shapes.short_rows(tokens, row, eighths)
    row, long_row = (shapes.round_up(length, fused.ROW_MULTIPLE) for length in (row, longest))
    found = shapes.short_rows(min(tokens, usual_tokens or tokens), row, eighths)
    if longest > fused.MAX_ROW_LENGTH:
        return [*found, Shape(1, tokens)]
    return [*found, Shape(max(tokens // long_row, 1), long_row)]


def fit_training(
    model: Model,
    mesh: MeshShape,
    hardware: Hardware,
    dtype: np.dtype,
    config: TrainConfig,
    demand: Demand,
    attention: Execution | None = None,
) -> tuple[Execution, list[Shape]]:
    """`attention` has the paths to use, if they are not those of `choose_attention`."""
    execution = attention or choose_attention(model, hardware, dtype)
    share = min(int(1.15 * demand.step / mesh.data_shards), most_tokens(model, hardware))
    least = shapes.round_up(demand.longest_text, shapes.ROW_MULTIPLE)
    if config.micro_batch_tokens:
        least = wanted = max(least, config.micro_batch_tokens)
    else:
        wanted = max(share, demand.usual_example)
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
    usual_tokens = config.micro_batch_tokens or share
    return execution, shapes_for(execution, tokens, demand, shapes.STEP_EIGHTHS, usual_tokens)


MEMORY_ADVICE = (
    "Put more devices on fsdp, train fewer weights (--model.tune, --model.freeze_layers), or lower "
    "--data.max_length. `jaxrm plan` lists the meshes that fit."
)
