"""The commands `jaxrm score` and `serve`, and the flags that they share with `eval`."""

import dataclasses
import json
import os
import sys
from typing import Literal

import tyro

from jaxrm.cli.arguments import call_with_flags
from jaxrm.cli.imports import import_transformers_without_torch
from jaxrm.errors import RunError, UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.json_files import finite_or_null
from jaxrm.loading.options import ScoreOptions
from jaxrm.parallel.signals import stop_requests
from jaxrm.server.config import ServerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelArguments(ScoreOptions):
    """The flags of every command that scores."""

    model: tyro.conf.Positional[str]
    """An export, a run folder, a checkpoint or a hub id."""
    reduce: Literal["min", "product", "last"] | None = None
    """How a solution's step scores become one score. By default `min` for a process model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileArguments(ModelArguments):
    """The flags of every command that scores records."""

    layout: str = ""
    """How to read a record. By default the columns tell."""
    columns: str = ""
    """Your names for the layout's columns, as chosen=good,rejected=bad."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreCommand(FileArguments):
    """Print one JSON line for each record, in order."""

    file: tyro.conf.Positional[str]
    """The records: a file, a glob, a folder, a hub data set, or - for standard input."""
    ids: bool = False
    """Also print the token ids that were scored."""
    turns: bool = False
    """Also print, for each assistant's turn, the score of the chat that ends with it."""


def score(argv: list[str]) -> None:
    options = call_with_flags(ScoreCommand, argv, "jaxrm score")
    import_transformers_without_torch()
    engine = InferenceEngine(options.model, **ScoreOptions.among(options))
    tally = engine.tally()
    lines = engine.score_records(
        options.file,
        ids=options.ids,
        reduce=options.reduce,
        turns=options.turns,
        tally=tally,
        layout=options.layout,
        columns=options.columns,
    )
    for line in lines:
        print(json.dumps(finite_or_null(line)))
    if failed := tally.counts["error"]:
        raise RunError(f"Records without a score: {failed:,}. Their lines have the key `error`.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeCommand(ServerConfig, ModelArguments):
    """Serve a model: /score, /get_reward, /classify, /pooling, and for a judge /v1/systemone."""

    reference: tyro.conf.Suppress[None] = None


def serve(argv: list[str]) -> None:
    options = call_with_flags(ServeCommand, argv, "jaxrm serve")
    import_transformers_without_torch()
    try:
        from jaxrm.server.run import Server
    except ImportError as error:
        raise UserError(
            f"The server needs an extra: pip install 'jaxrm[serve]' ({error})."
        ) from None

    key = options.api_key or os.environ.get("JAXRM_API_KEY", "")
    engine = InferenceEngine(options.model, **ScoreOptions.among(options))
    server = Server(engine, dataclasses.replace(options, api_key=key))
    with stop_requests() as stop:  # uvicorn raises a signal again once it has finished.
        server.run()
    sys.exit(128 + stop.signal if stop.signal else 0)
