"""`jaxrm generate`, `label` and `search`"""

import dataclasses
import json
from typing import TypeVar

import tyro

from jaxrm.cli.arguments import parse_options
from jaxrm.cli.progress import progress_display
from jaxrm.data.forms import with_line_breaks
from jaxrm.errors import UserError
from jaxrm.inference.options import LoadOptions, Quantize, Side
from jaxrm.json_files import finite_or_null
from jaxrm.sampling.generator import GenerateParams, lines, open_policy
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Policy
from jaxrm.sampling.settings import Sampling
from jaxrm.solving.settings import Labelling, Searching

Settings = TypeVar("Settings", bound=Sampling)

_OF_BOTH = ("mesh", "cpu_devices", "dtype", "attention", "timeout", "allow_omissions")
_OF_VERIFIER = ("truncate", "reference", "weights", "verdict_tokens", "verdict_prompt")
_OF_EACH = ("max_length", "as_chat", "base", "quantize")
"""In a search, the verifier has these flags with --verifier- before them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyOptions(LoadOptions):
    """The flags of every command that samples."""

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
        return open_policy(self.model, **LoadOptions.among(self), **of_server)

    def settings(self, kind: type[Settings]) -> Settings:
        """Of a command's options that have these fields too."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}
        if given.get("step_separator"):
            given["step_separator"] = with_line_breaks(given["step_separator"])
        given["stop"] = tuple(map(with_line_breaks, self.stop))
        return kind(**given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(PolicyOptions, GenerateParams):
    """Continue prompts, or answer questions from documents. Prints one JSON line for each."""

    file: tyro.conf.Positional[str] = ""
    """Records with a prompt, messages or text; for a document encoder, a question and a document.
    A file, a glob, a folder, a hub data set, or - for standard input."""
    prompt: str | None = None
    """One prompt or question, in place of a file."""
    document: str | None = None
    """The passage for --prompt, if the model has a document encoder."""


def generate(argv: list[str]) -> None:
    options = parse_options(GenerateOptions, argv, "jaxrm generate")
    if bool(options.file) == (options.prompt is not None):
        raise UserError("Give either a file of records or --prompt.")
    settings, policy = options.settings(GenerateParams), options.policy()
    has_encoder = isinstance(policy, LocalPolicy) and policy.engine.model.extension is not None
    if (has_encoder and not options.file) != (options.document is not None):
        raise UserError("--document goes with --prompt and a document encoder, which needs both.")
    records = options.file or [{"question": options.prompt, "document": options.document}]
    for line in lines(policy, records, settings):
        print(json.dumps(finite_or_null(line)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions(PolicyOptions, Labelling):
    """Sample solutions, check them, and print labelled records that `jaxrm train` reads."""

    file: tyro.conf.Positional[str]
    """Problems, each with a question or a prompt, and an answer or a ground_truth. A file, a glob,
    a folder, a hub data set, or - for standard input."""


def label(argv: list[str]) -> None:
    from jaxrm.solving import commands

    options = parse_options(LabelOptions, argv, "jaxrm label")
    settings, policy = options.settings(Labelling), options.policy()
    with progress_display() as display:
        for done in commands.label(
            policy, options.file, settings, settings.check, display.problems
        ):
            if not settings.output:
                print(done.text(), end="", flush=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(PolicyOptions, Searching):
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


def search(argv: list[str]) -> None:
    from jaxrm.solving import commands
    from jaxrm.solving.verifier import open_verifier

    options = parse_options(SearchOptions, argv, "jaxrm search")
    settings, policy = options.settings(Searching), options.policy()
    loading = {name: getattr(options, name) for name in _OF_BOTH + _OF_VERIFIER}
    loading |= {name: getattr(options, f"verifier_{name}") for name in _OF_EACH}
    verifier = open_verifier(options.verifier, settings, **loading)
    with progress_display() as display:
        arguments = policy, verifier, options.file, settings, settings.check
        for done in commands.search(*arguments, display.problems):
            if not settings.output:
                print(done.text(), end="", flush=True)
