"""Score and evaluate records with a trained model, from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from jaxrm.inference.lines import Reduce

Records = str | Path | Iterable[str | Mapping[str, Any]]


class Scorer:
    """A model on a mesh, ready to score.

    `model` is an export, a run folder, a checkpoint or a hub id. Texts are encoded as they were in
    training. `options` are the flags of `jaxrm score` that say how the model is loaded, as in
    `max_length=2048`: the fields of `jaxrm.inference.options.ScoreOptions`.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self._engine = InferenceEngine(model, **options)
        self.encoder = self._engine.tokenization
        """Turns texts into the ids that are scored."""
        self.output_names = self._engine.output_names
        """One name for each number in a `score`."""

    def score(
        self,
        records: Records,
        *,
        ids: bool = False,
        reduce: Reduce | None = None,
        turns: bool = False,
        layout: str = "",
        columns: str = "",
    ) -> list[dict[str, Any]]:
        """One result for each record, in order: the lines that `jaxrm score` prints.

        `records` names a source, or is a list of records. A string in a list is `{"text": ...}`.
        `reduce` makes one score of a solution's step scores. `turns` adds `turn_scores`. A record
        whose score overflows gets NaN, and the key `error`.
        """
        options: dict[str, Any] = {"turns": turns, "layout": layout, "columns": columns}
        return list(self._engine.score_records(records, ids=ids, reduce=reduce, **options))

    def evaluate(
        self,
        records: Records | None = None,
        *,
        split: str = "",
        reduce: Reduce | None = None,
        layout: str = "",
        columns: str = "",
        against: "Scorer | None" = None,
        records_file: str | Path | None = None,
    ) -> dict[str, Any]:
        """`count` and the task's metrics, as `jaxrm eval --json` prints them.

        Without `records` it takes those that the model's run held out, and `split` is as `--split`.
        `against` is another model to compare with, and `records_file` is as `--records`.
        """
        if not isinstance(against, Scorer | None):
            raise UserError(f"against should be a Scorer, as in jaxrm.Scorer({against!r}).")
        return evaluate(
            self._engine,
            records,
            split=split,
            reduce=reduce,
            against=against._engine if against else None,
            records_file=records_file,
            layout=layout,
            columns=columns,
        )
