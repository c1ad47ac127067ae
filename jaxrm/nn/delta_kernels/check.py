"""Compare the delta rule's kernels with the portable rule, on random trees and on a real device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrm.forest.trees import merge
from jaxrm.nn.ancestors import parents_of
from jaxrm.nn.check import Comparison, Results, compare
from jaxrm.nn.delta_kernels.rule import fused_delta_rule
from jaxrm.nn.delta_rule import tree_delta_rule
from jaxrm.parallel.programs import program

_KEY_HEADS = 2
_LONGEST_RUNS = 150, 6
"""The longest branch of each row. One has long branches, and the other many in each chunk."""
_GPU_LENGTH, _GPU_COPIES = 1000, 64
"""At these sizes, even the kernels that go through chunks in order fill an H100 several times."""
_RESULTS = "values", "dq", "dk", "dv", "dlog_decay", "dbeta"


@functools.cache
def compare_with_portable_rule(
    device: jax.Device, dtype: np.dtype, *, key_dim: int, value_dim: int, group: int
) -> Comparison:
    """Compare both passes of the kernels in `dtype` with the portable rule in float32.

    `group` is the number of heads for each key head.
    """
    length, copies = (150, 1) if device.platform == "cpu" else (_GPU_LENGTH, _GPU_COPIES)
    rng = np.random.default_rng(0)
    batch_shape = len(_LONGEST_RUNS), length
    heads = _KEY_HEADS * group
    qk = rng.normal(0.5, 1, (2, *batch_shape, _KEY_HEADS, key_dim))  # Real keys overlap too.
    qk /= np.linalg.norm(qk, axis=-1, keepdims=True)
    v, d_out = rng.normal(size=(2, *batch_shape, heads, value_dim))
    log_decay, beta = rng.random((2, *batch_shape, heads), np.float32)
    log_decay *= -np.logspace(-3, 0, heads, dtype=np.float32)
    trees = np.stack([_random_row(rng, length, run) for run in _LONGEST_RUNS], axis=1)

    def runner(
        rule: Callable[..., jax.Array], compute_type: np.dtype, copies: int
    ) -> Callable[[], Results]:
        def both_passes(*rows: jax.Array) -> Results:
            d_out, *inputs, positions, subtree_end = (jnp.concatenate([x] * copies) for x in rows)
            parents = parents_of(positions, subtree_end)
            out, pull_back = jax.vjp(lambda *args: rule(*args, parents, subtree_end), *inputs)
            return dict(zip(_RESULTS, (out, *pull_back(d_out)), strict=True))

        compiled = program(both_passes, Mesh(np.array([device]), "one"), P(), P(), compute_type)
        matrices = (x.astype(dtype).astype(compute_type) for x in (d_out, *qk, v))
        return functools.partial(compiled, *matrices, log_decay, beta, *trees)

    expected = runner(lambda *args: tree_delta_rule(*args)[0], np.dtype("float32"), 1)()
    return compare(runner(fused_delta_rule, dtype, copies), expected, dtype)


def _random_row(rng: np.random.Generator, length: int, longest_run: int) -> np.ndarray:
    """Return the positions and subtree ends of texts that branch off earlier ones at random."""
    texts, size = [np.empty(0, np.int32)], 0
    while size < length:
        old = texts[rng.integers(len(texts))]
        run = int(rng.integers(1, longest_run + 1))
        shared = rng.choice([0, int(rng.integers(len(old) + 1)), len(old)], p=[0.05, 0.45, 0.5])
        texts.append(np.append(old[:shared], np.full(run, len(texts), np.int32)))
        size += run
    forest = merge(texts[1:])
    return np.stack([forest.positions[:length], np.minimum(forest.subtree_end[:length], length)])
