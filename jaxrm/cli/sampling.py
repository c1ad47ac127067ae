"""This module has the commands `jaxrm generate`, `jaxrm label` and `jaxrm search`."""

import dataclasses
import json
from typing import Any, TypeVar

import tyro

from jaxrm.cli.arguments import call_with_flags
from jaxrm.cli.progress import progress_display
from jaxrm.data.forms import with_line_breaks
from jaxrm.errors import UserError
from jaxrm.json_files import finite_or_null
from jaxrm.loading.options import LoadOptions, Quantize, Side
from jaxrm.remote import is_url
from jaxrm.sampling.generator import GenerateParams, generate_lines, open_policy
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Policy
from jaxrm.sampling.settings import SERVER_TIMEOUT, SamplingParams
from jaxrm.solving.settings import LabelParams, SearchParams

Settings = TypeVar("Settings", bound=SamplingParams)

_SHARED_FLAGS = (
    "mesh",
    "cpu_devices",
    "dtype",
    "matmul",
    "attention",
    "timeout",
    "allow_omissions",
)
_VERIFIER_FLAGS = ("truncate", "reference", "weights", "verdict_tokens", "verdict_prompt")
_PREFIXED_FLAGS = ("max_length", "as_chat", "base", "quantize")
"""In a search, the verifier has these flags with --verifier- before them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyOptions(LoadOptions):
    """Every command that samples has these flags."""

    model: tyro.conf.Positional[str]
    """A causal LM (an export, a run folder, a checkpoint or a hub id), or the URL of an
    OpenAI-compatible completions server. A server's key is read from OPENAI_API_KEY."""
    stop: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    r"""A text at which a sample ends. It is left out of the sample. Repeat the flag for several
    texts. \n is a line break, unless a lowercase letter follows it."""
    tokenizer: str | None = None
    """For a server: the folder or hub id of the model that it serves. Chats need its template."""
    served_model: str | None = None
    """For a server with several models: the name of the one to use."""
    timeout: float = SERVER_TIMEOUT
    """For how many seconds a request to a server is retried."""

    def policy(self) -> Policy:
        server_options = {
            name: getattr(self, name) for name in ("tokenizer", "served_model", "timeout")
        }
        return open_policy(self.model, **LoadOptions.among(self), **server_options)

    def settings(self, kind: type[Settings]) -> Settings:
        r"""Return these flags as the parameters `kind`, with each \n turned into a line break."""
        values: dict[str, Any] = vars(self) | {"stop": tuple(map(with_line_breaks, self.stop))}
        if values.get("step_separator"):
            values["step_separator"] = with_line_breaks(values["step_separator"])
        return kind.from_mapping(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(PolicyOptions, GenerateParams):
    """Continue prompts, or answer questions from documents. Prints one JSON line for each."""

    file: tyro.conf.Positional[str] = ""
    """The records: a file, a glob, a folder, a hub data set, or - for standard input. Each has a
    prompt, messages or a text. For a document encoder, each has a question and a document."""
    prompt: str | None = None
    """One prompt or question, in place of a file."""
    document: str | None = None
    """The passage for --prompt, if the model has a document encoder."""


def generate(argv: list[str]) -> None:
    options = call_with_flags(GenerateOptions, argv, "jaxrm generate")
    if bool(options.file) == (options.prompt is not None):
        raise UserError("Give either a file of records or --prompt.")
    settings, policy = options.settings(GenerateParams), options.policy()
    has_encoder = isinstance(policy, LocalPolicy) and policy.engine.definition.extension is not None
    if (has_encoder and not options.file) != (options.document is not None):
        raise UserError("--document goes with --prompt and a document encoder, which needs both.")
    records = options.file or [{"question": options.prompt, "document": options.document}]
    for line in generate_lines(policy, records, settings):
        print(json.dumps(finite_or_null(line)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions(PolicyOptions, LabelParams):
    """Sample solutions, check them, and print labelled records that `jaxrm train` reads."""

    file: tyro.conf.Positional[str]
    """The problems: a file, a glob, a folder, a hub data set, or - for standard input. Each has a
    question or a prompt, and an answer or a ground_truth."""


def label(argv: list[str]) -> None:
    from jaxrm.solving import commands

    options = call_with_flags(LabelOptions, argv, "jaxrm label")
    settings, policy = options.settings(LabelParams), options.policy()
    with progress_display() as display:
        for result in commands.label(
            policy, options.file, settings, settings.check, display.problems
        ):
            if not settings.output:
                print(result.text(), end="", flush=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(PolicyOptions, SearchParams):
    """Solve problems with a policy and a verifier. Prints one JSON line for each."""

    verifier: tyro.conf.Positional[str]
    """Any model that `jaxrm score` takes, or the URL of a `jaxrm serve`."""
    file: tyro.conf.Positional[str]
    """The problems: a file, a glob, a folder, a hub data set, or - for standard input. Each has a
    question or a prompt. If it has an answer or a ground_truth, the pick is checked too."""
    verifier_max_length: int | None = None
    """The same as --max-length, for the verifier."""
    verifier_as_chat: bool | None = None
    """The same as --as-chat, for the verifier."""
    verifier_base: str | None = None
    """The same as --base, for the verifier."""
    verifier_quantize: Quantize | None = None
    """The same as --quantize, for the verifier."""
    truncate: Side | None = None
    """Which part to cut from a text that is too long for the verifier."""
    reference: str | None = None
    """If the verifier is a causal LM: score by its log-probability ratio to this model."""
    weights: str | None = None
    """Combine the verifier's outputs into one score, as in helpfulness=1,verbosity=-0.2."""
    verdict_tokens: tuple[str, str] | None = None
    """If the verifier is a causal LM: two words, such as No Yes. The score is the second word's
    logit minus the first's."""
    verdict_prompt: str | None = None
    """If the verifier is a causal LM: the question that it is asked after the solution."""


def search(argv: list[str]) -> None:
    from jaxrm.solving import commands
    from jaxrm.solving.verifier import open_verifier

    options = call_with_flags(SearchOptions, argv, "jaxrm search")
    is_for_verifier = is_url(options.model) and not is_url(options.verifier)
    of_policy = dataclasses.replace(options, matmul="default") if is_for_verifier else options
    settings, policy = options.settings(SearchParams), of_policy.policy()
    loading = {name: getattr(options, name) for name in _SHARED_FLAGS + _VERIFIER_FLAGS}
    loading |= {name: getattr(options, f"verifier_{name}") for name in _PREFIXED_FLAGS}
    verifier = open_verifier(options.verifier, settings, **loading)
    with progress_display() as display:
        results = commands.search(
            policy, verifier, options.file, settings, settings.check, display.problems
        )
        for result in results:
            if not settings.output:
                print(result.text(), end="", flush=True)
