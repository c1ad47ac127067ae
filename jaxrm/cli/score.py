"""`jaxrm score`"""

import dataclasses
import json

from jaxrm.cli.arguments import FileOptions, parse_options
from jaxrm.errors import RunError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.options import Scoring
from jaxrm.json_files import finite_or_null


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(FileOptions):
    """Print one JSON line for each record, in order."""

    ids: bool = False
    """Also print the token ids that were scored."""
    turns: bool = False
    """Also print, for each assistant's turn, the score of the chat that ends with it."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm score")
    engine = InferenceEngine(options.model, **Scoring.among(options))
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
