"""Estimate what a device holds in a forward pass, and choose the mesh on which a model scores."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from jaxrm.hf.definition import ModelDefinition
from jaxrm.models.spec import DeltaNetSpec, LayerSpec, MlpSpec, MoESpec
from jaxrm.nn import delta_rule
from jaxrm.nn.vocabulary import CHUNK
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape, ParamSpec, cp_sizes
from jaxrm.planning.sizes import most_tokens

USABLE = 0.9
"""The share of memory that is planned with. The rest is for fragmentation and workspaces."""
BLOCK_ROWS = 1.25
"""The rows that an MoE layer allocates for each token and chosen expert."""


def shard_bytes(param_specs: Iterable[ParamSpec], mesh: MeshShape) -> int:
    return sum(
        math.prod(param_spec.shard_shape(mesh)) * param_spec.dtype.itemsize
        for param_spec in param_specs
    )


def gathered_bytes(model: ModelDefinition, mesh: MeshShape, dtype: np.dtype) -> int:
    """Return the bytes of the gathered weights and their gradients.

    Those are the weights of two iterations of the scan, and the output table if it is used.
    """
    spec, stacks = (
        model.spec,
        (param_spec.layers for param_spec in model.param_specs.values() if param_spec.layers),
    )
    at_once = 2 * (max(layers.step for layers in stacks) if mesh.weight_shards > 1 else 1)
    each = 2 * dtype.itemsize + 4 if model.config.tune == "all" else dtype.itemsize
    total = at_once * spec.layer_weights // len(spec.layers) * (each + 4 * bool(model.quant_type))
    # Experts that a token doesn't choose are gathered too. The factor is fitted to the compiler.
    idle = max(layer.mlp.idle_weights for layer in spec.layers)
    total += (at_once + 2) * spec.hidden * idle * each
    if model.logits:
        total += spec.vocab * (spec.hidden * each + 3 * CHUNK * 4)
    return total // mesh.tp


def widths(layer: LayerSpec, tp: int) -> tuple[int, int, int]:
    """Return one device's widths of attention's output, the projections, and the MLP's inside."""
    mixer, inner = layer.mixer, _inner_width(layer.mlp, tp)
    if isinstance(mixer, DeltaNetSpec):
        return 0, (mixer.weights - mixer.heads * mixer.value_dim) // tp, inner
    queries = mixer.heads * mixer.head_dim // tp
    keys = max(mixer.kv_heads // tp, 1) * mixer.head_dim
    return queries, (1 + mixer.gated) * queries + 2 * keys, inner


def delta_net_bytes(layer: LayerSpec, tp: int) -> int:
    """Return a token's bytes in a forward pass: its vectors, and its share of a chunk's state."""
    mixer, chunk = layer.mixer, delta_rule.CHUNK
    if not isinstance(mixer, DeltaNetSpec):
        return 0
    state = mixer.key_dim * mixer.value_dim // chunk
    return 4 * mixer.heads // tp * (3 * (mixer.key_dim + mixer.value_dim + chunk) + state)


def _inner_width(mlp: MlpSpec | MoESpec, tp: int) -> int:
    if isinstance(mlp, MlpSpec):
        return (1 + mlp.gated) * -(-mlp.width // tp)
    shared = _inner_width(mlp.shared, tp) if mlp.shared else 0
    shared += _inner_width(mlp.beside, tp) if mlp.beside else 0
    return shared + int(BLOCK_ROWS * mlp.chosen * _inner_width(mlp.each, tp))


def working_bytes(model: ModelDefinition, mesh: MeshShape, dtype: np.dtype) -> int:
    """Return the bytes that the largest layer needs for each token while it runs."""
    each = (widths(layer, mesh.tp) for layer in model.spec.layers)
    layer = max(16 * queries + 3 * dtype.itemsize * inner for queries, _, inner in each)
    layer = max(layer, *(delta_net_bytes(one, mesh.tp) for one in model.spec.layers))
    if experts := model.spec.moe:  # The blocks' results, and their gradients.
        layer += int(2 * BLOCK_ROWS * experts.chosen * model.spec.hidden * dtype.itemsize)
    extension = model.extension.bytes_per_token if model.extension else 0
    # The layers' own embeddings are made together, in float32, from two parts.
    embeddings = 12 * len(model.spec.layers) * model.spec.layer_embedding_width
    return 32 * model.spec.hidden + embeddings + layer + extension


def scoring_mesh(
    model: ModelDefinition, devices: int, hardware: Hardware, dtype: np.dtype, longest: int = 0
) -> MeshShape:
    """Return a mesh of whole replicas if the model fits a device, so that no weight moves."""
    fits = functools.partial(_has_room, model, hardware, dtype)
    return narrowest_mesh(model, devices, fits, longest, most_tokens(model, hardware))


def generating_mesh(
    model: ModelDefinition, devices: int, hardware: Hardware, dtype: np.dtype
) -> MeshShape:
    """Return the least `tp` with room. `fsdp` comes last, as it gathers weights for each token."""
    sizes = [tp for tp in model.spec.tp_sizes if devices % tp == 0]
    meshes = [MeshShape(dp=devices // tp, tp=tp) for tp in sizes[:-1]]
    meshes += [
        dataclasses.replace(mesh, tp=sizes[-1])
        for mesh in MeshShape.spreading(devices // sizes[-1])
    ]
    tokens = most_tokens(model, hardware)
    for mesh in meshes:
        if _has_room(model.for_inference(dtype, mesh.tp), hardware, dtype, mesh, tokens):
            return mesh
    return meshes[-1]


def _has_room(
    model: ModelDefinition, hardware: Hardware, dtype: np.dtype, mesh: MeshShape, tokens: int
) -> bool:
    weights = shard_bytes(model.param_specs.values(), mesh) + gathered_bytes(model, mesh, dtype)
    working = tokens / mesh.cp * working_bytes(model, mesh, dtype)
    return weights + working <= hardware.memory * USABLE


def narrowest_mesh(
    model: ModelDefinition,
    devices: int,
    fits: Callable[[MeshShape, int], bool],
    longest: int,
    tokens: int,
    least: int = 1,
) -> MeshShape:
    """Return the least `cp` for the longest text, and then the least `fsdp` that fits `tokens`.

    `fits` says whether a mesh has room for a data shard of so many tokens. Weights are split over
    a multiple of `least` devices. If nothing fits, this is the mesh that comes closest.
    """
    sizes = [cp for cp in cp_sizes(model.spec.tp_sizes, tp=1) if devices % cp == 0]
    widest = [MeshShape(fsdp=devices // cp, cp=cp) for cp in sizes]
    cp = 1
    if fits(widest[0], 0):  # Or the weights are too many, whatever the text.
        cp = next((mesh.cp for mesh in widest if fits(mesh, longest)), sizes[-1])
    meshes = MeshShape.spreading(devices, least, cp)
    return next((mesh for mesh in meshes if fits(mesh, max(longest, tokens))), meshes[-1])
