"""What continues texts: a model here, or a server."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.errors import UserError
from jaxrm.remote import is_url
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


def open_policy(name: str | Path, **options: Any) -> Policy:
    """`options` are `ServerPolicy`'s for a URL, and else `InferenceEngine`'s. None is no option."""
    options = {key: value for key, value in options.items() if value is not None}
    if is_url(name):
        from jaxrm.sampling.server_policy import ServerPolicy

        if own := [key for key in ("base", "quantize") if key in options]:
            raise UserError(f"--{own[0]} is for a model that jaxrm loads, and {name} is a server.")
        wanted = ("tokenizer", "served_model", "timeout", "as_chat")
        return ServerPolicy(str(name), **{key: options[key] for key in wanted if key in options})
    from jaxrm.inference.engine import InferenceEngine
    from jaxrm.sampling.local_policy import LocalPolicy

    if theirs := [key for key in ("tokenizer", "served_model") if key in options]:
        raise UserError(f"--{theirs[0].replace('_', '-')} is for a server, and {name} is no URL.")
    options.pop("timeout", None)
    return LocalPolicy(InferenceEngine(name, **options))
