"""The kernel compiles for each card. That needs JAX's CUDA plugin, and no GPU."""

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


def lower(card, head_dim, dtype, *, length=4096, heads=6, soft_cap=50.0, wrap=lambda f: f):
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
            path="pallas",
        )
        out, pull_back = jax.vjp(wrap(attend), q, k, v)
        return out, pull_back(out)

    def array(shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    qkv = (array((2, length, count, head_dim), dtype) for count in (heads, 2, 2))
    program = jax.shard_map(both_passes, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(program).lower(*qkv, array((2, length)), array((2, length)), array(()))


def kernels(compiled):
    return re.findall(r'custom_call_target="[^"]*triton[^"]*"', compiled.as_text())


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_both_passes_compile(card, head_dim, dtype):
    assert len(kernels(lower(card, head_dim, dtype).compile())) == 3


@pytest.mark.parametrize(("head_dim", "dtype"), [(80, "float16"), (8, "bfloat16")])
def test_odd_sizes_compile(head_dim, dtype):
    lowered = lower("h100", head_dim, dtype, length=1000, heads=2, soft_cap=None)
    assert len(kernels(lowered.compile())) == 3


@pytest.mark.parametrize(("kept", "calls"), [(["attention"], 3), ([], 4)])
def test_remat_repeats_the_forward_pass_unless_attention_is_kept(kept, calls):
    """JAX leaves an unused Pallas call in its program, so only the compiled one can tell."""
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    remat = functools.partial(jax.checkpoint, policy=policy)
    assert len(kernels(lower("h100", 64, "bfloat16", wrap=remat).compile())) == calls


def test_a_long_row_needs_no_memory_for_its_logits():
    length = 16384
    compiled = lower("h100", 128, "bfloat16", length=length).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length * length // 8
