"""What a device holds in training, and the micro-batch and remat policy that fit beside it."""

import dataclasses
import math
import typing
from collections.abc import Iterable

import jax

from jaxrm.data.shapes import ROW_MULTIPLE, round_up
from jaxrm.hf.model import Model
from jaxrm.nn.fused import MAX_ROW_LENGTH
from jaxrm.nn.stack import Execution, Remat
from jaxrm.nn.vocabulary import CHUNK
from jaxrm.runtime import Hardware
from jaxrm.sharding import MeshShape, Slot

GIB = 1 << 30
USABLE = 0.9
"""The share of memory that is planned with. The rest is for fragmentation and workspaces."""
DOCUMENT_TOKENS = 12
"""For each token of the LM: passages of 256 tokens beside questions and answers of about 20."""


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on one device. The first three are exact; `activations` is an estimate."""

    weights: int
    accumulator: int
    moments: int
    activations: int

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))


def footprint(model: Model, mesh: MeshShape, execution: Execution, tokens: int) -> Footprint:
    trained = _shard_bytes(model.trainable.values(), mesh)
    activations = _fixed_bytes(model, mesh, execution) + tokens * _token_bytes(
        model, mesh, execution
    )
    return Footprint(_shard_bytes(model.slots.values(), mesh), trained, 2 * trained, activations)


def _shard_bytes(slots: Iterable[Slot], mesh: MeshShape) -> int:
    return sum(math.prod(slot.shard_shape(mesh)) * slot.dtype.itemsize for slot in slots)


def _fixed_bytes(model: Model, mesh: MeshShape, execution: Execution) -> int:
    """Gathered weights and their gradients: two layers', and the output table's if it is used."""
    spec, size = model.spec, execution.dtype.itemsize
    each = 2 * size + 4 if model.config.tune == "all" else size
    total = 2 * spec.layer_weights // spec.layers * (each + 4 * bool(model.code_book))
    if model.logits:
        total += spec.vocab * (spec.hidden * each + 3 * CHUNK * 4)
    return total // mesh.tp


def _token_bytes(model: Model, mesh: MeshShape, execution: Execution) -> int:
    """What the layers keep for the backward pass, and what one of them needs while it runs."""
    spec, size = model.spec, execution.dtype.itemsize
    queries = spec.heads * spec.head_dim // mesh.tp
    keys = max(spec.kv_heads // mesh.tp, 1) * spec.head_dim
    inner = (1 + spec.gated_mlp) * -(-spec.mlp // mesh.tp)
    projections = queries + 2 * keys + inner + (1 + spec.post_norms) * spec.hidden
    kept = {"full": 0, "attention": queries, "projections": queries + projections}
    per_layer = 4 * spec.hidden + size * kept[execution.remat]
    total = model.trained_layers * per_layer + _working_bytes(model, mesh, execution)
    if (
        execution.short_rows == "cudnn"
        and model.trained_layers
        and jax.__version_info__ < (0, 11, 1)
    ):
        # JAX has cuDNN compute a gradient for the mask, which nothing uses: a row for each token.
        total += size * MAX_ROW_LENGTH
    return total


def _working_bytes(model: Model, mesh: MeshShape, execution: Execution) -> int:
    spec, size = model.spec, execution.dtype.itemsize
    queries = spec.heads * spec.head_dim // mesh.tp
    inner = (1 + spec.gated_mlp) * -(-spec.mlp // mesh.tp)
    working = 4 * (8 * spec.hidden + 4 * queries) + 3 * size * inner
    if model.documents:
        encoder = model.documents.spec.encoder
        states = encoder.layers * 4 * encoder.hidden + 16 * (encoder.hidden + encoder.mlp)
        working += DOCUMENT_TOKENS * (states + 8 * spec.hidden)
    return working


def scoring_bytes(model: Model, mesh: MeshShape, execution: Execution, tokens: int) -> int:
    """What a device holds when there is no backward pass: the weights, and one layer's work."""
    working = tokens * _working_bytes(model, mesh, execution)
    return _shard_bytes(model.slots.values(), mesh) + _fixed_bytes(model, mesh, execution) + working


def choose(
    model: Model,
    mesh: MeshShape,
    hardware: Hardware,
    execution: Execution,
    *,
    least: int,
    wanted: int,
    remat: Remat | None = None,
) -> tuple[Execution, int] | None:
    """The fastest policy with room for enough tokens, and how many; None if `least` don't fit."""
    enough = max(least, min(wanted, 1024 if hardware.platform == "cpu" else 4096))
    for policy in [remat] if remat else typing.get_args(Remat):
        execution = dataclasses.replace(execution, remat=policy)
        spare = hardware.memory * USABLE - footprint(model, mesh, execution, 0).total
        room = int(spare / _token_bytes(model, mesh, execution)) // ROW_MULTIPLE * ROW_MULTIPLE
        if room >= enough:
            break
    if room < least:
        return None
    return execution, min(room, round_up(max(wanted, least), ROW_MULTIPLE))


def checkpoint_bytes(model: Model) -> int:
    return 3 * sum(slot.nbytes for slot in model.trainable.values())
