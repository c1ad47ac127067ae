"""`jaxrm score`"""

import dataclasses
import json

from jaxrm.cli.arguments import FileOptions, parse_options
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce
from jaxrm.json_files import finite_or_null


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(FileOptions):
    """Print one JSON line for each record, in order."""

    ids: bool = False
    """Also print the token ids that were scored."""
    reduce: Reduce = "min"
    """How a process reward model's step scores become one score."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm score")
    engine = InferenceEngine(**options.loading())
    lines = engine.lines(ids=options.ids, reduce=options.reduce)
    examples = engine.read(
        options.file, scoring=True, layout=options.layout, columns=options.columns
    )
    for line in engine.score(examples, lines):
        print(json.dumps(finite_or_null(line)))
