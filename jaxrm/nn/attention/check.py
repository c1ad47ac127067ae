"""Compare a fast attention backend with the portable one, on random trees and a real device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxrm.nn.attention import BackendName, tree_attention
from jaxrm.nn.check import Comparison, Results, compare
from jaxrm.parallel.programs import program

_LENGTH, _KV_HEADS = 384, 2
_ROWS = (((200, (70, 41)), (9, (30, 5, 17))), ((33, (150, 2, 90)), (80, ())))
"""The trees of two rows, as the lengths of a trunk and of its branches. Padding follows them."""
GPU_STRETCH, GPU_COPIES = 5, 16
"""On a GPU the trees are this much longer, and the kernel gets this many copies of the rows.

Its smallest grid then has 1,920 programs of 64 tokens, for an H100's 132 SMs.
"""


@functools.cache
def compare_with_portable(
    backend: BackendName,
    device: jax.Device,
    dtype: DTypeLike,
    *,
    head_dim: int = 64,
    group: int = 2,
    windowed: bool = True,
    soft_cap: float | None = None,
    sinks: bool = False,
) -> Comparison:
    """Compare both passes of the backend `backend` in `dtype` with the portable one in float32.

    `group` is the number of query heads for each KV head.
    """
    dtype = jnp.dtype(dtype)
    rng = np.random.default_rng(0)
    stretch, copies = (1, 1) if device.platform == "cpu" else (GPU_STRETCH, GPU_COPIES)
    length = stretch * _LENGTH
    shapes = [(len(_ROWS), length, _KV_HEADS * count, head_dim) for count in (group, 1, 1, group)]
    inputs = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    window = np.int32(length // 2) if windowed else None
    # The sinks are about as large as a log-sum-exp, so that they take a good share of each softmax.
    sink_logits = np.linspace(2, 5, _KV_HEADS * group, dtype=np.float32) if sinks else None

    def runner(backend: BackendName, dtype: np.dtype, copies: int) -> Callable[[], Results]:
        def both_passes(rows: list[jax.Array], window: jax.Array | None) -> Results:
            *qkv, d_out, positions, subtree_end = (jnp.concatenate([x] * copies) for x in rows)
            attend = functools.partial(
                tree_attention,
                positions=positions,
                subtree_end=subtree_end,
                scale=head_dim**-0.5,
                window=window,
                soft_cap=soft_cap,
                sinks=None if sink_logits is None else jnp.asarray(sink_logits),
                backend=backend,
            )
            out, pull_back = jax.vjp(attend, *qkv)
            return dict(zip(("values", "dq", "dk", "dv"), (out, *pull_back(d_out)), strict=True))

        compiled = program(both_passes, Mesh(np.array([device]), "one"), P(), P(), dtype)
        rows = [*(x.astype(dtype) for x in inputs), *_trees(stretch)]
        return functools.partial(compiled, rows, window)

    expected = runner("portable", np.dtype("float32"), 1)()
    # cuDNN adds the queries' gradient up with atomics.
    may_vary = "dq" if backend == "cudnn" else ""
    return compare(runner(backend, dtype, copies), expected, dtype, may_vary)


def _trees(stretch: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and subtree ends of `_ROWS`, with all lengths times `stretch`."""
    positions = np.zeros((len(_ROWS), stretch * _LENGTH), np.int32)
    subtree_end = positions + np.arange(1, stretch * _LENGTH + 1, dtype=np.int32)
    for row, trees in enumerate(_ROWS):
        start = 0
        for trunk, branches in trees:
            chains = [(0, trunk, trunk + sum(branches)), *((trunk, n, n) for n in branches)]
            for depth, count, reach in stretch * np.array(chains):
                positions[row, start : start + count] = depth + np.arange(count)
                subtree_end[row, start : start + count] = start + reach
                start += count
    return positions, subtree_end
