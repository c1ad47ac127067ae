"""Define what a layer is told besides its input, about the batch and its place in the model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.nn.ancestors import Tokens
from jaxrm.nn.rope import Rotation
from jaxrm.nn.stack import Execution

Hidden = Float[Array, "rows length hidden"]
Heads = Float[Array, "rows length heads head_dim"]


class AttentionHook(Protocol):
    """A hook lets weights outside the decoder add to the result of each layer's attention."""

    @property
    def layers(self) -> Any:
        """Return a tree of arrays, each with a leading axis over the decoder's layers."""

    def attend(self, q: Heads, attention: Any, own: Any) -> Heads:
        """Return what to add, given the layer's module and its `own` entry of `layers`."""


class Context(NamedTuple):
    """The context describes the batch to every layer.

    In a layer, `rotations` and `texts` cover the device's own tokens, as the layer's input does.
    `positions`, `subtree_end` and `parents` cover whole rows. See `jaxrm.nn.context_parallel`.
    """

    execution: Execution
    positions: Tokens
    subtree_end: Tokens | None
    """The trees, or None where rows continue a cache: by one token each, or by many with `ages`."""
    capacity: int = 0
    """If above 0, the length of the longest text, and layers return what a cache keeps."""
    hook: AttentionHook | None = None
    rotations: Sequence[Rotation | None] = ()
    """A rotation for each RoPE that the layer's stack has. The decoder fills this in."""
    parents: Tokens | None = None
    """The slot of each token's parent, or -1. The decoder fills this in if a layer needs it."""
    texts: Tokens | None = None
    """The number of texts that each slot is in, which is 0 for padding. None means 1 everywhere."""
    prompt_lengths: Int[Array, "rows 1"] | None = None
    """Where rows continue a `KVCache`, the number of tokens that each has in the shared part."""
    ages: Int[Array, "rows length keys"] | None = None
    """Where rows continue a `Past`, how far each key lies before a token in its text, or -1."""
    shares_kv: bool = False
    """Whether later layers reuse this layer's keys and values. The decoder fills this in."""
    shared_kv: Mapping[int, tuple[Any, Any]] = {}
    """By the number of such a layer: its keys and values for these tokens, and its cache, if any.
    """


class LayerInputs(NamedTuple):
    """These inputs differ between the layers of a stack, and are scanned over with the weights."""

    window: Int[Array, ""] | None
    rope: Int[Array, ""] | None
    """An index into `Context.rotations`, or None if that has only one entry."""
    hook: Any
    cache: Any
    embedding: Float[Array, "rows length width"] | None
    stack_index: Int[Array, ""] | None = None
    """The layer's index in its stack, given only where a MoE continues a cache."""
    stack: Any = None
    """With `stack_index`, the `Layer` that holds the whole stack. It is not scanned over."""

    def rotate(self, x: Heads, context: Context) -> Heads:
        """Apply this layer's RoPE, if it has one."""
        rotated = [x if rotation is None else rotation(x) for rotation in context.rotations]
        return rotated[0] if self.rope is None else lax.select_n(self.rope, *rotated)
