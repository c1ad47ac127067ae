"""Turn the records of a `Trainer`'s steps into read-outs, by the rules that the first settles."""

import contextlib
import dataclasses
import logging
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.config.inputs import make_tokenization, objective_of, refuse_conflicts
from jaxrm.config.run import IN_MEMORY, Config
from jaxrm.data import sources
from jaxrm.data.config import Records
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.prepare import load_examples, load_splits
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.loading.inheritance import inherit
from jaxrm.loading.model import Model, ModelSetup
from jaxrm.objectives.base import Objective
from jaxrm.objectives.stored import describe
from jaxrm.training import compatibility
from jaxrm.training.optimizer import Arrays
from jaxrm.training.saving import LINEAGE, lineage_of

logger = logging.getLogger(__name__)


class BatchReader:
    """Reads each batch as a run would read its data.

    A run sees all its data before it decides whether plain prompts are chats, how replies are
    rendered and what its outputs are called. Here the first step that succeeds decides that.
    """

    def __init__(self, model: Model, config: Config, saved: Checkpoint | None = None) -> None:
        """Go on with the format of `saved`, of the model's earlier training, or of its files."""
        self._model, self._saved = model, saved
        definition, setup = model.definition, model.setup
        history: Any = saved or (setup if setup.progress else None)
        resolved, base, self._inherited = inherit(config, history, definition.base)
        # The weights are loaded already, so only a verdict's question can still change.
        question = resolved.model.verdict_prompt
        self.config = dataclasses.replace(
            resolved, model=dataclasses.replace(setup.config.model, verdict_prompt=question)
        ).override({"data.train": IN_MEMORY, "data.valid": "", "data.test": ""})
        self.objective = objective_of(self.config, self._inherited)
        refuse_conflicts(self.config, self.objective, base)
        self._refuse_missing_heads()
        self.tokenization = make_tokenization(self.config, base, self._inherited, self.objective)

        self._outputs = tuple(saved.progress.output_names) if saved else setup.score_spec.outputs
        self._outputs = self._checked_outputs(self.objective, self._outputs)
        self._score_spec = self.objective.score_spec(self._outputs)
        if saved and saved.progress.score:
            self._score_spec = self._inherited.score_spec
        self.is_settled = False
        self._first: tuple[Objective, Any, tuple[str, ...]] | None = None
        """What the latest batch would settle: its objective, tokenization and outputs."""
        self._reference_weights: Arrays | None = None
        self._warnings = _FirstOfEach()

    def to_train(self, records: Records, step: int) -> tuple[Objective, list[Readouts]]:
        """Return the objective as it is fitted to `records`, and what it reads of each."""
        examples, tokenization = self._read(records)
        objective = self.objective.for_data(examples)
        outputs = self._checked_outputs(objective, examples.label_names)
        self._fill_reference(objective, examples)
        self._first = objective, tokenization, outputs
        seed = self.config.train.seed
        items = [objective.training_readouts(e, seed, step, i) for i, e in enumerate(examples)]
        return objective, items

    def to_evaluate(self, records: Records) -> ExampleSet:
        """Return the examples of `records`, for which the objective is then ready."""
        examples, _ = self._read(records)
        objective = self.objective.for_data(examples)
        self._checked_outputs(objective, examples.label_names)
        self._fill_reference(objective, examples)
        return examples

    def settle(self) -> None:
        """Keep the decisions of the latest batch, if it is the first that has trained."""
        if not self.is_settled and self._first:
            objective, self.tokenization, self._outputs = self._first
            self._score_spec = objective.score_spec(self._outputs)
            self.is_settled = True

    def format(self) -> dict[str, Any]:
        """Return the fields of a `Progress` that say how the model reads a text."""
        return {
            "output_names": list(self._outputs),
            "score": self._score_spec.to_json(),
            "tokenization": dataclasses.asdict(self.tokenization.settings),
            "objective": describe(self.config.objective, self.objective),
        }

    def first_progress(self) -> Progress:
        """Return where training stands before this reader's first batch."""
        saved = self._saved
        fingerprints = compatibility.fingerprints_without_data(self._model.definition)
        return Progress(
            step=saved.progress.step if saved else 0,
            schedule_steps=1,
            fingerprints=fingerprints | {LINEAGE: lineage_of(saved) if saved else uuid.uuid4().hex},
            compute_type=self._model.setup.planner.dtype.name,
            **self.format(),
        )

    def setup_of(self, progress: Progress) -> ModelSetup:
        """Return the setup of the model, once it has trained on these batches."""
        return dataclasses.replace(
            self._model.setup,
            config=self.config,
            tokenization=self.tokenization,
            score_spec=self._score_spec,
            objective=progress.objective or {},
            progress=progress,
        )

    def _read(self, records: Records) -> tuple[ExampleSet, Any]:
        data, kinds, tokenization = self.config.data, self.objective.kinds, self.tokenization
        if len(self._outputs) > 1 and "labelled" in kinds and not data.attributes:
            is_named = not self._outputs[0].startswith("LABEL_")
            data = dataclasses.replace(data, attributes=self._outputs if is_named else ())
        records = _as_rows(records)
        with self._warnings.filtering():
            if self.is_settled:
                examples = load_examples(records, tokenization, config=data, kinds=kinds)
            else:
                splits = load_splits(
                    dataclasses.replace(data, train=records),
                    tokenization,
                    kinds=kinds,
                    seed=self.config.train.seed,
                    fixes_chats=self._inherited.fixes_chats,
                )
                examples, tokenization = splits.train, splits.tokenization
            if cut := np.count_nonzero(examples.column("tokens_cut")):
                logger.warning(
                    "%d of this batch's %d examples are cut to %d tokens. Pass "
                    "data=DataConfig(max_length=...) for another limit. Later cuts are not logged.",
                    cut,
                    len(examples),
                    tokenization.settings.max_length,
                )
        self._model.definition.spec.check_tokens(examples.longest_text, examples.max_id)
        return examples, tokenization

    def _refuse_missing_heads(self) -> None:
        definition, objective = self._model.definition, self.objective
        if objective.uses_head != (definition.head is not None):
            advice = "with outputs=1" if objective.uses_head else "a causal LM, without `outputs`"
            raise UserError(f"For the objective {objective.title}, load {advice}.")
        if objective.uses_logits != definition.logits and not definition.spec.tied:
            raise UserError(
                f"For the objective {objective.title}, load the model with "
                f"lm_head={objective.uses_logits}."
            )

    def _checked_outputs(self, objective: Objective, labels: tuple[str, ...]) -> tuple[str, ...]:
        outputs = objective.output_names(labels, self._outputs)
        if objective.uses_head and len(outputs) != len(self._outputs):
            raise UserError(
                f"The model has {len(self._outputs)} outputs, but {objective.title} needs "
                f"{len(outputs)} ({', '.join(outputs)}). For several labels, load "
                "the model with their columns' names as `outputs`."
            )
        return outputs

    def _fill_reference(self, objective: Objective, examples: ExampleSet) -> None:
        """Score new texts with the weights from before training, of which a copy is then kept."""
        if objective.reference is None:
            return
        model = self._model
        if self._reference_weights is None:
            self._reference_weights = model.initial_weights(model.definition.trainable)
        forward = model.setup.planner.scoring_pass(examples.longest_text)
        weights = model.weights | self._reference_weights
        missing = objective.reference.missing(map(objective.readouts, examples))
        objective.reference.compute(missing, lambda items: forward.run(weights, items))


def _as_rows(records: Any) -> Any:
    """Return a slice of a `datasets.Dataset`, which is a dict of columns, as a list of records."""
    if not isinstance(records, Mapping) or sources.is_dataset(records):
        return records
    sizes = {len(column) if isinstance(column, list) else None for column in records.values()}
    if len(sizes) != 1 or None in sizes:
        raise UserError("A batch should be a list of records, or a dict of equally long columns.")
    return [dict(zip(records, row, strict=True)) for row in zip(*records.values(), strict=True)]


class _FirstOfEach(logging.Filter):
    """Lets each kind of message about the data pass once, and not at every step."""

    _LOGGERS = (__name__, "jaxrm.data.reader", "jaxrm.data.prepare", "jaxrm.data.user_layout")

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        kind = re.sub(r"[\d,]+", "", record.getMessage())
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new

    @contextlib.contextmanager
    def filtering(self) -> Iterator[None]:
        for name in self._LOGGERS:
            logging.getLogger(name).addFilter(self)
        try:
            yield
        finally:
            for name in self._LOGGERS:
                logging.getLogger(name).removeFilter(self)
