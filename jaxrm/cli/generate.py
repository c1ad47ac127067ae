"""`jaxrm generate`"""

import dataclasses
import json

import tyro

from jaxrm.cli.arguments import parse_options
from jaxrm.cli.policies import PolicyOptions
from jaxrm.errors import UserError
from jaxrm.json_files import finite_or_null
from jaxrm.sampling.generator import Generation, lines
from jaxrm.sampling.local_policy import LocalPolicy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions, Generation):
    """Continue prompts, or answer questions from documents. Prints one JSON line for each."""

    file: tyro.conf.Positional[str] = ""
    """Records with a prompt, messages or text; for a document encoder, a question and a document.
    A file, a glob, a folder, a hub data set, or - for standard input."""
    prompt: str | None = None
    """One prompt or question, in place of a file."""
    document: str | None = None
    """The passage for --prompt, if the model has a document encoder."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm generate")
    if bool(options.file) == (options.prompt is not None):
        raise UserError("Give either a file of records or --prompt.")
    settings, policy = options.settings(Generation), options.policy()
    has_encoder = isinstance(policy, LocalPolicy) and policy.engine.model.extension is not None
    if (has_encoder and not options.file) != (options.document is not None):
        raise UserError("--document goes with --prompt and a document encoder, which needs both.")
    records = options.file or [{"question": options.prompt, "document": options.document}]
    for line in lines(policy, records, settings):
        print(json.dumps(finite_or_null(line)))
