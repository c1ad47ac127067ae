"""What continues texts: a model here, or a server."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import End

if TYPE_CHECKING:
    from jaxrm.sampling.sampler import Prompt


class Request(NamedTuple):
    prompt: "Rendered | Prompt"
    record: int
    samples: int
    limit: int
    """The most tokens in a sample."""
    draw: int = 0
    """With `record`, it seeds the samples."""
    joins: bool = True
    """Whether a sample is decoded as it follows its prompt, and so keeps a leading space."""


class Sample(NamedTuple):
    text: str
    end: End
    tokens: int
    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()


class Policy(Protocol):
    name: str

    @property
    def tokenization(self) -> Tokenization | None:
        """None for a server whose tokenizer is not known."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """With a `separator`, each sample is one step."""
