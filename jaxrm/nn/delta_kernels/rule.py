"""Compute the gated delta rule over rows of trees, with four Mosaic GPU kernels for Hopper.

Each pass has one kernel that goes through a row's chunks in order, and one that takes them all at
once. Matmuls have 16-bit operands. States stay in float32, and no two programs write to one place.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.nn.ancestors import Tokens
from jaxrm.nn.attention.backends import why_no_mosaic
from jaxrm.nn.delta_kernels import kernels
from jaxrm.nn.delta_kernels.program import CHUNK, SQUARE, WIDTH, Trees, launch
from jaxrm.nn.delta_rule import Gates, Keys, Values
from jaxrm.nn.hopper import Buffer
from jaxrm.parallel.runtime import Hardware

_MAX_KEY_DIM = 128
"""A wider state doesn't fit the registers."""
_MIN_LOG_DECAY = -30.0
"""A floor that forgets all that 16 bits could show, and keeps a chunk's float32 sums precise."""


def why_not_fused(hardware: Hardware, dtype: np.dtype, key_dim: int) -> str:
    """Return why the kernels don't support a delta net, or "" if they do. A CPU emulates them."""
    if key_dim > _MAX_KEY_DIM:
        return f"the delta rule's kernels need a key size of up to {_MAX_KEY_DIM}"
    if hardware.platform == "cpu":
        return ""
    if dtype != jnp.bfloat16:
        return f"the delta rule's kernels don't compute in {dtype.name}"
    return why_no_mosaic(hardware, "the fused delta rule")


def fused_delta_rule(
    q: Keys, k: Keys, v: Values, log_decay: Gates, beta: Gates, parents: Tokens, subtree_end: Tokens
) -> Values:
    """Return each token's output. Matmuls take operands of the type of `q`, `k` and `v`."""
    rows, length, heads, value_dim = v.shape

    def padded(x: Array, fill: int = 0) -> Array:
        padding = [(0, 0), (0, -length % CHUNK), (0, 0), (0, -x.shape[-1] % WIDTH)]
        return jnp.pad(x, padding[: x.ndim], constant_values=fill)

    q, k, v, log_decay, beta, subtree_end = map(padded, (q, k, v, log_decay, beta, subtree_end))
    slots = jnp.arange(v.shape[1]).reshape(-1, CHUNK, 1)
    seen = jnp.tri(CHUNK, dtype=bool) & (slots < subtree_end.reshape(rows, -1, 1, CHUNK))
    log_decay = jnp.maximum(log_decay, _MIN_LOG_DECAY).reshape(rows, -1, CHUNK, heads)
    from_anchor = jnp.matmul(seen.astype(jnp.float32), log_decay, precision="highest")
    gates = from_anchor.reshape(beta.shape).mT, beta.mT
    trees = Trees.of(padded(parents, -1), subtree_end)
    out = _rule(q, k, v.reshape(*v.shape[:2], -1, WIDTH), *gates, trees)
    return out.reshape(v.shape)[:, :length, :, :value_dim]


@jax.custom_vjp
def _rule(*inputs: Any) -> Values:
    """Run the kernels on heads that are `WIDTH` wide, with log-decays summed from each anchor."""
    return _rule_fwd(*inputs)[0]


def _rule_fwd(
    q: Keys, k: Keys, v: Values, log_decay: Array, beta: Array, trees: Trees
) -> tuple[Values, Any]:
    """Launch the two kernels of the forward pass, and save their results for the backward pass."""
    rows, length, heads, _ = v.shape
    key_dim = k.shape[-1]
    arrays = {"q": q, "k": k, "log_decay": log_decay, "beta": beta}
    square = jax.ShapeDtypeStruct((rows, length, beta.shape[1], CHUNK), v.dtype)
    # Float16 has three more bits than bfloat16, and no entry of the inverse is large.
    precise = Buffer(SQUARE, jnp.float16 if v.dtype.itemsize == 2 else v.dtype, WIDTH)
    buffers = _buffers(k, "T", "P") | {"overlaps": precise, "inverse": precise}
    outputs = {"T": square, "P": square}
    arrays |= launch(
        kernels.prepare, trees, arrays, outputs, beta.shape[1], streamed=("q", "k"), buffers=buffers
    )
    initial_states = jax.ShapeDtypeStruct(
        (rows, length // CHUNK, heads, key_dim, WIDTH), jnp.float32
    )
    arrays |= launch(
        kernels.forward,
        trees,
        arrays | {"v": v},
        {"out": v, "u": v, "at_start": initial_states},
        heads,
        streamed=("q", "k", "v", "T", "P"),
        buffers=_buffers(k, "u", "out", states=True),
        sequential=True,
    )
    return arrays.pop("out"), (arrays, trees)


def _rule_bwd(saved: Any, d_out: Values) -> tuple[Any, ...]:
    """Launch the two kernels of the backward pass, and sum their results over blocks of heads."""
    arrays, trees = saved
    rows, length, heads, _ = d_out.shape
    k, beta = arrays["k"], arrays["beta"]
    arrays = arrays | {"d_out": d_out}
    arrays |= launch(
        kernels.backward,
        trees,
        arrays,
        {"dv": d_out, "d_at_start": arrays["at_start"]},
        heads,
        streamed=("k", "d_out", "T", "P"),
        buffers=_buffers(k, "dv", states=True),
        sequential=True,
    )
    keys = jax.ShapeDtypeStruct((rows, length, heads, k.shape[-1]), k.dtype)
    vector = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    parts = launch(
        kernels.gradients,
        trees,
        arrays,
        {"dq": keys, "dk": keys, "as_reader": vector, "to_own": vector, "to_later": vector},
        heads,
        streamed=("q", "k", "u", "d_out", "dv"),
        buffers=_buffers(k, "d_qk", "d_kk", states=True),
    )
    dq, dk = (parts[n].reshape(*k.shape[:3], -1, k.shape[-1]).sum(3) for n in ("dq", "dk"))
    as_reader, d_beta = (
        x.reshape(*beta.shape[:2], -1, length).sum(2)
        for x in (parts["as_reader"], parts["to_own"] + parts["to_later"])
    )
    return dq, dk, arrays["dv"], as_reader - beta * d_beta, d_beta, None


_rule.defvjp(_rule_fwd, _rule_bwd)


def _buffers(k: Keys, *squares: str, states: bool = False) -> dict[str, Buffer]:
    """Return some square buffers, and those that a kernel needs if it rebuilds `states`."""
    shapes = dict.fromkeys(squares, SQUARE)
    if states:
        shapes |= {"far_keys": (CHUNK, k.shape[-1]), "far_values": (CHUNK, WIDTH)}
        shapes |= {"state": (k.shape[-1], WIDTH)}
    return {name: Buffer(shape, k.dtype, WIDTH) for name, shape in shapes.items()}
