"""A decoder, described layer by layer. A family fills this in from a `transformers` config."""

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
"""By their names in `transformers`. Each maps 0 to 0, so a padded MLP stays exact."""


class QueryGrowth(NamedTuple):
    """A query is multiplied by `1 + rate * log(1 + position // span)`."""

    rate: float
    span: int


class Clamp(NamedTuple):
    """A gated unit of `gate * sigmoid(slope * gate) * (up + 1)`, whose inputs stop at `limit`."""

    limit: float
    slope: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    fused_qkv: bool = False
    """One projection whose outputs are ordered (head, q|k|v, feature)."""
    qkv_bias: bool = False
    out_bias: bool = False
    soft_cap: float | None = None
    gated: bool = False
    """The queries' projection is ordered (head, query|gate, feature). Gates scale the result."""
    sinks: bool = False
    """Each head has a logit of its own, whose share of the softmax goes to no token."""
    query_growth: QueryGrowth | None = None
    value_norm: bool = False
    """An RMS norm without a scale."""
    keys_as_values: bool = False
    """The keys' projection gives the values too."""
    lender: int | None = None
    """The earlier layer whose keys and values are used, if this one makes none."""

    @property
    def requirements(self) -> Requirements:
        return Requirements(self.head_dim, soft_cap=self.soft_cap is not None, sinks=self.sinks)

    @property
    def weights(self) -> int:
        """The entries of its matrices, for each feature of the hidden state."""
        kv_projections = 0 if self.lender is not None else 1 if self.keys_as_values else 2
        return ((2 + self.gated) * self.heads + kv_projections * self.kv_heads) * self.head_dim

    def splits_over(self, tp: int) -> bool:
        """Whether each device gets whole heads, which share whole KV heads or a single one."""
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def describe_heads(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """How many tokens the convolution reads."""
    activation: str
    """After the convolution."""
    norm: NormSpec
    """Of each head's result."""
    separate_qkv: bool = False
    """Queries, keys and values have a projection each, and so LoRA terms of their own."""
    max_rate: float = 1.0
    """Above 1, a token can flip the sign of what the state holds for its key."""

    @property
    def channels(self) -> int:
        """Of the queries, keys and values, ordered (key head, q|k|v, feature)."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def weights(self) -> int:
        return self.channels + 2 * self.heads * (self.value_dim + 1)

    def splits_over(self, tp: int) -> bool:
        return self.key_heads % tp == 0

    def describe_heads(self) -> str:
        return f"{self.key_heads} key heads in each delta net"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpSpec:
    width: int
    activation: str
    gated: bool = False
    bias: bool = False
    clamp: Clamp | None = None
    """Takes the place of the activation."""

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise UserError(
                f"The model's activation {self.activation!r} is not supported. "
                f"These are: {', '.join(ACTIVATIONS)}."
            )

    def gating(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """The inside of a gated MLP, in float32."""
        gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
        if self.clamp is None:
            return ACTIVATIONS[self.activation](gate) * up
        limit, slope = self.clamp
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)

    @property
    def weights(self) -> int:
        return (2 + self.gated) * self.width

    @property
    def idle_weights(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoESpec:
    each: MlpSpec
    """Gated."""
    count: int
    chosen: int
    """For each token."""
    normalized: bool
    """Whether the shares of the chosen experts are scaled to add up to 1."""
    shared: MlpSpec | None = None
    """An expert for every token, whose share is a sigmoid of the token."""
    beside: MlpSpec | None = None
    """A dense MLP for every token. It, the router and the experts then have norms of their own."""
    router_bias: bool = False
    scaled: bool = False
    """Each expert's share is multiplied by a weight of its own."""

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= self.count:
            raise UserError(
                f"The model's num_experts_per_tok is {self.chosen}, but it must be from 1 to its "
                f"{self.count} experts."
            )

    @property
    def weights(self) -> int:
        shared = self.shared.weights + 1 if self.shared else 0
        beside = self.beside.weights if self.beside else 0
        return self.count + self.chosen * self.each.weights + shared + beside

    @property
    def idle_weights(self) -> int:
        """As `weights`, of the experts that a token does not choose."""
        return (self.count - self.chosen) * self.each.weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Two blocks, the mixer and the MLP, each of which adds to the residual stream."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoESpec
    norm: NormSpec
    pre_norms: bool = True
    """A norm on the input of each block."""
    post_norms: bool = False
    """A norm on the result of each block."""
    parallel_residual: bool = False
    residual_scale: float = 1.0
    """Multiplies what each block adds."""
    embedding: MlpSpec | None = None
    """A third block, which adds an embedding of the token that is made for this layer."""
    scaled_output: bool = False
    """The stream is then multiplied by a stored number, which never trains."""
    rope: Rope | None = None
    window: int | None = None

    @property
    def lender(self) -> int | None:
        return self.mixer.lender if isinstance(self.mixer, AttentionSpec) else None

    @property
    def weights(self) -> int:
        return sum(block.weights for block in (self.mixer, self.mlp, self.embedding) if block)

    @property
    def structure(self) -> "LayerSpec":
        """Layers of one structure share a stack. Their RoPEs and windows are data to its scan."""
        return dataclasses.replace(self, rope=None, window=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied: bool
    context: int
    """The length that the model was made for."""
    context_is_hard: str = ""
    """Why a longer text can't be computed; empty if it can."""
    learned_positions: bool = False
    """Whether a table of `context` rows is added to the embeddings."""
    embed_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def mixers(self) -> list[AttentionSpec | DeltaNetSpec]:
        """Each kind that the layers have, once."""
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
        """Of the layers that have them, which are alike in this."""
        return next((one.mlp for one in self.layers if isinstance(one.mlp, MoESpec)), None)

    @property
    def layer_embedding_width(self) -> int:
        """0 if the layers have no embeddings of their own. Either all have, or none."""
        embedding = self.layers[0].embedding
        return embedding.width if embedding else 0

    @property
    def tp_sizes(self) -> list[int]:
        mixers = self.mixers
        sizes = range(1, mixers[0].heads + 1)
        return [tp for tp in sizes if all(mixer.splits_over(tp) for mixer in mixers)]

    @property
    def layer_weights(self) -> int:
        """The entries of the layers' matrices: what each token is multiplied by."""
        return self.hidden * sum(layer.weights for layer in self.layers)

    def check_tp(self, tp: int) -> None:
        if tp not in self.tp_sizes:
            mixer = next(mixer for mixer in self.mixers if not mixer.splits_over(tp))
            raise UserError(
                f"tp={tp} can't split this model's {mixer.describe_heads()}. Valid sizes for tp: "
                f"{', '.join(map(str, self.tp_sizes))}. Put the other devices on fsdp or dp."
            )

    def check_tokens(self, longest: int, max_id: int) -> None:
        """Refuse what JAX would compute wrongly without a word."""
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
