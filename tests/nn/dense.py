"""Random forests, and dense attention with a mask built by walking up each tree."""

import jax
import jax.numpy as jnp
import numpy as np

SCALE = 0.3


def random_forest(rng, rows, length):
    """Depth-first rows: mostly chains, with some branches, new trees and trailing padding."""
    parents = np.full((rows, length), -1)
    positions = np.zeros((rows, length), np.int32)
    subtree_end = np.zeros((rows, length), np.int32)
    for row in range(rows):
        path = []
        for node in range(length):
            draw = rng.random()
            if draw < 1.5 / length or node >= length - 3:
                path = []
            elif draw < 8 / length:
                path = path[: rng.integers(len(path) + 1)]
            parents[row, node] = path[-1] if path else -1
            positions[row, node] = len(path)
            path.append(node)
            subtree_end[row, path] = node + 1
    return parents, positions, subtree_end


def ancestor_mask(parents, window):
    rows, length = parents.shape
    mask = np.zeros((rows, length, length), bool)
    for row, node in np.ndindex(rows, length):
        key = node
        for _ in range(window or length):
            mask[row, node, key] = True
            key = parents[row, key]
            if key < 0:
                break
    return mask


def dense_attention(q, k, v, mask, soft_cap=None, sinks=None):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("rqhd,rkhd->rhqk", q, k) * SCALE
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    logits = jnp.where(mask[:, None], logits, -jnp.inf)
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:-1], 1))
        logits = jnp.concatenate([logits, column], -1)
    weights = jax.nn.softmax(logits)[..., : k.shape[1]]
    return jnp.einsum("rhqk,rkhd->rqhd", weights, v)


def random_inputs(rng, rows, length, heads=4, kv_heads=2, head_dim=8):
    """Queries, keys, values and a cotangent."""
    shapes = [(rows, length, count, head_dim) for count in (heads, kv_heads, kv_heads, heads)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def value_and_gradients(attend, inputs):
    @jax.jit
    def run(q, k, v, cotangent, *sinks):
        def with_sinks(q, k, v, sinks):
            return attend(q, k, v, sinks=sinks)

        out, pull_back = jax.vjp(with_sinks if sinks else attend, q, k, v, *sinks)
        return out, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        return run(*inputs)


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, atol=tolerance, rtol=tolerance)
