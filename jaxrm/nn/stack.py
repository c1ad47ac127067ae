"""Scan over layers, keeping only some of their results for the backward pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxrm.nn.attention import AttentionPath, Needs
from jaxrm.nn.attention.cudnn import MAX_ROW_LENGTH

Remat = Literal["projections", "attention", "full"]
"""What a layer keeps besides its input, from fastest to leanest.

`projections` keeps the results of its matrix products and of attention, `attention` keeps only
the latter, and `full` keeps nothing. None of them keeps a gathered weight, and all keep a router's
choices.
"""

_KEPT = {"projections": ("projection", "attention"), "attention": ("attention",), "full": ()}


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a model is computed. Only `dtype` changes its results by more than rounding."""

    dtype: np.dtype
    attention: AttentionPath = "portable"
    remat: Remat = "full"
    detours: tuple[tuple[Needs, AttentionPath], ...] = ()
    """Each kind of layer that `attention` can't take, with the path that takes it."""
    grouped_experts: bool = False
    """Whether experts are computed by the grouped GEMM, and not by the portable loop."""
    unrolled: bool = False
    """Whether each layer is compiled by itself, which spares the copies that a scan makes."""

    def attention_path(self, row_length: int, needs: Needs | None = None) -> AttentionPath:
        """For a layer with those `needs`. Without them, for the layers that take no detour."""
        path = next((path for kind, path in self.detours if kind == needs), self.attention)
        return "portable" if path == "cudnn" and row_length > MAX_ROW_LENGTH else path


def repeating_patterns(layers: Sequence[object]) -> list[range]:
    """Cut layers into runs that each repeat a pattern, so that the fewest are compiled.

    A run is a range whose step is the length of its pattern.
    """
    best: dict[int, list[range]] = {len(layers): []}
    for start in reversed(range(len(layers))):
        choices = []
        for period in range(1, len(layers) - start + 1):
            pattern, stop = layers[start : start + period], start
            while layers[stop : stop + period] == pattern:
                stop += period
                choices.append([range(start, stop, period), *best[stop]])
        best[start] = min(choices, key=lambda runs: (sum(run.step for run in runs), len(runs)))
    return best[0]


def run_stack(
    layer: Callable[[jax.Array, Any, Any], tuple[jax.Array, Any]],
    x: jax.Array,
    pattern: Sequence[Any],
    inputs: Sequence[Any],
    execution: Execution,
) -> tuple[jax.Array, list[Any]]:
    """Scan along the leading axis of the weights in `pattern`, applying `layer` to each in turn.

    Each has an entry of `inputs`, which is scanned too. Also returns the second results of `layer`,
    stacked for each place in the pattern.
    """
    layer = jax.checkpoint(layer, policy=_policy(execution.remat), prevent_cse=len(pattern) > 1)

    def turn(x: jax.Array, ones: tuple[Any, Any]) -> tuple[jax.Array, list[Any]]:
        results = []
        for weights, own in zip(*ones, strict=True):
            x, result = layer(x, weights, own)
            results.append(result)
        return x, results

    # All weights come first. JAX's transpose of a scan mixes up its operands if one whose gradient
    # is added in place, as a weight's is, follows one whose gradient is a value.
    with jax.named_scope("layers"):
        return lax.scan(turn, x, (pattern, inputs), unroll=execution.unrolled)


def _policy(remat: Remat) -> Callable[..., bool]:
    named = jax.checkpoint_policies.save_only_these_names("choices", *_KEPT[remat])

    def keep(primitive: Any, *args: Any, **params: Any) -> bool:
        # cuDNN's softmax statistics arise inside JAX, where they can't be given a name.
        if primitive.name.startswith("dot_product_attention_fwd"):
            return "attention" in _KEPT[remat]
        return named(primitive, *args, **params)

    return keep
