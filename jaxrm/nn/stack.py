"""Run a stack of identical layers, keeping only some of their results for the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxrm.nn.attention import AttentionPath
from jaxrm.nn.fused import MAX_ROW_LENGTH

Remat = Literal["projections", "attention", "full"]
"""What a layer keeps besides its input, from fastest to leanest.

`projections` keeps the results of its matrix products and of attention, `attention` keeps only
the latter, and `full` keeps nothing. None of them keeps a gathered weight.
"""

_KEPT = {"projections": ("projection", "attention"), "attention": ("attention",), "full": ()}


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a model is computed. Only `dtype` changes its results by more than rounding."""

    dtype: np.dtype
    short_rows: AttentionPath = "portable"
    """For rows of up to `MAX_ROW_LENGTH` slots."""
    long_rows: AttentionPath = "portable"
    remat: Remat = "full"

    def attention_path(self, row_length: int) -> AttentionPath:
        return self.short_rows if row_length <= MAX_ROW_LENGTH else self.long_rows


def run_stack(
    layer: Callable[[jax.Array, Any], jax.Array], x: jax.Array, stacked: Any, execution: Execution
) -> jax.Array:
    """Apply `layer(x, one)` for each `one` along the leading axis of the tree `stacked`."""
    layer = jax.checkpoint(layer, policy=_policy(execution.remat), prevent_cse=False)
    return lax.scan(lambda x, one: (layer(x, one), None), x, stacked)[0]


def _policy(remat: Remat) -> Callable[..., bool]:
    named = jax.checkpoint_policies.save_only_these_names(*_KEPT[remat])

    def keep(primitive: Any, *args: Any, **params: Any) -> bool:
        # cuDNN's softmax statistics arise inside JAX, where they can't be given a name.
        if primitive.name.startswith("dot_product_attention_fwd"):
            return "attention" in _KEPT[remat]
        return named(primitive, *args, **params)

    return keep
