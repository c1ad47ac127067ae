"""Estimate what a device holds in training, and choose a micro-batch and remat policy to fit."""

import dataclasses
import math
import typing
from collections.abc import Mapping

import jax
import numpy as np

from jaxrm.config.run import TrainConfig
from jaxrm.errors import UserError
from jaxrm.forest.rows import ROW_MULTIPLE, BatchShape, round_up
from jaxrm.hf.definition import ModelDefinition
from jaxrm.nn.attention.cudnn import MAX_ROW_LENGTH
from jaxrm.nn.grouped_gemm import TILE
from jaxrm.nn.stack import Execution, Remat
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape, ParamSpec
from jaxrm.planning.memory import (
    USABLE,
    delta_net_bytes,
    gathered_bytes,
    narrowest_mesh,
    shard_bytes,
    widths,
    working_bytes,
)
from jaxrm.planning.sizes import LengthStats, most_tokens, shapes_for, step_fractions

ParamSpecs = Mapping[str, ParamSpec]

GIB = 1 << 30
UNROLLED_FLOPS = 1.5e16
"""The FLOPs that a device must compute in each layer, over a run, for unrolling to pay.

That is 25 s of an H100, of which unrolling saves about 1.5 s. A layer takes as long to compile.
"""
UNROLLED_TOKENS = 8192
"""To make room for unrolled layers, a micro-batch may shrink to this."""
MEMORY_ADVICE = (
    "Put more devices on fsdp, or for long texts on cp; train fewer weights (--model.tune, "
    "--model.freeze_layers); or lower --data.max_length. `jaxrm plan` lists the meshes that fit."
)


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes on one device. The first three are exact; `activations` is an estimate."""

    weights: int
    accumulator: int
    moments: int
    """The optimizer's state."""
    activations: int

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))


def footprint(
    model: ModelDefinition,
    mesh: MeshShape,
    execution: Execution,
    tokens: int,
    optimizer_state: ParamSpecs,
) -> Footprint:
    trainable = shard_bytes(model.trainable.values(), mesh)
    fixed = gathered_bytes(model, mesh, execution.dtype)
    if execution.unrolled:
        fixed += _reused_weights(model, mesh) * execution.dtype.itemsize
    if (experts := model.spec.moe) and execution.grouped_moe:
        # Each expert's rows are padded by up to a tile, in every layer that keeps them.
        keeping = model.trained_layers if execution.remat == "projections" else 0
        padding = experts.count * TILE * 2 * experts.each.width // mesh.tp
        fixed += keeping * padding * execution.dtype.itemsize
    activations = fixed + tokens * _token_bytes(model, mesh, execution)
    state = shard_bytes(optimizer_state.values(), mesh)
    return Footprint(shard_bytes(model.param_specs.values(), mesh), trainable, state, activations)


def _reused_weights(model: ModelDefinition, mesh: MeshShape) -> int:
    """Return how many weights unrolled layers keep, cast and gathered, for the backward pass."""
    param_specs = model.param_specs if mesh.weight_shards > 1 else model.trainable
    # A byte of a four-bit kernel holds two weights.
    sizes = (
        math.prod(s.shape) * (1 + (s.dtype == np.uint8)) for s in param_specs.values() if s.layers
    )
    return sum(sizes) // mesh.tp


