"""Define the softmax, padding and custom gradient that the Triton and Mosaic kernels share.

As in FlashAttention, each backend has three kernels: the forward pass, `dq`, and `dk` with `dv`. A
program **holds** one block of a row, and **streams** past it the blocks that the mask joins to it:
keys past queries in the first two kernels, and queries past keys in the third. So no two programs
write to one place, and no result depends on their order.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.nn.attention.portable import apply_sinks
from jaxrm.nn.attention.visits import Trees

INITIAL_MAX = -1e30
"""The running maximum's start. It is finite, as a query may see nothing in its first blocks."""

Queries = Float[Array, "rows length heads head_dim"]
Keys = Float[Array, "rows length kv_heads head_dim"]
PerQuery = Float[Array, "rows heads length"]


class Softmax(NamedTuple):
    """A logit is a score times `unit`, which is applied after the maximum is subtracted.

    The difference is then exact, even where logits reach 100,000, as Pythia's do.
    """

    scale: float
    soft_cap: float | None

    @property
    def unit(self) -> float:
        """Return the logit that a score of 1 stands for."""
        return self.soft_cap or self.scale

    def scores(self, qk: Array) -> Array:
        """Return the scores for the dot products `qk`, which differ only under a soft cap."""
        if self.soft_cap is None:
            return qk
        return jnp.tanh(qk * (self.scale / self.soft_cap))

    def exp(self, shifted_scores: Array) -> Array:
        """Return the exponential of the logits, from scores less their maximum."""
        return jnp.exp2(shifted_scores * (self.unit * math.log2(math.e)))

    def d_qk(self, d_logits: Array, scores: Array) -> Array:
        """Return the gradient of the dot products, from that of the logits."""
        d_qk = d_logits * self.scale
        return d_qk if self.soft_cap is None else d_qk * (1 - scores * scores)


class RowStats(NamedTuple):
    """These are the softmax statistics that the backward pass needs for each query."""

    row_max: PerQuery
    """Its largest score. As in the portable backend, the log-sum-exp is kept as two terms."""
    inv_sum: PerQuery
    """The reciprocal of the sum of its exponentials, after subtracting `row_max`."""
    delta: PerQuery
    """FlashAttention's `D`, which is `sum(d_out * out)`, less the log-sum-exp's cotangent."""


class Kernels(NamedTuple):
    """These are one backend's kernels, which `attend` joins into a differentiable function."""

    sizes: Callable[[int, np.dtype], tuple[int, int]]
    """Returns the multiple that rows are padded to and the padded head size, for a head and type.
    """
    forward: Callable[[Queries, Keys, Keys, Trees, Softmax], tuple[Queries, PerQuery, PerQuery]]
    """Returns the output, `row_max` and `inv_sum`."""
    backward: Callable[
        [Queries, Keys, Keys, Trees, Softmax, Queries, RowStats], tuple[Queries, Keys, Keys]
    ]

    def attend(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        positions: Int[Array, "rows length"],
        subtree_end: Int[Array, "rows length"],
        *,
        scale: float,
        window: Int[Array, ""] | None,
        soft_cap: float | None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Queries:
        """Attend from each token to its ancestors, with logits and softmax in float32.

        What the backward pass needs of the forward pass is named "attention", for remat policies.
        """
        _, length, _, head_dim = q.shape
        block, width = self.sizes(head_dim, q.dtype)
        window = None if window is None else jnp.reshape(window, 1)
        trees = Trees(positions, subtree_end, window).padded(block)
        padding = (0, 0), (0, -length % block), (0, 0), (0, width - head_dim)
        padded = (jnp.pad(x.astype(q.dtype), padding) for x in (q, k, v))
        out, lse = _attend(*padded, trees, Softmax(scale, soft_cap), self)
        if sinks is not None:
            out = apply_sinks(out, lse.mT, sinks)
        return out[:, :length, :, :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax, kernels: Kernels
) -> tuple[Queries, PerQuery]:
    """Return the output and the log-sum-exp of each query's logits."""
    return _forward(q, k, v, trees, softmax, kernels)[0]


Residuals = tuple[Queries, Keys, Keys, Trees, Queries, PerQuery, PerQuery]


def _forward(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax, kernels: Kernels
) -> tuple[tuple[Queries, PerQuery], Residuals]:
    results = kernels.forward(q, k, v, trees, softmax)
    out, row_max, inv_sum = (checkpoint_name(x, "attention") for x in results)
    return (out, row_max * softmax.unit - jnp.log(inv_sum)), (q, k, v, trees, out, row_max, inv_sum)


def _backward(
    softmax: Softmax, kernels: Kernels, residuals: Residuals, cotangents: tuple[Queries, PerQuery]
) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, trees, out, row_max, inv_sum = residuals
    d_out, d_lse = cotangents
    delta = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1).mT - d_lse
    return *kernels.backward(
        q, k, v, trees, softmax, d_out, RowStats(row_max, inv_sum, delta)
    ), None


_attend.defvjp(_forward, _backward)
