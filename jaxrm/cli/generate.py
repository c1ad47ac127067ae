"""`jaxrm generate`"""

import dataclasses
import json

import tyro

from jaxrm.cli.arguments import ModelOptions, parse_options
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.generation import Generator
from jaxrm.inference.sampler import Sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Sampling, ModelOptions):
    """Continue prompts, or answer questions from documents. Prints one JSON line for each."""

    file: tyro.conf.Positional[str] = ""
    """Records with a prompt, messages or text; for a document encoder, a question and a document.
    A file, a glob, a folder, a hub data set, or - for standard input."""
    prompt: str | None = None
    """One prompt or question, in place of a file."""
    document: str | None = None
    """The passage for --prompt, if the model has a document encoder."""
    ids: bool = False
    """Also print the new token ids."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm generate")
    if bool(options.file) == (options.prompt is not None):
        raise UserError("Give either a file of records or --prompt.")
    generator = Generator(InferenceEngine(**options.loading()), options)
    needs_document = generator.engine.model.extension is not None and not options.file
    if needs_document != (options.document is not None):
        raise UserError("--document goes with --prompt and a document encoder, which needs both.")
    records = options.file or [{"question": options.prompt, "document": options.document}]
    for line in generator.generate(generator.read(records)):
        print(json.dumps({key: line[key] for key in line if options.ids or key != "ids"}))
