"""The flags of every command that samples."""

import dataclasses
import re
from typing import TypeVar

import tyro

from jaxrm.inference.options import Loading
from jaxrm.sampling.generator import open_policy
from jaxrm.sampling.policy import Policy
from jaxrm.sampling.settings import Sampling

Settings = TypeVar("Settings", bound=Sampling)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyOptions(Loading):
    model: tyro.conf.Positional[str]
    """A causal LM (an export, a run folder, a checkpoint or a hub id), or the URL of an
    OpenAI-compatible completions server. A server's key is read from OPENAI_API_KEY."""
    stop: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    r"""A text that ends a sample, and is left out of it. Repeat the flag for several. \n is a line
    break, unless a small letter follows it."""
    tokenizer: str | None = None
    """For a server: the served model's folder or hub id, which chats need for their template."""
    served_model: str | None = None
    """For a server that has several models: the name of one."""
    timeout: float = 600
    """Seconds for which a request to a server is tried."""

    def policy(self) -> Policy:
        of_server = {name: getattr(self, name) for name in ("tokenizer", "served_model", "timeout")}
        return open_policy(self.model, **Loading.among(self), **of_server)

    def settings(self, kind: type[Settings]) -> Settings:
        """Of a command's options that have these fields too."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}
        if given.get("step_separator"):
            given["step_separator"] = _with_line_breaks(given["step_separator"])
        given["stop"] = tuple(map(_with_line_breaks, self.stop))
        return kind(**given)


def _with_line_breaks(text: str) -> str:
    r"""A shell passes '\n' as two characters. LaTeX's \neq stays as it is."""
    return re.sub(r"\\n(?![a-z])", "\n", text)
