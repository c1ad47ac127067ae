"""What a layer is told besides its input: of the whole batch, and of its own place in the model."""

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
    """Lets weights beside the decoder add to the result of each layer's attention."""

    @property
    def layers(self) -> Any:
        """A tree of arrays, each with a leading axis over the decoder's layers."""

    def attend(self, q: Heads, attention: Any, own: Any) -> Heads:
        """`attention` is the layer's module, and `own` its entry of `layers`."""


class Context(NamedTuple):
    """In a layer, `rotations` and `texts` are of the device's own tokens, as the layer's input is.

    `positions`, `subtree_end` and `parents` are of whole rows. See `jaxrm.nn.exchange`.
    """

    execution: Execution
    positions: Tokens
    subtree_end: Tokens | None
    """None where rows continue a cache: by one new token each, or by many with `ages`."""
    capacity: int = 0
    """If above 0, layers return what a cache keeps, and no text is longer than this."""
    hook: AttentionHook | None = None
    rotations: Sequence[Rotation | None] = ()
    """For each RoPE that the layer's stack has. The decoder fills this in."""
    parents: Tokens | None = None
    """The slot of each token's parent, or -1. The decoder fills this in if a layer needs it."""
    texts: Tokens | None = None
    """How many texts each slot is in, which is 0 for padding. None stands for one everywhere."""
    prompt_lengths: Int[Array, "rows 1"] | None = None
    """Where a row continues the cache: how many of its tokens are in the shared part."""
    ages: Int[Array, "rows length keys"] | None = None
    """Where rows continue a `Past`: how far before a token each key lies in its text, or -1."""
    lends: bool = False
    """Whether the layer returns its keys and values for later layers. The decoder fills this in."""
    lent: Mapping[int, tuple[Any, Any]] = {}
    """By such a layer's number: its keys and values for these tokens, and its cache, if any."""


class LayerInputs(NamedTuple):
    """What differs between the layers of a stack besides their weights. It is scanned over."""

    window: Int[Array, ""] | None
    rope: Int[Array, ""] | None
    """A place in `Context.rotations`; None if that has only one."""
    hook: Any
    cache: Any
    embedding: Float[Array, "rows length width"] | None
    place: Int[Array, ""] | None = None
    """In its stack. Only a layer that continues a cache is told."""
    stack: Any = None
    """With `place`: the `Layer` that holds the whole stack's weights. This is not scanned over."""

    def rotate(self, x: Heads, context: Context) -> Heads:
        turned = [x if rotation is None else rotation(x) for rotation in context.rotations]
        return turned[0] if self.rope is None else lax.select_n(self.rope, *turned)