def _token_bytes(model: ModelDefinition, mesh: MeshShape, execution: Execution) -> int:
    """Return a device's bytes for each token of its data shard.

    They are what the layers keep for the backward pass, and what one of them needs while it runs.
    """
    spec, size = model.spec, execution.dtype.itemsize
    total = working_bytes(model, mesh, execution.dtype)
    trained = spec.layers[len(spec.layers) - model.trained_layers :]
    # A delta net's backward pass has gradients of all that, and its convolution's inputs too.
    total += 2 * max((delta_net_bytes(layer, mesh.tp) for layer in trained), default=0)
    for layer in trained:
        queries, of_mixer, inner = widths(layer, mesh.tp)
        projections = of_mixer + inner + (1 + layer.post_norms) * spec.hidden
        kept = {"full": 0, "attention": queries, "projections": queries + projections}
        total += 4 * spec.hidden + size * kept[execution.remat]
    # Older JAX has cuDNN compute a gradient for the mask, which nothing uses: a row for each token.
    masked = execution.attention == "cudnn" and jax.__version_info__ < (0, 11, 1)
    return -(-total // mesh.cp) + size * MAX_ROW_LENGTH * bool(masked and model.trained_layers)


def fit_training(
    model: ModelDefinition,
    mesh: MeshShape,
    hardware: Hardware,
    execution: Execution,
    config: TrainConfig,
    stats: LengthStats,
    optimizer_state: ParamSpecs,
) -> tuple[Execution, list[BatchShape]]:
    """Choose the fastest remat policy that fits, whether to unroll, and the batches' shapes."""
    most = mesh.cp * most_tokens(model, hardware)
    share = min(int(1.15 * stats.step / mesh.data_shards), most)
    least = max(round_up(stats.longest_text, ROW_MULTIPLE), config.micro_batch_tokens or 0)
    # A prompt's tree is split only where that keeps more devices busy.
    tree = min(stats.prompt_tree, int(1.15 * stats.step / mesh.data_shards))
    wanted = least if config.micro_batch_tokens else max(least, share, stats.usual_example, tree)
    enough = max(least, min(wanted, mesh.cp * (1024 if hardware.platform == "cpu" else 4096)))

    def room_for(execution: Execution) -> int:
        spare = (
            hardware.memory * USABLE - footprint(model, mesh, execution, 0, optimizer_state).total
        )
        return int(spare / _token_bytes(model, mesh, execution)) // ROW_MULTIPLE * ROW_MULTIPLE

    for policy in typing.get_args(Remat) if config.remat == "auto" else [config.remat]:
        execution = dataclasses.replace(execution, remat=policy, unrolled=config.unroll == "always")
        if (room := room_for(execution)) >= enough:
            break
    if config.unroll == "auto" and _unrolling_pays(model, mesh, hardware, stats):
        unrolled = dataclasses.replace(execution, unrolled=True)
        if room_for(unrolled) >= max(least, min(room, wanted, mesh.cp * UNROLLED_TOKENS)):
            execution, room = unrolled, room_for(unrolled)
    if room < least and not config.micro_batch_tokens:
        need = footprint(model, mesh, execution, least, optimizer_state).total / USABLE
        raise UserError(
            f"On the mesh {mesh}, each device needs about {need / GIB:.1f} GiB and has "
            f"{hardware.memory / GIB:.1f}. {MEMORY_ADVICE} To try anyway, set "
            f"--train.micro_batch_tokens {least}."
        )
    tokens = max(min(room, round_up(wanted, ROW_MULTIPLE)), least)
    usual_tokens = config.micro_batch_tokens or share
    return execution, shapes_for(execution, tokens, stats, step_fractions(hardware), usual_tokens)


def _unrolling_pays(
    model: ModelDefinition, mesh: MeshShape, hardware: Hardware, stats: LengthStats
) -> bool:
    if hardware.platform != "gpu" or not model.trained_layers:
        return False
    flops = stats.steps * stats.step * model.flops_per_token / mesh.devices
    return flops > UNROLLED_FLOPS * len(model.spec.layers)


def checkpoint_bytes(model: ModelDefinition, optimizer_state: ParamSpecs) -> int:
    param_specs = model.trainable | dict(optimizer_state)
    return sum(param_spec.nbytes for param_spec in param_specs.values())


def training_mesh(
    model: ModelDefinition,
    started: MeshShape,
    hardware: Hardware,
    execution: Execution,
    config: TrainConfig,
    longest: int,
    optimizer_state: ParamSpecs,
) -> MeshShape:
    """Return `started`, unless the longest text needs `cp`, or the state needs more `fsdp`."""
    remat = "full" if config.remat == "auto" else config.remat
    leanest = dataclasses.replace(execution, remat=remat)

    def fits(mesh: MeshShape, tokens: int) -> bool:
        need = footprint(model, mesh, leanest, tokens, optimizer_state)
        return need.total <= hardware.memory * USABLE

    longest = round_up(longest, ROW_MULTIPLE)
    tokens = config.micro_batch_tokens or 0
    return narrowest_mesh(model, started.devices, fits, longest, tokens, started.weight_shards)
