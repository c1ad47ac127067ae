"""Resolve a config against its model, its data and a mesh, so that every mistake shows early."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import grain
import numpy as np
from jax.sharding import Mesh

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.checkpoints.opening import latest_checkpoint
from jaxrm.config.inputs import (
    load_data,
    make_model,
    name_outputs,
    objective_of,
    refuse_conflicts,
    with_spaced_verdict,
)
from jaxrm.config.run import Config
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import Order
from jaxrm.data.statistics import cut_to_contradictions
from jaxrm.data.tokenization.template import prints_date, today
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape
from jaxrm.forest.trees import grow_trees
from jaxrm.hf.writing.adapter import why_not_adapter
from jaxrm.hf.writing.classes import why_no_stock_class
from jaxrm.loading.inheritance import inherit
from jaxrm.loading.model import Model, ModelSetup
from jaxrm.models.forward import Weights
from jaxrm.objectives.evaluation import evaluate
from jaxrm.objectives.stored import describe
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import AUTO, MeshShape
from jaxrm.planning import lengths
from jaxrm.planning.planner import Planner
from jaxrm.training.calibration import Runner, calibrated
from jaxrm.training.optimizer import state_specs
from jaxrm.training.step import Prepared, Stepper

logger = logging.getLogger(__name__)

STEPS_AHEAD = 4
_SAMPLED_STEPS = 16
_FITTED_EXAMPLES, _FITTED_STEPS = 8192, (16, 64)
_DECODED_TEXTS = 3


class TrainingJob:
    """A run's objective, data, model definition and compiled step, all from its config.

    Making one loads no weights. If the config names no mesh, the data has a say in it.
    """

    def __init__(self, config: Config, mesh: Mesh, *, day: str = "", is_new: bool = False) -> None:
        """Resolve `config` on the `day`. The folder of a run that `is_new` is not looked at."""
        self.allows_changed_data = config.train.allow_changed_data
        config = config.override({"train.allow_changed_data": False})  # It must not be saved.
        config, base, inherited = inherit(
            config, None if is_new else latest_checkpoint(config.output)
        )
        self.config = config
        self.hardware, shape = Hardware.of(mesh), MeshShape.of(mesh)
        self.dtype = self.hardware.compute_type(config.model.dtype)
        objective = objective_of(config, inherited)
        base.spec.check_tp(shape.tp)
        shape.check_cp(base.spec.tp_sizes)
        refuse_conflicts(config, objective, base)

        if prints_date(base.tokenizer) and not config.data.date:
            self.config = self.config.override({"data.date": day or today()})
        self.tokenization, self.splits = load_data(self.config, base, inherited)
        train, test = self.splits.train, self.splits.test
        self.sets = {"train": train, **self.splits.valid} | ({"test": test} if test else {})
        if config.eval.patience and not self.splits.valid:
            raise UserError("--eval.patience needs --data.valid or --data.valid_fraction.")
        self.objective = objective.for_data(train)
        for examples in self.sets.values():
            objective.for_data(examples)  # Refuses now what it would refuse hours into the run.
        longest = max(examples.longest_text for examples in self.sets.values())
        base.spec.check_tokens(longest, max(examples.max_id for examples in self.sets.values()))
        self.order = Order(
            train,
            batch_size=config.train.batch_size,
            seed=config.train.seed,
            share_prefixes=config.data.share_prefixes,
            max_group=config.data.max_group,
        )
        by_epochs = math.ceil(round(config.train.epochs * self.order.steps_per_epoch, 6))
        self.steps = config.train.max_steps or max(by_epochs, 1)

        self.output_names = name_outputs(objective, train.label_names, base)
        self.score_spec = self.objective.score_spec(self.output_names)
        self.definition = make_model(
            with_spaced_verdict(self.config, train),
            base,
            self.objective,
            self.output_names,
            self.dtype,
            shape.tp,
        )
        self._fully_evaluated = self._sets_for_eval()
        self.optimizer_state = state_specs(config.optim, self.definition.trainable)
        first_steps = range(min(_SAMPLED_STEPS, self.order.steps_per_epoch))
        self._lengths = lengths.of_data_set(
            train,
            list(map(self.items, first_steps)),
            longest,
            config.data.share_prefixes,
            self.steps,
        )
        self.planner = Planner.on(mesh, self.definition, self.dtype)
        if config.mesh == AUTO:
            longest = self._lengths.longest_text
            shape = self.planner.training_mesh(config.train, longest, self.optimizer_state)
            self.planner = self.planner.rearranged(shape)
        self.mesh = self.planner.mesh
        self._plan()

    def _sets_for_eval(self) -> list[ExampleSet]:
        """Return the validation sets that need more than their objective's own metrics."""
        rule, sets = self.config.eval, [*self.splits.valid.values()]
        if rule.metric == "loss":
            return []
        from jaxrm.inference.evaluation.choosing import needs_eval  # SciPy's stats import slowly.

        judged = sets[:1] if rule.metric == rule.best_by else sets
        return [own for own in judged if needs_eval(self.objective, self.score_spec, own, rule)]

    def agree_on_backends(self) -> None:
        """Give up the backends that another process can't use. Every process calls this."""
        own = self.planner.backends
        self.planner.agree_on_backends()
        if self.planner.backends != own:
            self._plan()

    def load_model(self, saved: Checkpoint | None = None) -> Model:
        """Read the weights onto the devices: the initial ones, or those that train from `saved`."""
        objective = describe(self.config.objective, self.objective)
        setup = ModelSetup(self.planner, self.config, self.tokenization, self.score_spec, objective)
        return Model(setup, saved)

    def log_cuts(self) -> None:
        for name, examples in self.sets.items():
            if (cut := examples.column("tokens_cut")).any():
                logger.warning(
                    "--data.max_length %d cuts %s of the %s examples of %s, by %.0f%% of their "
                    "tokens. --data.truncate chooses where.",
                    self.tokenization.settings.max_length,
                    f"{np.count_nonzero(cut):,}",
                    f"{len(cut):,}",
                    name,
                    100 * cut.sum() / (cut.sum() + examples.tree_sizes[cut > 0].sum()),
                )

    def refuse_cut_duplicates(self) -> None:
        train, data = self.splits.train, self.config.data
        could_be_most = 2 * np.count_nonzero(train.column("tokens_cut")) > len(train)
        if data.allow_cut_duplicates or not could_be_most:
            return
        if 2 * (count := cut_to_contradictions(train)) > len(train):
            raise UserError(
                f"Cut to {data.max_length} tokens, {count:,} of the {len(train):,} training "
                "examples equal one with another label, so the model can't tell them apart. Raise "
                "--data.max_length, or keep their ends with --data.truncate middle or left. "
                "--data.allow_cut_duplicates trains on them as they are."
            )

    def log_warnings(self) -> None:
        model, base = self.definition, self.definition.base
        self.log_cuts()
        model.log_warnings()
        task, as_adapter = model.task(self.score_spec.per_token), not why_not_adapter(model)
        if not model.extension and (reason := why_no_stock_class(base, task, as_adapter)):
            logger.warning(reason)
        pad = base.config.pad_token_id if base.family.pad_row_is_frozen else None
        texts = (text for item in self.items(0) for text in item.example.texts)
        if "decoder.embed" in model.trainable and any(pad in text.ids for text in texts):
            logger.info(
                "The texts hold the token %d, which is the model's pad_token_id. Its embedding "
                "trains like any other, where transformers would give it no gradient as an input.",
                pad,
            )

    def _plan(self) -> None:
        config = self.config
        self.forward = self.planner.training_pass(
            self._lengths,
            config.train,
            self.optimizer_state,
            config.data.share_prefixes,
            self.tree_sizes,
        )
        self.stepper = Stepper(self.forward, self.objective, config.optim)

    def tree_sizes(self, shapes: Sequence[BatchShape]) -> list[list[int]]:
        """Return the sizes of the trees of the first steps, however long this run is to be."""
        count = np.clip(_FITTED_EXAMPLES // self.config.train.batch_size, *_FITTED_STEPS)
        share, longest = self.config.data.share_prefixes, max(shape.length for shape in shapes)
        steps = (grow_trees(self.items(n), shapes[0].length, share, longest) for n in range(count))
        return [[tree.size for tree in trees] for trees in steps]

    def items(self, step: int) -> list[Readouts]:
        """Return what the step, counted from 0, learns from. The mesh has no say in it."""
        indices = self.order.indices(step).tolist()
        seed, epoch = self.config.train.seed, step // self.order.steps_per_epoch
        items = [
            self.objective.training_readouts(self.splits.train[i], seed, epoch, i) for i in indices
        ]
        if not self.config.model.head_dropout:
            return items
        return [
            dataclasses.replace(item, dropout_seed=(seed, step, i))
            for item, i in zip(items, indices, strict=True)
        ]

    def prepare(self, step: int) -> Prepared:
        return self.stepper.prepare(self.forward.pack(self.items(step)))

    @contextlib.contextmanager
    def prefetch(self, steps: range) -> Iterator[Iterator[Prepared]]:
        """Prepare `steps` ahead of time. That is a pure function, so Grain has no state to save."""
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=STEPS_AHEAD)
        dataset = grain.MapDataset.range(steps.start, steps.stop).map(self.prepare)
        with contextlib.closing(dataset.to_iter_dataset(options).__iter__()) as iterator:
            yield iterator

    def evaluate(
        self, weights: Weights, examples: ExampleSet, temperature: float | None = None
    ) -> dict[str, float]:
        """Return the metrics of a set. A judge's are at `temperature`, or at the one that fits."""
        run: Runner = functools.partial(self.forward.run, weights)
        if not self.score_spec.is_judge:
            return self._metrics(examples, run)
        run, temperature = calibrated(self.objective, examples, run, temperature)
        return self._metrics(examples, run) | {"temperature": temperature}

    def _metrics(self, examples: ExampleSet, run: Runner) -> dict[str, float]:
        if examples in self._fully_evaluated:
            from jaxrm.inference.evaluation.choosing import validate

            return validate(self.objective, self.score_spec, examples, run, self.config.eval.metric)
        return evaluate(self.objective, examples, run)

    def predicted_items(self) -> list[Readouts]:
        """Return the first validation examples of a language model, and none for other models."""
        if self.score_spec.read_at != "response" or not self.splits.valid:
            return []
        examples = next(iter(self.splits.valid.values()))
        count = min(_DECODED_TEXTS, len(examples))
        return [self.objective.readouts(examples[i]) for i in range(count)]

    def predictions(self, weights: Weights) -> list[dict[str, str]]:
        """Return a language model's likeliest next tokens along the first validation texts."""
        decode, items = self.tokenization.tokenizer.decode, self.predicted_items()
        return [
            {
                "text": decode(item.example.texts[0].ids.tolist()),
                "predicted": decode(result.predictions[0].tolist()),
            }
            for item, result in zip(items, self.forward.run(weights, items), strict=True)
        ]
