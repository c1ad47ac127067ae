"""What the Triton and the Mosaic kernels share: their softmax, their padding and their gradient.

Each back end has three kernels: the forward pass, the queries' gradient, and the rest. A program
holds one block of a row, and streams past it the blocks that meet it: keys past queries in the
first two kernels, and queries past keys in the third. So no two programs write to one place, and
no result depends on their order.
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

from jaxrm.nn.attention.portable import drain
from jaxrm.nn.attention.visits import Trees

NO_PEAK = -1e30
"""Finite, because a query may see nothing in the first blocks that it visits."""

Queries = Float[Array, "rows length heads head_dim"]
Keys = Float[Array, "rows length kv_heads head_dim"]
PerQuery = Float[Array, "rows heads length"]


class Softmax(NamedTuple):
    """A logit is a score times a constant, which is applied after the peak is taken off.

    The difference is then exact, even where logits reach 100,000, as pythia's do.
    """

    scale: float
    soft_cap: float | None

    @property
    def unit(self) -> float:
        """The logit of a score of 1."""
        return self.soft_cap or self.scale

    def scores(self, products: Array) -> Array:
        if self.soft_cap is None:
            return products
        return jnp.tanh(products * (self.scale / self.soft_cap))

    def exp(self, below_peak: Array) -> Array:
        return jnp.exp2(below_peak * (self.unit * math.log2(math.e)))

    def d_products(self, d_logits: Array, scores: Array) -> Array:
        d_products = d_logits * self.scale
        return d_products if self.soft_cap is None else d_products * (1 - scores * scores)


class RowStats(NamedTuple):
    """What the backward pass needs to know of each query."""

    peak: PerQuery
    """Its largest score. As on the portable path, the log-sum-exp is kept as two terms."""
    norm: PerQuery
    """1 / the sum of its exponentials below the peak."""
    mean: PerQuery
    """What is taken off each weight's cotangent."""


class Kernels(NamedTuple):
    """One back end."""

    sizes: Callable[[int, np.dtype], tuple[int, int]]
    """For a head size and a type: the multiple that rows are padded to, and the padded head."""
    forward: Callable[[Queries, Keys, Keys, Trees, Softmax], tuple[Queries, PerQuery, PerQuery]]
    """Gives the result, the peaks and the norms."""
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
        room = (0, 0), (0, -length % block), (0, 0), (0, width - head_dim)
        padded = (jnp.pad(x.astype(q.dtype), room) for x in (q, k, v))
        out, log_sum = _attend(*padded, trees, Softmax(scale, soft_cap), self)
        if sinks is not None:
            out = drain(out, log_sum.mT, sinks)
        return out[:, :length, :, :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax, kernels: Kernels
) -> tuple[Queries, PerQuery]:
    """Also gives the log-sum-exp of each query's logits."""
    return _forward(q, k, v, trees, softmax, kernels)[0]


Residuals = tuple[Queries, Keys, Keys, Trees, Queries, PerQuery, PerQuery]


def _forward(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax, kernels: Kernels
) -> tuple[tuple[Queries, PerQuery], Residuals]:
    results = kernels.forward(q, k, v, trees, softmax)
    out, peak, norm = (checkpoint_name(x, "attention") for x in results)
    return (out, peak * softmax.unit - jnp.log(norm)), (q, k, v, trees, out, peak, norm)


def _backward(
    softmax: Softmax, kernels: Kernels, residuals: Residuals, cotangents: tuple[Queries, PerQuery]
) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, trees, out, peak, norm = residuals
    d_out, d_log_sum = cotangents
    mean = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1).mT - d_log_sum
    return *kernels.backward(q, k, v, trees, softmax, d_out, RowStats(peak, norm, mean)), None


_attend.defvjp(_forward, _backward)
