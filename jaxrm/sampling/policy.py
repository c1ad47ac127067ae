"""What continues texts: a model here, or a server."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jaxrm.data.example import Ints
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.sampling.settings import Sampling

End = Literal["stop", "step", "length"]
"""An end token or a stop text; a step's separator; the limit of tokens."""


class Prompt(NamedTuple):
    ids: Ints
    side_input: Ints | None = None
    """Padded to one length for all prompts, as in `Readouts`."""
    stop_state: int = 0
    """The state in which it leaves the `Automaton` of stops."""


class Request(NamedTuple):
    prompt: Rendered | Prompt
    record: int
    """It seeds the samples. A record's requests go to the devices that hold its prefixes."""
    samples: int
    limit: int
    """The most tokens in a sample."""
    draw: int = 0
    """With `record`, it seeds the samples."""
    joins: bool = True
    """Whether a sample is decoded as it follows its prompt, and so keeps a leading space."""
    begun: str = ""
    """The reply so far, with which the prompt ends. A stop text may have begun in it."""
    where: str = ""
    """The record's file and line."""


class Sample(NamedTuple):
    text: str
    """If a stop text ended it, up to the end of that."""
    end: End
    tokens: int
    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    stop: str = ""
    """The stop text that ended it."""
    no_room: str = ""
    """If not one token fits after the prompt, the cause."""

    def after(self, begun: str = "") -> str:
        """The whole reply, without its stop text."""
        reply = begun + self.text
        return reply[: max(len(reply) - len(self.stop), 0)]


class Policy(Protocol):
    name: str
    devices: int
    """A server counts as one."""

    @property
    def tokenization(self) -> Tokenization | None:
        """None for a server whose tokenizer is not known."""

    def identity(self) -> dict[str, Any]:
        """What tells it from another model of its name."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """With a `separator`, each sample is one step."""
