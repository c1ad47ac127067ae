"""Blockwise attention against dense attention with a mask built by walking up each tree."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxrm.nn.attention import portable
from jaxrm.nn.attention.portable import visible
from tests.nn.dense import (
    SCALE,
    ancestor_mask,
    assert_all_close,
    dense_attention,
    random_forest,
    random_inputs,
    value_and_gradients,
)


def tree_attention(q, k, v, positions, subtree_end, window=None, soft_cap=None):
    window = None if window is None else jnp.int32(window)
    return portable.attend(
        q, k, v, positions, subtree_end, scale=SCALE, window=window, soft_cap=soft_cap
    )


@pytest.mark.parametrize(
    ("rows", "length", "kv_heads", "window", "soft_cap"),
    [
        (1, 16, 4, None, None),
        (3, 112, 1, 5, None),
        (2, 320, 2, None, 2.0),
        (2, 640, 2, 150, 2.0),
        (1, 1088, 4, None, None),
    ],
)
@pytest.mark.parametrize("blocks_of", ["cpu", "gpu"])
def test_values_and_gradients_match_dense_attention(
    rows, length, kv_heads, window, soft_cap, blocks_of, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: blocks_of)
    rng = np.random.default_rng(length)
    parents, positions, subtree_end = random_forest(rng, rows, length)
    inputs = random_inputs(rng, rows, length, kv_heads=kv_heads)
    mask = ancestor_mask(parents, window)
    actual = value_and_gradients(
        lambda *qkv: tree_attention(*qkv, positions, subtree_end, window, soft_cap), inputs
    )
    expected = value_and_gradients(lambda *qkv: dense_attention(*qkv, mask, soft_cap), inputs)
    assert_all_close(actual, expected, 2e-5)


@pytest.mark.parametrize("window", [None, 1, 7])
def test_visible_is_the_ancestor_relation(window):
    parents, positions, subtree_end = random_forest(np.random.default_rng(0), 2, 96)
    index = np.arange(96)
    mask = visible(
        index[:, None],
        index,
        subtree_end[:, None],
        positions[:, :, None],
        positions[:, None],
        window,
    )
    np.testing.assert_array_equal(mask, ancestor_mask(parents, window))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 4e-2), (jnp.float16, 5e-3)])
def test_half_precision_keeps_its_type_and_stays_close(dtype, tolerance):
    rng = np.random.default_rng(1)
    parents, positions, subtree_end = random_forest(rng, 2, 192)
    inputs = [x.astype(dtype) for x in random_inputs(rng, 2, 192)]
    actual = value_and_gradients(lambda *qkv: tree_attention(*qkv, positions, subtree_end), inputs)
    expected = value_and_gradients(
        functools.partial(dense_attention, mask=ancestor_mask(parents, None)),
        [np.float32(x) for x in inputs],
    )
    assert all(x.dtype == dtype for x in actual)
    assert_all_close(actual, expected, tolerance)


def test_huge_logits_neither_leak_nor_skew_gradients():
    rng = np.random.default_rng(2)
    parents, positions, subtree_end = random_forest(rng, 1, 192)
    q, k, v, cotangent = random_inputs(rng, 1, 192)
    q, k = np.zeros_like(q), np.zeros_like(k)
    q[..., 0], k[..., 0] = 1024, -1024  # Every logit is the same, about -300,000.
    inputs = q, k, v, cotangent
    actual = value_and_gradients(lambda *qkv: tree_attention(*qkv, positions, subtree_end), inputs)
    mask = ancestor_mask(parents, None)[0]
    weights = mask / mask.sum(-1, keepdims=True)
    out = np.einsum("qk,rkhd->rqhd", weights, v).repeat(2, axis=2)
    d_v = np.einsum("qk,rqhgd->rkhd", weights, cotangent.reshape(1, 192, 2, 2, 8))
    assert_all_close([actual[0], actual[3]], [out, d_v], 2e-5)


@pytest.mark.parametrize("window", [None, 8])
def test_blocks_that_no_query_sees_are_never_read(window):
    """A NaN value spoils every query whose block reads it, even under a weight of zero."""
    length, tree = 4096, 4096 if window else 2048
    index = np.arange(length, dtype=np.int32)[None]
    positions, subtree_end = index % tree, (index // tree + 1) * tree
    inputs = random_inputs(np.random.default_rng(3), 1, length, heads=1, kv_heads=1)
    inputs[2][:, 0] = np.nan
    results = value_and_gradients(
        lambda *qkv: tree_attention(*qkv, positions, subtree_end, window), inputs
    )
    assert np.isnan(results[0][:, 0]).all()
    assert all(np.isfinite(x[:, 2048:]).all() for x in results)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        tree = jax.ShapeDtypeStruct((1, length), jnp.int32)
        gradient = jax.grad(lambda *args: tree_attention(*args).sum(), argnums=(0, 1, 2))
        compiled = jax.jit(gradient).lower(x, x, x, tree, tree).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 5 * temporary_bytes(8192)


def test_runs_in_a_rematerialized_sharded_scan_with_a_window_per_layer():
    rng = np.random.default_rng(4)
    parents, positions, subtree_end = random_forest(rng, 2, 48)
    inputs = random_inputs(rng, 2, 48)
    windows = [4, 48]
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    sharded = jax.shard_map(
        tree_attention,
        mesh=mesh,
        in_specs=(*[P("rows")] * 5, P()),
        out_specs=P("rows"),
        check_vma=False,
    )

    def scanned(q, k, v):
        def layer(x, window):
            return sharded(x, k, v, positions, subtree_end, window), None

        policy = jax.checkpoint_policies.save_only_these_names("attention")
        return jax.lax.scan(jax.checkpoint(layer, policy=policy), q, jnp.array(windows))[0]

    def unrolled(q, k, v):
        for window in windows:
            q = dense_attention(q, k, v, ancestor_mask(parents, window))
        return q

    actual, expected = (value_and_gradients(f, inputs) for f in (scanned, unrolled))
    assert_all_close(actual, expected, 2e-5)
