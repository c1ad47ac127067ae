"""The Triton and Mosaic kernels, interpreted, against dense attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrm.nn.attention import tree_attention, visits
from tests.nn import dense

both_kernels = pytest.mark.parametrize("path", ["pallas", "mosaic"])


def attention(path, positions, subtree_end, window=None, soft_cap=None):
    return functools.partial(
        tree_attention,
        backend=path,
        positions=positions,
        subtree_end=subtree_end,
        scale=dense.SCALE,
        window=None if window is None else jnp.int32(window),
        soft_cap=soft_cap,
    )


@both_kernels
@pytest.mark.parametrize(
    ("dtype", "rows", "length", "heads", "kv_heads", "head_dim", "window", "soft_cap", "tolerance"),
    [
        ("float32", 2, 450, 6, 2, 24, 150, 2.0, 2e-5),
        ("float16", 3, 13, 2, 1, 256, 5, None, 3e-2),
        ("bfloat16", 2, 640, 2, 1, 8, None, 30.0, 4e-2),
        ("float16", 1, 300, 2, 2, 80, 200, None, 2e-2),
    ],
)
def test_values_and_gradients_match_dense_attention(
    dtype, rows, length, heads, kv_heads, head_dim, window, soft_cap, tolerance, path
):
    rng = np.random.default_rng(length)
    parents, *trees = dense.random_forest(rng, rows, length)
    inputs = dense.random_inputs(rng, rows, length, heads, kv_heads, head_dim)
    inputs = [x.astype(jnp.dtype(dtype)) for x in inputs]
    actual = dense.value_and_gradients(attention(path, *trees, window, soft_cap), inputs)
    mask = dense.ancestor_mask(parents, window)
    expected = dense.value_and_gradients(
        functools.partial(dense.dense_attention, mask=mask, soft_cap=soft_cap),
        [np.float32(x) for x in inputs],
    )
    assert all(x.dtype == dtype for x in actual)
    dense.assert_all_close(actual, expected, tolerance)


@pytest.mark.parametrize("path", ["portable", "pallas", "mosaic"])
def test_a_sink_is_one_more_logit_without_a_value(path):
    rng = np.random.default_rng(1)
    parents, *trees = dense.random_forest(rng, 2, 100)
    inputs = [*dense.random_inputs(rng, 2, 100), np.float32([-200, 0, 3, 200])]
    actual = dense.value_and_gradients(attention(path, *trees, 40, 4.0), inputs)
    mask = dense.ancestor_mask(parents, 40)
    plain = functools.partial(dense.dense_attention, mask=mask, soft_cap=4.0)
    assert len(actual) == 5
    dense.assert_all_close(actual, dense.value_and_gradients(plain, inputs), 2e-5)


@both_kernels
def test_a_long_rows_lists_name_spans_of_which_the_last_overhangs(path, monkeypatch):
    monkeypatch.setattr(visits, "MOST_SPANS", 3)
    rng = np.random.default_rng(4)
    parents, *trees = dense.random_forest(rng, 3, 640)
    inputs = [x.astype(np.float16) for x in dense.random_inputs(rng, 3, 640, 2, 1)]
    actual = dense.value_and_gradients(attention(path, *trees, 500), inputs)
    plain = functools.partial(dense.dense_attention, mask=dense.ancestor_mask(parents, 500))
    expected = dense.value_and_gradients(plain, [np.float32(x) for x in inputs])
    dense.assert_all_close(actual, expected, 5e-3)


@both_kernels
def test_huge_logits_keep_their_small_differences(path):
    """Adding about -300,000 to every logit changes no weight."""
    rng = np.random.default_rng(2)
    parents, *trees = dense.random_forest(rng, 1, 192)
    q, k, v, cotangent = dense.random_inputs(rng, 1, 192)
    q, k = q.round(), k.round()  # So that float32 holds the products exactly.
    q[..., 0] = k[..., 0] = 0
    plain = functools.partial(dense.dense_attention, mask=dense.ancestor_mask(parents, None))
    expected = dense.value_and_gradients(plain, (q, k, v, cotangent))
    q, k = q.copy(), k.copy()  # JAX may still be reading them.
    q[..., 0], k[..., 0] = 1024, -1024
    actual = dense.value_and_gradients(attention(path, *trees), (q, k, v, cotangent))
    dense.assert_all_close([x[..., 1:] for x in actual], [x[..., 1:] for x in expected], 2e-5)


@pytest.mark.parametrize(("path", "window"), [("pallas", None), ("pallas", 8), ("mosaic", 8)])
def test_blocks_that_no_query_sees_are_never_read(path, window):
    """A NaN spoils every block that reads it, even under a weight of zero."""
    length, tree = 512, 512 if window else 256
    index = np.arange(length, dtype=np.int32)[None]
    attend = attention(path, index % tree, (index // tree + 1) * tree, window)
    inputs = dense.random_inputs(np.random.default_rng(3), 1, length, heads=1, kv_heads=1)
    inputs[2][:, 0] = inputs[3][:, -1] = np.nan  # The first value, and the last cotangent.
    out, *gradients = dense.value_and_gradients(attend, inputs)
    assert np.isnan(out[:, 0]).all() and np.isfinite(out[:, 256:]).all()
    d_q, _, d_v = gradients
    assert np.isfinite(d_q[:, 256:-1]).all()
    assert np.isnan(d_v[:, -1]).all() and np.isfinite(d_v[:, :256]).all()


@pytest.mark.parametrize("window", [None, 3, 60])
def test_every_seen_block_is_visited_and_only_whole_ones_go_unmasked(window):
    rows, length, queries, keys = 40, 256, 16, 8
    parents, *arrays = dense.random_forest(np.random.default_rng(5), rows, length)
    trees = visits.Trees(*arrays, window and np.array([window]))
    tiles = dense.ancestor_mask(parents, window).reshape(rows, -1, queries, length // keys, keys)
    some, every = tiles.any((2, 4)), tiles.all((2, 4))
    for lister, axes in ((visits.key_visits, (0, 1, 2)), (visits.query_visits, (0, 2, 1))):
        blocks, ends = map(np.asarray, jax.jit(lister, static_argnums=(1, 2))(trees, queries, keys))
        place = blocks.argsort(-1)
        live = (place < ends[..., 1:]).transpose(axes)
        unmasked = live & (place >= ends[..., :1]).transpose(axes)
        np.testing.assert_array_equal(unmasked, every)
        assert (live >= some).all()
        if window is None:
            np.testing.assert_array_equal(live, some)


def test_float32_products_are_never_rounded_to_tf32():
    _, *trees = dense.random_forest(np.random.default_rng(0), 1, 64)
    gradient = jax.grad(lambda x: attention("pallas", *trees)(x, x, x).sum())
    program = str(jax.make_jaxpr(gradient)(jnp.zeros((1, 64, 1, 16))))
    assert program.count("dot_general[") == program.count("precision=(Precision.HIGHEST") > 0
