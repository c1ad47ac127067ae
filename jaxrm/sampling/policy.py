"""A policy continues texts. It is a model that jaxrm loads, or a completions server."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jaxrm.data.example import Ints
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.sampling.settings import SamplingParams

End = Literal["stop", "step", "length"]
"""Why a sample ended: an end token or a stop text, a step separator, or the token limit."""


class Prompt(NamedTuple):
    """This is a prompt as token ids."""

    ids: Ints
    side_input: Ints | None = None
    """A document's tokens, padded to one length for all prompts, as in `Readouts`."""
    stop_state: int = 0
    """The state of the `StopAutomaton` after the prompt."""


class Request(NamedTuple):
    """A request asks a policy for some samples that continue one prompt."""

    prompt: Rendered | Prompt
    record: int
    """The record's number. It seeds the samples, and picks the data shard that caches them."""
    samples: int
    limit: int
    """The most tokens in a sample."""
    draw: int = 0
    """How many requests came before this one for the record. It seeds the samples too."""
    joins: bool = True
    """Whether a sample is decoded as a continuation, and so keeps a leading space."""
    response_so_far: str = ""
    """The part of the reply with which the prompt ends. A stop text may have begun in it."""
    where: str = ""
    """The record's file and line."""


class Sample(NamedTuple):
    """A sample is one continuation of a prompt."""

    text: str
    """The new text. If a stop text ended the sample, this ends with it."""
    end: End
    tokens: int
    """The number of tokens that were sampled."""
    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    stop: str = ""
    """The stop text that ended the sample, if one did."""
    no_room: str = ""
    """Why not even one token fits after the prompt. It is empty if one does."""

    def after(self, response_so_far: str = "") -> str:
        """Return `response_so_far` followed by this sample, without its stop text."""
        reply = response_so_far + self.text
        return reply[: max(len(reply) - len(self.stop), 0)]


class Policy(Protocol):
    """This is what `generate`, `label` and `search` need from a model that samples."""

    name: str
    devices: int
    """The number of devices. A server counts as one."""

    @property
    def tokenization(self) -> Tokenization | None:
        """Return how texts are tokenized, or None for a server whose tokenizer is not known."""

    def identity(self) -> dict[str, Any]:
        """Return what tells this model from another of the same name, for a journal to check."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """Return each request's samples. With a `separator`, a sample ends after one step."""
