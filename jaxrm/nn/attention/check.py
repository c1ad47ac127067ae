"""Compare a fast attention path with the portable one, on small trees and on a real device."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxrm.nn.attention import AttentionPath, tree_attention
from jaxrm.parallel.programs import program

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
"""Several times what rounding to the type explains. TF32 in place of float32 is beyond it."""

_LENGTH = 384
_ROWS = (((200, (70, 41)), (9, (30, 5, 17))), ((33, (150, 2, 90)), (80, ())))
"""The trees of two rows, as the lengths of a trunk and of its branches. Padding follows them."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    errors: dict[str, float]
    """Of the values and the gradients: the norm of the difference over the portable one's."""
    tolerance: float
    failure: str | None = None
    """Why the path did not compile or run. There are no `errors` then."""

    @property
    def ok(self) -> bool:
        return not self.failure and all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        found = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        return self.failure or f"relative errors: {found}; the limit is {self.tolerance:.0e}"


@functools.cache
def compare_with_portable(
    path: AttentionPath,
    device: jax.Device,
    dtype: DTypeLike,
    *,
    head_dim: int = 64,
    group: int = 2,
    windowed: bool = True,
    soft_cap: float | None = None,
    sinks: bool = False,
) -> Comparison:
    """`path` in `dtype` against the portable path in float32, with `group` heads to a KV head."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    shapes = [(len(_ROWS), _LENGTH, 2 * count, head_dim) for count in (group, 1, 1, group)]
    inputs = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    window = np.int32(_LENGTH // 2) if windowed else None
    # About the size of a log-sum-exp, so that they take a good share of each softmax.
    sink_logits = np.linspace(2, 5, 2 * group, dtype=np.float32) if sinks else None

    def run(path: AttentionPath, dtype: DTypeLike) -> dict[str, jax.Array]:
        def both_passes(inputs: list[jax.Array], trees: tuple, window: jax.Array | None) -> tuple:
            def attend(*qkv: jax.Array) -> jax.Array:
                return tree_attention(
                    *qkv,
                    *trees,
                    scale=head_dim**-0.5,
                    window=window,
                    soft_cap=soft_cap,
                    sinks=None if sink_logits is None else jnp.asarray(sink_logits),
                    path=path,
                )

            out, pull_back = jax.vjp(attend, *inputs[:3])
            return out, *pull_back(inputs[3])

        compiled = program(both_passes, Mesh(np.array([device]), "one"), P(), P(), np.dtype(dtype))
        results = compiled([x.astype(dtype) for x in inputs], _trees(), window)
        return dict(zip(("values", "dq", "dk", "dv"), results, strict=True))

    return compare(lambda: run(path, dtype), run("portable", jnp.float32), dtype)


def compare(
    fast: Callable[[], Mapping[str, jax.Array]], expected: Mapping[str, jax.Array], dtype: np.dtype
) -> Comparison:
    """Runs a path that computes in `dtype`."""
    tolerance = TOLERANCES[dtype.name]
    try:
        found = jax.device_get(fast())
    except Exception as error:  # JAX, XLA, Triton and cuDNN each refuse in their own way.
        reason = str(error).strip().partition("\n")[0][:300]
        return Comparison({}, tolerance, f"{type(error).__name__}: {reason}")
    errors = {}
    for name in expected:
        ours, theirs = (np.asarray(x[name]).astype(np.float64) for x in (found, expected))
        errors[name] = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return Comparison(errors, tolerance)


def _trees() -> tuple[np.ndarray, np.ndarray]:
    positions = np.zeros((len(_ROWS), _LENGTH), np.int32)
    subtree_end = positions + np.arange(1, _LENGTH + 1, dtype=np.int32)
    for row, trees in enumerate(_ROWS):
        at = 0
        for trunk, branches in trees:
            chains = [(0, trunk, trunk + sum(branches)), *((trunk, n, n) for n in branches)]
            for depth, count, reach in chains:
                positions[row, at : at + count] = depth + np.arange(count)
                subtree_end[row, at : at + count] = at + reach
                at += count
    return positions, subtree_end
