"""Experts by tokamax's grouped matrix product, which reads each one's weights where they lie.

The choices are sorted by expert, and each is a row. `experts.py` is the portable way to the same
result.
"""

import importlib.util
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.nn.linear import Linear
from jaxrm.parallel.placement import row_major
from jaxrm.parallel.runtime import Hardware

TILE = 128
"""Every side of a product is padded to a multiple of this, so no tile hangs over an edge."""


def why_not_grouped(hardware: Hardware, dtype: np.dtype, trains: bool) -> str:
    """Empty if the product can serve. `trains` says whether any weight of an expert does."""
    if not 8 <= hardware.capability < 11:
        return "the grouped product needs an Ampere, Hopper or Blackwell GPU"
    if dtype.itemsize != 2:
        return f"the grouped product does not compute in {dtype.name}"
    if trains and not 9 <= hardware.capability < 10:
        return "the grouped product has its weights' gradient only on Hopper"
    if importlib.util.find_spec("tokamax") is None:
        return "tokamax is not installed (it needs Python 3.12, and comes with jaxrm[cuda12])"
    return ""


def ragged_dot(rows: Array, kernels: Array, sizes: Array) -> Array:
    import tokamax

    logging.getLogger("absl").addFilter(_is_no_cache_miss)
    return tokamax.ragged_dot(rows, kernels, sizes, implementation="mosaic")


def _is_no_cache_miss(record: logging.LogRecord) -> bool:
    """Tokamax warns at length of each shape for which it takes its default tiles."""
    return not str(record.msg).startswith("Autotuning cache miss")


class Groups(NamedTuple):
    """The rows of each expert, one group after another.

    The product leaves a row of no group unwritten. So a choice that names no expert is a row of
    the last one, with no share.
    """

    places: Int[Array, "tokens chosen"]
    """Each choice's row."""
    choices: Int[Array, " rows"]
    """The inverse: each row's place among all choices."""
    experts: Int[Array, " rows"]
    """A number past the last expert names none."""
    sizes: Int[Array, " experts"]

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int) -> "Groups":
        rows = jnp.arange(chosen.size)
        in_order, choices = lax.sort_key_val(chosen.ravel(), rows)
        places = jnp.zeros_like(rows).at[choices].set(rows, unique_indices=True)
        sizes = jnp.bincount(jnp.minimum(in_order, experts - 1), length=experts)
        groups = cls(places.reshape(chosen.shape), choices, in_order, sizes)
        return jax.tree.map(lambda a: checkpoint_name(a, "projection"), groups)

    def spread(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "rows hidden"]:
        return _spread(x, self)

    def collected(self, rows: Float[Array, "rows hidden"]) -> Float[Array, "tokens hidden"]:
        """The sum of each token's rows, in an order that is always the same."""
        return _collect(rows, self)

    def shares(self, of_choices: Float[Array, "tokens chosen"]) -> Float[Array, " rows"]:
        shares = of_choices.ravel().at[self.choices].get(unique_indices=True)
        return jnp.where(self.experts < len(self.sizes), shares, 0)

    def project(self, linear: Linear, x: Float[Array, "rows inputs"]) -> Array:
        """As `linear(x)`, where each of its weights has a leading axis over the experts."""
        y = self._product(x, jax.vmap(lambda kernel: kernel.gathered(x.dtype))(linear.kernel))
        for term in (linear.adapter, linear.lora):
            if term is not None:
                narrow = checkpoint_name(self._product(x, term.a.local(x.dtype)), "projection")
                narrow *= self._for_rows(term.scale.local(jnp.float32))
                y += self._product(narrow.astype(x.dtype), term.b.local(x.dtype))
        if linear.bias is not None:
            y += self._for_rows(linear.bias.local(jnp.float32)).astype(y.dtype)
        return y

    def _for_rows(self, of_experts: Array) -> Array:
        return of_experts.at[self.experts].get(mode="clip", indices_are_sorted=True)

    def _product(self, x: Array, kernels: Float[Array, "experts outputs inputs"]) -> Array:
        rows, outputs = len(x), kernels.shape[1]
        sizes = self.sizes.at[-1].add(-rows % TILE)
        # Left free, a GPU's compiler keeps a transposed copy of all the layers' experts.
        kernels = _in_tiles(row_major(kernels))
        return ragged_dot(_in_tiles(x), kernels.mT, sizes)[:rows, :outputs]


def _in_tiles(matrices: Array) -> Array:
    padding = [(0, -size % TILE) for size in matrices.shape[-2:]]
    return jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + padding)


# Each of these two is the other's transpose, so that no gradient is scattered.
@jax.custom_vjp
def _spread(x: Array, groups: Groups) -> Array:
    return x.at[groups.choices // groups.places.shape[1]].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: Array, groups: Groups) -> Array:
    own = rows.at[groups.places].get(mode="promise_in_bounds")
    return own.astype(jnp.float32).sum(1).astype(rows.dtype)


_spread.defvjp(
    lambda x, groups: (_spread(x, groups), groups),
    lambda groups, cotangent: (_collect(cotangent, groups), None),
)
_collect.defvjp(
    lambda rows, groups: (_collect(rows, groups), groups),
    lambda groups, cotangent: (_spread(cotangent, groups), None),
)
