"""Compute a language model's embedding look-up, logits and losses with a sharded vocabulary.

The table is split by rows over `tp`, and by columns over `fsdp` and `cp`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrm.nn.linear.matmul import project
from jaxrm.nn.repeats import taken_at
from jaxrm.nn.weight import Weight
from jaxrm.parallel.sharding import HEAD_AXES, WEIGHT_AXES

CHUNK = 512
"""The most read-outs whose logits a device holds at once."""


def look_up(
    table: Weight, ids: Int[Array, "rows length"], dtype: DTypeLike
) -> Float[Array, "rows length hidden"]:
    """Embed `ids` without gathering the table: ids go to its shards, and vectors come back."""
    shard = table.get_value()
    ids = lax.all_gather(ids, WEIGHT_AXES, tiled=True)
    if HEAD_AXES in table.param_spec.mesh_axes:
        ids -= lax.axis_index(HEAD_AXES) * len(shard)
    is_local = (ids >= 0) & (ids < len(shard))
    vectors = taken_at(jnp.take(shard, ids, axis=0, mode="clip"), ids)
    vectors = jnp.where(is_local[..., None], vectors, 0)
    vectors = lax.all_to_all(vectors.astype(dtype), WEIGHT_AXES, 0, 2, tiled=True)
    vectors = vectors[..., : table.param_spec.shape[1]]
    return lax.psum(vectors, HEAD_AXES) if HEAD_AXES in table.param_spec.mesh_axes else vectors


class OutputTable(NamedTuple):
    """This is the LM head's matrix, of which a device along `tp` holds some rows."""

    shard: Float[Array, "vocab hidden"]
    size: int
    """The size of the whole vocabulary, without padding."""
    soft_cap: float | None
    scale: float = 1.0

    @property
    def ids(self) -> Int[Array, " vocab"]:
        """Return the token ids of this device's rows."""
        return jnp.arange(len(self.shard)) + lax.axis_index(HEAD_AXES) * len(self.shard)

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        """Return this device's logits, in float32. Rows that pad the table get -inf."""
        logits = scaled_logits(project(hidden, self.shard, jnp.float32), self.scale, self.soft_cap)
        if len(self.shard) * lax.axis_size(HEAD_AXES) == self.size:
            return logits
        return jnp.where(self.ids < self.size, logits, -jnp.inf)


def scaled_logits(products: Array, scale: float, soft_cap: float | None) -> Array:
    """Return the logits, from the products of hidden states with rows of the LM head."""
    logits = products * scale
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def log_normalizer(logits: Float[Array, "... vocab"]) -> Float[Array, "..."]:
    """Return the log-sum-exp over the whole vocabulary."""
    top = lax.pmax(lax.stop_gradient(logits).max(-1), HEAD_AXES)
    return top + jnp.log(lax.psum(jnp.exp(logits - top[..., None]).sum(-1), HEAD_AXES))


def likeliest(logits: Float[Array, "... vocab"]) -> Int[Array, "..."]:
    """Return the argmax over the whole vocabulary. The lowest id wins a tie."""
    logits = lax.stop_gradient(logits)
    top = logits.max(-1)
    ids = logits.argmax(-1) + lax.axis_index(HEAD_AXES) * logits.shape[-1]
    winners = jnp.where(top == lax.pmax(top, HEAD_AXES), ids, jnp.iinfo(ids.dtype).max)
    return lax.pmin(winners, HEAD_AXES)


def cross_entropy(
    hidden: Float[Array, "rows reads hidden"],
    targets: Int[Array, "rows reads"],
    used: Bool[Array, "rows reads"],
    table: OutputTable,
) -> tuple[Float[Array, "rows reads"], Int[Array, "rows reads"]]:
    """Return each target's negative log-likelihood, and the likeliest token in its place."""

    def compute(hidden: Array, targets: Array) -> tuple[Array, Array]:
        logits = table.logits(hidden)
        hit = table.ids == targets[:, None]
        picked = lax.psum(jnp.where(hit, logits, 0).sum(-1), HEAD_AXES)
        return log_normalizer(logits) - picked, likeliest(logits)

    return _in_chunks(compute, used, hidden, targets)


def divergence(
    hidden: Float[Array, "rows reads hidden"],
    reference: Float[Array, "rows reads hidden"],
    used: Bool[Array, "rows reads"],
    table: OutputTable,
) -> Float[Array, "rows reads"]:
    """Return KL(p || q) of the next token, where `reference` gives p and `hidden` gives q."""

    def log_probabilities(states: Array) -> Array:
        logits = table.logits(states)
        return logits - log_normalizer(logits)[:, None]

    def compute(hidden: Array, reference: Array) -> Array:
        q, p = log_probabilities(hidden), log_probabilities(reference)
        gap = jnp.where(table.ids < table.size, p - q, 0)
        return lax.psum((lax.stop_gradient(jnp.exp(p)) * gap).sum(-1), HEAD_AXES)

    return _in_chunks(compute, used, hidden, lax.stop_gradient(reference))


def _in_chunks(compute: Callable[..., Any], used: Bool[Array, "rows reads"], *inputs: Array) -> Any:
    """Apply `compute` to chunks of read-outs, so that neither pass holds all logits at once.

    A chunk in which nothing is `used` is skipped, and gives zeros.
    """

    def skip(*chunk: Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *chunk))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_chunk(chunk: tuple[Array, ...]) -> Any:
        return lax.cond(chunk[0].any(), compute, skip, *chunk[1:])

    rows, reads = used.shape
    count = -(-reads // CHUNK)

    def cut(a: Array) -> Array:
        padding = [(0, 0)] * a.ndim
        padding[1] = (0, -reads % count)
        return jnp.pad(a, padding).reshape(rows * count, -1, *a.shape[2:])

    results = lax.map(one_chunk, tuple(map(cut, (used, *inputs))))
    return jax.tree.map(lambda a: a.reshape(rows, -1)[:, :reads], results)
