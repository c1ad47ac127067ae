"""Define the Gated DeltaNet layer, which carries a state of fixed size along each text."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrm.models.context import Context, Hidden, LayerInputs
from jaxrm.models.spec import ACTIVATIONS, DeltaNetSpec
from jaxrm.nn.ancestors import Flat, convolve, path_ends, weighted_sum
from jaxrm.nn.context_parallel import local_part, split_by_heads, split_by_tokens
from jaxrm.nn.delta_kernels.rule import fused_delta_rule
from jaxrm.nn.delta_rule import State, next_token, tree_delta_rule
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm
from jaxrm.nn.weight import FLOAT32, WeightFactory

_L2_NORM_EPS = 1e-6


class DeltaCache(NamedTuple):
    """This cache holds all that the next token needs of a text."""

    state: State
    recent: list[Float[Array, "rows channels"]]
    """The convolution's last inputs, oldest first."""


class DeltaNet(nnx.Module):
    """This is a Gated DeltaNet over token trees.

    Checkpoints fix the names of its weights. `rate` is the projection for beta and `step` that for
    dt. `step_bias` is `dt_bias`, and `log_speed` is `A_log`.
    """

    def __init__(self, make: WeightFactory, spec: DeltaNetSpec, hidden: int) -> None:
        self.spec = spec
        values = spec.heads * spec.value_dim

        def linear(name: str, outputs: int, make: WeightFactory = make) -> Linear:
            return Linear(make, (outputs, hidden), ("heads", "embed"), False, f"delta.{name}")

        if spec.separate_qkv:
            keys = spec.key_heads * spec.key_dim
            self.q, self.k, self.v = linear("q", keys), linear("k", keys), linear("v", values)
        else:
            self.qkv = linear("qkv", spec.channels)
        self.gate = linear("gate", values)
        narrow = dataclasses.replace(make, fp8=False)
        self.rate, self.step = (linear(name, spec.heads, narrow) for name in ("rate", "step"))
        self.out = Linear(make, (hidden, values), ("embed", "heads"), False, "delta.out")
        self.convolution = make.matrix((spec.channels, 1, spec.taps), ("heads", None, None))
        # Rounding errors in these two would add up along a text.
        in_float32 = dataclasses.replace(make, frozen_type=FLOAT32)
        self.step_bias = in_float32.vector(spec.heads, "heads")
        self.log_speed = in_float32.vector(spec.heads, "heads")
        self.norm = Norm(make, spec.value_dim, spec.norm)

    def __call__(
        self, x: Hidden, context: Context, layer_inputs: LayerInputs
    ) -> tuple[Hidden, DeltaCache | None]:
        """Return the layer's output, and its cache if the context asks for one."""
        qkv, gate, beta, dt = (
            checkpoint_name(linear(x), "projection")
            for linear in (self._qkv, self.gate, self.rate, self.step)
        )
        gate, beta, dt = (a.astype(jnp.float32) for a in (gate, beta, dt))
        dt = jax.nn.softplus(dt + self.step_bias.local(jnp.float32))
        log_decay = -jnp.exp(self.log_speed.local(jnp.float32)) * dt
        beta = self.spec.max_beta * jax.nn.sigmoid(beta)
        parents, subtree_end = context.parents, context.subtree_end
        # A token's parent may be on any device, so the convolution needs whole rows too.
        qkv, log_decay, beta = (
            split_by_heads(a, context.positions.shape[1]) for a in (qkv, log_decay, beta)
        )
        batch_shape = qkv.shape[:2]
        qkv = qkv.reshape(-1, qkv.shape[-1])
        taps = local_part(self.convolution.local(jnp.float32), axis=0)[:, 0].T
        cache = None
        if parents is None or subtree_end is None:  # Each row continues the cache by one token.
            window = [*layer_inputs.cache.recent, qkv.astype(jnp.float32)]
            heads = self._heads(weighted_sum(taps, window), batch_shape)
            core_out, state = next_token(*heads, log_decay, beta, layer_inputs.cache.state)
            cache = DeltaCache(state, window[1:])
        else:
            heads = self._heads(convolve(qkv, taps, parents), batch_shape)
            if context.execution.fused_delta_rule and not context.capacity:
                q, k, v = (a.astype(x.dtype) for a in heads)
                core_out = fused_delta_rule(q, k, v, log_decay, beta, parents, subtree_end)
            else:
                core_out, state = tree_delta_rule(*heads, log_decay, beta, parents, subtree_end)
                recent = path_ends(qkv, parents, subtree_end[:, :1] - 1, self.spec.taps - 1)
                cache = DeltaCache(state, [a.astype(jnp.float32) for a in recent])
        gated = self.norm(split_by_tokens(core_out)).reshape(gate.shape) * jax.nn.silu(gate)
        out = checkpoint_name(self.out(gated.astype(x.dtype)), "projection")
        return out, cache if context.capacity else None

    def _qkv(self, x: Hidden) -> Float[Array, "rows length channels"]:
        """Project `x` to the convolution's channels, which are ordered (key head, q|k|v)."""
        if not self.spec.separate_qkv:
            return self.qkv(x)
        q, k, v = self.q(x), self.k(x), self.v(x)
        by_key_head = (*x.shape[:-1], q.shape[-1] // self.spec.key_dim, -1)
        joined = jnp.concatenate([part.reshape(by_key_head) for part in (q, k, v)], axis=-1)
        return joined.reshape(*x.shape[:-1], -1)

    def _heads(self, convolved: Flat, batch_shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """Return the queries, keys and values, from the convolution's result."""
        spec = self.spec
        activated = ACTIVATIONS[spec.activation](convolved)
        by_key_head = activated.reshape(-1, spec.channels // spec.key_heads)
        q, k, v = jnp.split(by_key_head, [spec.key_dim, 2 * spec.key_dim], axis=1)
        q, k = (_l2_normalize(a).reshape(*batch_shape, -1, spec.key_dim) for a in (q, k))
        return q * spec.key_dim**-0.5, k, v.reshape(*batch_shape, -1, spec.value_dim)


def _l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _L2_NORM_EPS)
