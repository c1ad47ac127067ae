"""Score and evaluate records with a trained model, from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrm.data.config import SpecialTokens
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from jaxrm.inference.lines import Reduce
from jaxrm.loading.model import Model
from jaxrm.loading.options import ComputeType, Quantize, Side
from jaxrm.models.config import Matmul
from jaxrm.nn.attention import AttentionChoice

Records = str | Path | Iterable[str | Mapping[str, Any]]


class Scorer:
    """Scores and evaluates records as `jaxrm score` and `jaxrm eval` do.

    Texts are tokenized as they were in training, and a prefix that they share is computed once.
    An option that is None has the value that the model trained with.

    Args:
        model: An export, a run folder, a checkpoint or a hub id. Or a `Model`, whose present
            weights are then used at each call, on its own mesh.
        max_length: The most tokens in a text.
        truncate: Whether a longer text loses its start ("left"), its end or its middle.
        as_chat: Whether a plain prompt and its response are rendered as the turns of a chat.
        special_tokens: Whether a control token that a text spells is that token ("parse"), stays
            "text", or stays text where it could forge a chat's turn ("auto").
        allow_omissions: Go on without a part of a record that the chat template would drop.
        step_separator: What follows each step of a solution.
        weights: Join the model's outputs into one score, as in {"helpfulness": 1, "verbosity": -1}.
        reference: Score with a causal LM, by its log-probability ratio to this other model.
        verdict_tokens: A judge's words for no and yes, by default ("No", "Yes"). A verdict is the
            logit of the second less that of the first.
        verdict_prompt: The question that a verdict answers, after each record. It may name columns,
            as in "{reference}". With "{criterion}", it is asked for each criterion of a rubric.
        pairwise: Show a judge both responses of a pair, in both orders, and average.
        temperature: What a judge's logits are divided by.
        base: The model that a state dict belongs to, or where an adapter's base is now.
        quantize: How the base was held when an adapter from elsewhere was trained.
        mesh: The sizes of dp, fsdp, cp and tp. By default a model that fits is replicated.
        cpu_devices: Emulate this many devices on the CPU.
        dtype: The compute type. By default it is bfloat16 on accelerators that have it.
        matmul: With "fp8", the layers' GEMMs run in FP8. That changes scores noticeably.
        attention: The attention backend.
    """

    def __init__(
        self,
        model: str | Path | Model,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
        as_chat: bool | None = None,
        special_tokens: SpecialTokens | None = None,
        allow_omissions: bool | None = None,
        step_separator: str | None = None,
        weights: str | Mapping[str, float] | None = None,
        reference: str | Path | None = None,
        verdict_tokens: tuple[str, str] | None = None,
        verdict_prompt: str | None = None,
        pairwise: bool = False,
        temperature: float | None = None,
        base: str | Path | None = None,
        quantize: Quantize | None = None,
        mesh: str = "auto",
        cpu_devices: int | None = None,
        dtype: ComputeType = "auto",
        matmul: Matmul = "default",
        attention: AttentionChoice | None = None,
    ) -> None:
        self._options = {k: v for k, v in locals().items() if k not in ("self", "model")}
        self._model = model
        self._open()

    def _open(self) -> None:
        self._setup = getattr(self._model, "setup", None)
        self._opened = InferenceEngine(self._model, **self._options)

    @property
    def _engine(self) -> InferenceEngine:
        """The engine, which is made anew if a trainer has since changed how texts are read."""
        if getattr(self._model, "setup", None) is not self._setup:
            self._open()
        return self._opened

    @property
    def output_names(self) -> tuple[str, ...]:
        """A name for each number in a `score`."""
        return self._engine.output_names

    def score(
        self,
        records: Records,
        *,
        ids: bool = False,
        reduce: Reduce | None = None,
        turns: bool = False,
        layout: Any = "",
        columns: str = "",
    ) -> list[dict[str, Any]]:
        """Return a dict for each record, in order: the lines that `jaxrm score` prints.

        A record whose score overflows gets NaN, and the key `error`.

        Args:
            records: A file or a hub data set by its name, or the records themselves. A string in a
                list stands for `{"text": ...}`.
            ids: Add the token ids that were scored.
            reduce: How a solution's step scores become one: "min", "product" or "last".
            turns: Add `turn_scores`, the score of a chat after each of the assistant's turns.
            layout: How to read a record: a name or a `Layout`. By default its columns tell.
            columns: Your names for the layout's columns, as in "chosen=good,rejected=bad".
        """
        options: dict[str, Any] = {"turns": turns, "layout": layout, "columns": columns}
        return list(self._engine.score_records(records, ids=ids, reduce=reduce, **options))

    def evaluate(
        self,
        records: Records | None = None,
        *,
        split: str = "",
        reduce: Reduce | None = None,
        layout: Any = "",
        columns: str = "",
        against: "Scorer | None" = None,
        records_file: str | Path | None = None,
    ) -> dict[str, Any]:
        """Return `count` and the task's metrics, as `jaxrm eval --json` prints them.

        Args:
            records: Labelled records, as for `score`. By default those that its run held out.
            split: Which of the run's sets to take, such as "test".
            reduce: As for `score`.
            layout: As for `score`.
            columns: As for `score`.
            against: Another model to compare with, on the same records.
            records_file: A file to write each record's scores and loss to, worst first.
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
