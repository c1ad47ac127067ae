"""Describe a decoder, layer by layer. A family fills these specs from a `transformers` config."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrm.errors import UserError
from jaxrm.nn.attention import Requirements
from jaxrm.nn.norm import NormSpec
from jaxrm.nn.rope import Rope

_exact_gelu = functools.partial(jax.nn.gelu, approximate=False)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": _exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}
"""The activations by their names in `transformers`. Each maps 0 to 0, so padding stays exact."""


class QueryGrowth(NamedTuple):
    """This scales each query by `1 + rate * log(1 + position // span)`, as Ministral 3 does."""

    rate: float
    span: int


class Clamp(NamedTuple):
    """This is gpt-oss's clamped SwiGLU: `gate * sigmoid(slope * gate) * (up + 1)`.

    Before that, `gate` is capped at `limit`, and `up` is clipped to within `limit` of zero.
    """

    limit: float
    slope: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """This describes a layer's attention, apart from its RoPE and window."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    """Whether the norms of queries and keys take all heads together, and not each by itself."""
    fused_qkv: bool = False
    """Whether there is one projection, whose outputs are ordered (head, q|k|v, feature)."""
    qkv_bias: bool = False
    out_bias: bool = False
    soft_cap: float | None = None
    gated: bool = False
    """Whether gates scale the result. The queries' projection is then (head, q|gate, feature)."""
    sinks: bool = False
    """Whether each head has an attention sink: a logit whose share goes to no token."""
    query_growth: QueryGrowth | None = None
    value_norm: bool = False
    """Whether the values pass an RMSNorm without a scale."""
    keys_as_values: bool = False
    """Whether the keys' projection gives the values too."""
    kv_source: int | None = None
    """With KV sharing, the earlier layer whose keys and values this one reuses."""

    @property
    def requirements(self) -> Requirements:
        return Requirements(self.head_dim, soft_cap=self.soft_cap is not None, sinks=self.sinks)

    @property
    def weights(self) -> int:
        """Return the number of entries in its matrices, divided by the hidden size."""
        heads = (3 if self.gated else 2) * self.heads  # The queries, the output and any gates.
        if self.kv_source is None:
            heads += (1 if self.keys_as_values else 2) * self.kv_heads
        return heads * self.head_dim

    def splits_over(self, tp: int) -> bool:
        """Return whether each device gets whole heads, and whole KV heads or a single one."""
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def describe_heads(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """This describes a Gated DeltaNet layer."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The convolution's kernel size."""
    activation: str
    """The activation after the convolution."""
    norm: NormSpec
    """The norm of each head's output."""
    separate_qkv: bool = False
    """Whether queries, keys and values have a projection each, and so their own LoRA terms."""
    max_beta: float = 1.0
    """The upper bound of beta. Above 1, a token can flip the sign of what the state holds."""

    @property
    def channels(self) -> int:
        """Return the width of the queries, keys and values together.

        The channels are ordered (key head, q|k|v, feature).
        """
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def weights(self) -> int:
        """Return the number of entries in its projections, divided by the hidden size."""
        return self.channels + 2 * self.heads * (self.value_dim + 1)

    def splits_over(self, tp: int) -> bool:
        return self.key_heads % tp == 0

    def describe_heads(self) -> str:
        return f"{self.key_heads} key heads in each delta net"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """This describes a dense MLP, or one expert."""

    width: int
    activation: str
    gated: bool = False
    bias: bool = False
    clamp: Clamp | None = None
    """A clamped SwiGLU, which takes the place of the activation."""

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise UserError(
                f"The model's activation {self.activation!r} is not supported. "
                f"These are: {', '.join(ACTIVATIONS)}."
            )

    def gating(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """Return a gated MLP's inner activations, in float32."""
        gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
        if self.clamp is None:
            return ACTIVATIONS[self.activation](gate) * up
        limit, slope = self.clamp
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)

    @property
    def weights(self) -> int:
        """Return the number of entries in its matrices, divided by the hidden size."""
        return (3 if self.gated else 2) * self.width

    @property
    def idle_weights(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoESpec:
    """This describes a mixture-of-experts layer."""

    each: MlpSpec
    """The gated MLP that each routed expert is."""
    count: int
    """The number of routed experts."""
    chosen: int
    """The number of experts that each token chooses: the k of top-k."""
    normalized: bool
    """Whether the gates of the chosen experts are scaled to add up to 1."""
    shared: MlpSpec | None = None
    """A shared expert, which every token passes, with a sigmoid gate."""
    beside: MlpSpec | None = None
    """A dense MLP for every token. It, the router and the experts then have norms of their own."""
    router_bias: bool = False
    scaled: bool = False
    """Whether each expert's gate is multiplied by a weight of its own."""

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= self.count:
            raise UserError(
                f"The model's num_experts_per_tok is {self.chosen}, but it must be from 1 to its "
                f"{self.count} experts."
            )

    @property
    def weights(self) -> int:
        """Return the number of entries that are active for a token, divided by the hidden size."""
        shared = self.shared.weights + 1 if self.shared else 0
        beside = self.beside.weights if self.beside else 0
        return self.count + self.chosen * self.each.weights + shared + beside

    @property
    def idle_weights(self) -> int:
        """Return what `weights` leaves out: the experts that a token does not choose."""
        return (self.count - self.chosen) * self.each.weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """This describes a layer of two blocks, each of which adds to the residual stream.

    The first is the token **mixer**, which is attention or a delta net. The second is the MLP.
    """

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoESpec
    norm: NormSpec
    pre_norms: bool = True
    """Whether each block has a norm on its input."""
    post_norms: bool = False
    """Whether each block has a norm on its result."""
    parallel_residual: bool = False
    """Whether the MLP reads the layer's input, without what the mixer adds."""
    residual_scale: float = 1.0
    """A factor on what each block adds."""
    embedding: MlpSpec | None = None
    """A third block, which adds an embedding of the token that is made for this layer."""
    scaled_output: bool = False
    """Whether the layer's output is multiplied by a stored number, which never trains."""
    rope: Rope | None = None
    window: int | None = None

    @property
    def kv_source(self) -> int | None:
        """Return the layer whose keys and values this one reuses, if any."""
        return self.mixer.kv_source if isinstance(self.mixer, AttentionSpec) else None

    @property
    def weights(self) -> int:
        return sum(block.weights for block in (self.mixer, self.mlp, self.embedding) if block)

    @property
    def structure(self) -> "LayerSpec":
        """Return the spec without its RoPE and window, which are data to a stack's scan.

        Layers of one structure share a stack.
        """
        return dataclasses.replace(self, rope=None, window=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """This describes a whole decoder."""

    vocab: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied: bool
    """Whether the LM head is the embedding table."""
    context: int
    """The length that the model was made for."""
    context_is_hard: str = ""
    """The reason why a longer text can't be computed, or "" if it can."""
    learned_positions: bool = False
    """Whether a table of `context` rows is added to the embeddings."""
    embed_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def mixers(self) -> list[AttentionSpec | DeltaNetSpec]:
        """Return the distinct specs of the layers' attention and delta nets."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers))

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionSpec)]

    @property
    def delta_nets(self) -> list[DeltaNetSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, DeltaNetSpec)]

    @property
    def has_delta_net(self) -> bool:
        return bool(self.delta_nets)

    @property
    def moe(self) -> MoESpec | None:
        """Return the spec that all MoE layers have, or None for a dense model."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoESpec)), None)

    @property
    def layer_embedding_width(self) -> int:
        """Return the width of the per-layer embeddings, or 0. All layers have them, or none."""
        embedding = self.layers[0].embedding
        return embedding.width if embedding else 0

    @property
    def tp_sizes(self) -> list[int]:
        """Return the sizes of `tp` that split every layer's heads."""
        mixers = self.mixers
        sizes = range(1, mixers[0].heads + 1)
        return [tp for tp in sizes if all(mixer.splits_over(tp) for mixer in mixers)]

    @property
    def layer_weights(self) -> int:
        """Return the number of entries in the layers' matrices that are active for a token."""
        return self.hidden * sum(layer.weights for layer in self.layers)

    def check_tp(self, tp: int) -> None:
        if tp not in self.tp_sizes:
            mixer = next(mixer for mixer in self.mixers if not mixer.splits_over(tp))
            raise UserError(
                f"tp={tp} can't split this model's {mixer.describe_heads()}. Valid sizes for tp: "
                f"{', '.join(map(str, self.tp_sizes))}. Put the other devices on fsdp or dp."
            )

    def check_tokens(self, longest: int, max_id: int) -> None:
        """Refuse ids and lengths for which JAX would silently compute a wrong result."""
        if max_id >= self.vocab:
            raise UserError(
                f"The tokenizer gave the id {max_id}, but the model's embedding table has only "
                f"{self.vocab} rows. Was a token added without resizing the model?"
            )
        if self.context_is_hard and longest > self.context:
            raise UserError(
                f"A text has {longest} tokens, but this model stops at {self.context}: "
                f"{self.context_is_hard}. Set --data.max_length {self.context}."
            )
