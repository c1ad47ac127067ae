"""Turn the records of a `Trainer`'s steps into read-outs, by the rules that the first settles."""

import contextlib
import dataclasses
import logging
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrm import user_code
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, device_checksums
from jaxrm.config.inputs import make_tokenization, objective_of, refuse_conflicts
from jaxrm.config.run import IN_MEMORY, Config
from jaxrm.data import sources
from jaxrm.data.config import Records
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.prepare import load_examples, load_splits
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.loading.api import refuse_moved_outputs
from jaxrm.loading.inheritance import History, inherit
from jaxrm.loading.model import Model, ModelSetup
from jaxrm.objectives.base import Objective
from jaxrm.objectives.stored import describe
from jaxrm.training import compatibility
from jaxrm.training.optimizer import Arrays
from jaxrm.training.saving import LINEAGE, lineage_of

logger = logging.getLogger(__name__)


_REFERENCE = "reference"
"""The key of the fingerprint of the weights that an objective such as DPO compares with."""


class ReadBatch(NamedTuple):
    """One step's examples, with what would be settled if they were the first to train."""

    examples: ExampleSet
    objective: Objective
    """The objective, as it is fitted to these examples."""
    tokenization: Tokenization
    outputs: tuple[str, ...]

    def items(self, seed: int, step: int) -> list[Readouts]:
        """Return what the objective reads of each example."""
        numbered = enumerate(self.examples)
        return [self.objective.training_readouts(e, seed, step, i) for i, e in numbered]

    def counts(self) -> dict[str, int]:
        """Return how many examples were truncated, and how many were left out."""
        examples = self.examples
        return {
            "truncated": int(np.count_nonzero(examples.column("tokens_cut"))),
            "dropped": sum(examples.dropped.values()) + len(examples.skipped),
        }


class BatchReader:
    """Reads each batch as a run would read its data.

    A run sees all its data before it decides whether plain prompts are chats, how replies are
    rendered and what its outputs are called. Here the first step that succeeds decides that.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        saved: Checkpoint | None = None,
        reference: Arrays | None = None,
    ) -> None:
        """Go on with the format of `saved`, of the model's earlier training, or of its files.

        An objective with a reference gets the weights `reference`, or a copy of the present ones.
        """
        self._model, self._asked, self._saved = model, config, saved
        setup = model.setup
        earlier = History(setup.config, setup.progress) if setup.progress else None
        history = History(saved.config, saved.progress) if saved else earlier
        if history and "data.max_length" not in config.chosen(by_recipe=False):
            config = config.override({"data.max_length": history.config.data.max_length})
        resolved, base, self._inherited = inherit(config, history, model.definition.base)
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
        self._keeps_score_spec = saved is not None and self._continues(saved)
        self._score_spec = self.objective.score_spec(self._outputs)
        if self._keeps_score_spec:
            self._score_spec = self._inherited.score_spec
        self._reference = reference
        if self.objective.reference is not None and reference is None:
            weights = model.weights
            self._reference = {name: jnp.copy(weights[name]) for name in model.definition.trainable}
        self.is_settled = False
        self._warnings = _FirstOfEach()

    def after(self, saved: Checkpoint) -> "BatchReader":
        """Return the reader that goes on from `saved`, with the reference that it trained with."""
        model, reference = self._model, self._reference
        before = saved.progress.fingerprints.get(_REFERENCE)
        if reference is not None and before is None and saved.config.objective.name == "dpo":
            # A run of `train` compares with the weights that it started from.
            reference = model.initial_weights(model.definition.trainable)
        elif before and reference is not None and before != self._reference_fingerprint():
            raise UserError(
                f"{saved.folder} trained against another reference. Make the trainer with the "
                "model that its training started from, and then call `load`."
            )
        return BatchReader(model, self._asked, saved, reference)

    def read(self, records: Records) -> ReadBatch:
        """Tokenize `records`, and make the objective ready for them."""
        examples, tokenization = self._tokenized(records)
        objective = self.objective.for_data(examples)
        outputs = self._checked_outputs(objective, examples.label_names)
        if objective.reference is not None:
            forward = self._model.setup.planner.scoring_pass(examples.longest_text)
            weights = self._model.weights | (self._reference or {})
            missing = objective.reference.missing(map(objective.readouts, examples))
            objective.reference.compute(missing, lambda items: forward.run(weights, items))
        return ReadBatch(examples, objective, tokenization, outputs)

    def settle(self, batch: ReadBatch) -> None:
        """Keep the decisions of `batch`, if it is the first that has trained."""
        if self.is_settled:
            return
        self.tokenization, self._outputs, self.is_settled = batch.tokenization, batch.outputs, True
        if not self._keeps_score_spec:
            self._score_spec = batch.objective.score_spec(batch.outputs)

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
        if self._reference is not None:
            fingerprints[_REFERENCE] = self._reference_fingerprint()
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

    def _tokenized(self, records: Records) -> tuple[ExampleSet, Tokenization]:
        data, kinds, tokenization = self.config.data, self.objective.kinds, self.tokenization
        if len(self._outputs) > 1 and "labelled" in kinds and not data.attributes:
            is_named = not self._outputs[0].startswith("LABEL_")  # As `transformers` names them.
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
                    "%d of this batch's %d examples are cut to %d tokens. Later cuts are only "
                    "counted, as `truncated`. For another limit, pass data={'max_length': N}.",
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
        is_harmless = definition.logits and definition.spec.tied  # It adds no weight.
        if objective.uses_logits != definition.logits and not is_harmless:
            raise UserError(
                f"For the objective {objective.title}, load the model with "
                f"lm_head={objective.uses_logits}. If it is a checkpoint, export it first."
            )

    def _checked_outputs(self, objective: Objective, labels: tuple[str, ...]) -> tuple[str, ...]:
        outputs = objective.output_names(labels, self._outputs)
        if objective.uses_head and len(outputs) != len(self._outputs):
            raise UserError(
                f"The model has {len(self._outputs)} outputs, but {objective.title} needs "
                f"{len(outputs)} ({', '.join(outputs)}). For several labels, load "
                "the model with their columns' names as `outputs`."
            )
        if objective.uses_head:
            refuse_moved_outputs(self._outputs, outputs)
        return outputs

    def _continues(self, saved: Checkpoint) -> bool:
        """Return whether `saved` has this objective's `ScoreSpec`, and warn of another loss."""
        before, now = saved.config.objective.name, self.config.objective.name
        before, now = map(user_code.without_file, (before, now))
        if before != now:
            logger.warning(
                "%s was trained with %s, and goes on with %s.", saved.folder, before, now
            )
        return before == now and bool(saved.progress.score)

    def _reference_fingerprint(self) -> str:
        checksums = device_checksums(self._reference, self._model.definition.trainable)
        return f"{sum(map(int, jax.device_get(checksums).values())):x}"


def _as_rows(records: Any) -> Any:
    """Return a batch of a `datasets.Dataset` as a list of records, which no cache will keep."""
    if sources.is_dataset(records) and not isinstance(records, Mapping):
        return records.to_list()
    if not isinstance(records, Mapping) or sources.is_dataset(records):
        return records
    columns = [c.tolist() if isinstance(c, np.ndarray) else c for c in records.values()]
    is_table = all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns)
    # The lists of a single record, such as its chats, may be equally long too.
    if not is_table or any(_is_message(column[0]) for column in columns if column):
        raise UserError("A batch should be a list of records, or a dict of equally long columns.")
    return [dict(zip(records, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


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
