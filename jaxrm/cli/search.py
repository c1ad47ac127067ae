"""`jaxrm search`"""

import dataclasses

import tyro

from jaxrm.cli.arguments import parse_options
from jaxrm.cli.policies import PolicyOptions
from jaxrm.cli.progress import progress_display
from jaxrm.inference.options import Quantize, Side
from jaxrm.solving import commands
from jaxrm.solving.settings import Searching
from jaxrm.solving.verifier import open_verifier

_OF_BOTH = ("mesh", "cpu_devices", "dtype", "attention", "timeout")
_OF_VERIFIER = ("truncate", "reference", "weights", "verdict_tokens", "verdict_prompt")
_OWN = ("max_length", "as_chat", "base", "quantize")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions, Searching):
    """Solve problems with a policy and a verifier. Prints one JSON line for each."""

    verifier: tyro.conf.Positional[str]
    """Any model that `jaxrm score` takes, or the URL of a `jaxrm serve`."""
    file: tyro.conf.Positional[str]
    """Problems, each with a question or a prompt, and perhaps an answer or a ground_truth. A file,
    a glob, a folder, a hub data set, or - for standard input."""
    verifier_max_length: int | None = None
    """--max-length, for the verifier."""
    verifier_as_chat: bool | None = None
    """--as-chat, for the verifier."""
    verifier_base: str | None = None
    """--base, for the verifier."""
    verifier_quantize: Quantize | None = None
    """--quantize, for the verifier."""
    truncate: Side | None = None
    """Whether a text that is too long for the verifier loses its start or its end."""
    reference: str | None = None
    """If the verifier is a causal LM: score by its log-probability ratio to this model."""
    weights: str | None = None
    """Join the verifier's outputs into one score, as in helpfulness=1,verbosity=-0.2."""
    verdict_tokens: tuple[str, str] | None = None
    """If the verifier is a causal LM: score by the second word's logit less the first's: No Yes."""
    verdict_prompt: str | None = None
    """The question that a verdict answers, after the solution."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm search")
    settings, policy = options.settings(Searching), options.policy()
    loading = {name: getattr(options, name) for name in _OF_BOTH + _OF_VERIFIER}
    loading |= {name: getattr(options, f"verifier_{name}") for name in _OWN}
    verifier = open_verifier(options.verifier, settings, **loading)
    with progress_display() as display:
        arguments = policy, verifier, options.file, settings, settings.check
        for done in commands.search(*arguments, display.problems):
            if not settings.output:
                print(done.text(), end="", flush=True)
