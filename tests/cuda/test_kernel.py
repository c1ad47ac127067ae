"""The kernels compile for each card. That needs JAX's CUDA plugin, and no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.nn.attention import tree_attention
from jaxrm.parallel.cards import CARDS

both_kernels = pytest.mark.parametrize("path", ["pallas", "mosaic"])


def lower(path, card, head_dim, dtype, *, length=4096, heads=6, soft_cap=50.0, wrap=lambda f: f):
    """Both passes, with a traced window and three heads to a KV head."""
    mesh = Mesh(np.array(CARDS[card].devices(1)), "one")

    def both_passes(q, k, v, positions, subtree_end, window):
        attend = functools.partial(
            tree_attention,
            positions=positions,
            subtree_end=subtree_end,
            scale=head_dim**-0.5,
            window=window,
            soft_cap=soft_cap,
            backend=path,
        )
        out, pull_back = jax.vjp(wrap(attend), q, k, v)
        return out, pull_back(out)

    def array(shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    qkv = (array((2, length, count, head_dim), dtype) for count in (heads, 2, 2))
    program = jax.shard_map(both_passes, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(program).lower(*qkv, array((2, length)), array((2, length)), array(()))


def kernels(compiled):
    return re.findall(r'custom_call_target="[^"]*(?:triton|mosaic)[^"]*"', compiled.as_text())


@pytest.mark.parametrize("card", ["a100", "h100", "b200"])
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [(64, "bfloat16"), (128, "bfloat16"), (256, "bfloat16"), (128, "float32"), (256, "float32")],
)
def test_each_of_tritons_tilings_compiles(card, head_dim, dtype):
    assert len(kernels(lower("pallas", card, head_dim, dtype).compile())) == 3


@pytest.mark.parametrize(
    ("head_dim", "dtype", "calls"),
    [(128, "bfloat16", 3), (192, "float16", 4), (256, "bfloat16", 4), (128, "float32", 3)],
)
def test_mosaic_compiles_for_hopper(head_dim, dtype, calls):
    """Without a device JAX assumes Hopper, so compiling for another card would show nothing."""
    assert len(kernels(lower("mosaic", "h100", head_dim, dtype).compile())) == calls


@both_kernels
def test_odd_sizes_compile(path):
    lowered = lower(path, "h100", 8, "float32", length=1000, heads=2, soft_cap=None)
    assert len(kernels(lowered.compile())) == 3


@both_kernels
@pytest.mark.parametrize(("kept", "calls"), [(["attention"], 3), ([], 4)])
def test_remat_repeats_the_forward_pass_unless_attention_is_kept(path, kept, calls):
    """JAX leaves an unused Pallas call in its program, so only the compiled one can tell."""
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    remat = functools.partial(jax.checkpoint, policy=policy)
    assert len(kernels(lower(path, "h100", 64, "bfloat16", wrap=remat).compile())) == calls


@both_kernels
def test_a_long_row_needs_less_memory_than_its_queries_take_twice(path):
    length = 524_288 + 128
    compiled = lower(path, "h100", 128, "bfloat16", length=length, heads=2).compile()
    queries = 2 * length * 2 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * queries
