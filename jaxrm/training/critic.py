"""A value model for the user's own RL loop."""

import contextlib
import dataclasses
import itertools
import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, saved_steps
from jaxrm.checkpoints.opening import find_checkpoint, load_trained, trained_model
from jaxrm.checkpoints.run_folder import RunFolder, claimed
from jaxrm.checkpoints.saver import Saver
from jaxrm.checkpoints.upkeep import clear_leftovers
from jaxrm.config.data_file import hint
from jaxrm.config.inputs import make_model, make_tokenization
from jaxrm.config.run import Config
from jaxrm.data.example import Bools, Example, Floats, Text
from jaxrm.data.layouts.base import read_weight
from jaxrm.data.layouts.rollouts import Rollout
from jaxrm.data.record import Record
from jaxrm.errors import RunError, UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import ROW_MULTIPLE
from jaxrm.forest.trees import grow_trees
from jaxrm.hf.fingerprints import check_adapter_base
from jaxrm.hf.writing.export import Format, export
from jaxrm.json_files import write_stamped
from jaxrm.models.forward import ShardedForward
from jaxrm.objectives.registry import make_objective
from jaxrm.parallel import hosts, runtime
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.parallel.sharding import MeshShape
from jaxrm.planning.backends import agreed_backends, checked_backends
from jaxrm.planning.sizes import LengthStats, most_tokens, short_example
from jaxrm.storage import files
from jaxrm.storage.paths import locate
from jaxrm.training import changes
from jaxrm.training.inheritance import exported, inherit
from jaxrm.training.memory import fit_training
from jaxrm.training.programs import lower_each, with_gradients, without_gradients
from jaxrm.training.step import Stepper
from jaxrm.training.trainer import Trainer

Rollouts = Iterable[Mapping[str, Any]]

_MAY_CHANGE = (
    *("mesh", "cpu_devices", "optim.lr", "objective.value_clip", "model.dtype", "model.attention"),
    *("train.micro_batch_tokens", "train.remat", "train.unroll", "optim.reduce_dtype"),
    "optim.clip",
)
_SETTINGS = (
    *_MAY_CHANGE,
    *("model.tune", "model.lora_rank", "model.lora_alpha", "model.lora_targets", "model.quantize"),
    *("model.adapter", "model.adapter_mode", "model.warm_start", "model.freeze_layers"),
    *("model.head_init", "train.seed", "optim.beta1", "optim.beta2", "optim.eps"),
    "optim.weight_decay",
)
_LINEAGE = "critic"
"""The fingerprint that a critic gets when it is made, and keeps through every save and load."""
GROWTH = 1.25
"""Rows that are too short grow by at least this factor, so that they soon stop compiling."""


class Critic:
    """PPO's critic, with verl's values and loss. It keeps its optimizer's state between updates.

    `model` is a causal LM, a reward model or a value model: a hub id, a folder or a finished run.
    Each setting is a config field without its section, as in `lr=1e-5`, `mesh="fsdp=8"`,
    `value_clip=0.5` or `tune="lora"`.

    A rollout is a dict of `prompt_ids` and `response_ids`, with an `attention_mask` if they are
    padded. To learn from, it also has `returns`, and may have `old_values` and a `response_mask`:
    one for each response token. Other trainers' names for these, such as `loss_mask`, work too.
    """

    def __init__(self, model: str | Path, **settings: Any) -> None:
        fixed = {
            "model.name": exported(str(model), " `Critic.load` goes on with a saved critic."),
            "objective.name": "critic",
            "optim.schedule": "constant",
            "data.terminator": "none",
        }
        self._start(Config().override(fixed | _as_fields(settings, _SETTINGS)))

    @classmethod
    def load(cls, folder: str | Path, **settings: Any) -> Self:
        """Go on from what `save` wrote, or from a run of the objective `critic`, on any mesh."""
        saved = find_checkpoint(locate(folder))
        if not load_trained(saved).score_spec.is_critic:
            raise UserError(
                f"{folder} holds no critic. `Critic(FOLDER)` starts one from its model."
            )
        anew = {"mesh": "auto", "cpu_devices": None, "optim.schedule": "constant"}
        critic = cls.__new__(cls)
        critic._start(saved.config.override(anew | _as_fields(settings, _MAY_CHANGE)), saved)
        return critic

    def _start(self, config: Config, saved: Checkpoint | None = None) -> None:
        self._mesh = runtime.start(config.mesh, config.cpu_devices)
        self._hardware, shape = runtime.Hardware.of(self._mesh), MeshShape.of(self._mesh)
        self._dtype = self._hardware.compute_type(config.model.dtype)
        config, base, inherited = inherit(config, saved)
        if saved is None:  # For whoever scores texts with it.
            config = config.override({"data.max_length": base.spec.context})
        self._config = config
        self._objective = make_objective(config.objective)
        names = self._objective.output_names(())
        self._model = make_model(config, base, self._objective, names, self._dtype, shape.tp)
        check_adapter_base(self._model, named=not base.is_adapter)
        self._model.log_warnings()
        lineage = _lineage(saved) if saved else uuid.uuid4().hex
        self._progress = Progress(
            step=saved.progress.step if saved else 0,
            schedule_steps=1,
            fingerprints=changes.fingerprints_without_data(self._model) | {_LINEAGE: lineage},
            output_names=list(names),
            compute_type=self._dtype.name,
            score=self._objective.score_spec(names).to_json(),
            tokenization=dataclasses.asdict(make_tokenization(config, base, inherited).settings),
        )
        self._saved_as = {str(saved.folder)} if saved else set()
        self._compiled: set[tuple[object, ...]] = set()
        self._length_stats = LengthStats(ROW_MULTIPLE, ROW_MULTIPLE, 0)
        stepper = Stepper(self._forward_for(self._length_stats), self._objective, config.optim)
        self._trainer = Trainer(self._model, stepper, config.train.seed, saved)

    @property
    def lr(self) -> float:
        """Set it to follow a schedule of your own. That compiles nothing."""
        return self._config.optim.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._config = self._config.override({"optim.lr": rate})

    def values(self, rollouts: Rollouts) -> list[Floats]:
        """For each rollout, the value of each response token, read at the token before it."""
        read = self._read(rollouts, to_learn=False)
        texts = [example.texts[0] for example, _ in read]
        answered = (number for number, text in enumerate(texts) if len(text.step_ends))
        order = sorted(answered, key=lambda number: texts[number].ids.tobytes())
        items = [
            Readouts(Example((Text(texts[n].ids[:-1]),)), (texts[n].step_ends,)) for n in order
        ]
        values = [np.zeros(len(real), np.float32) for _, real in read]
        if items:
            self._make_room(items)
            self._compile_shapes(items, to_learn=False)
            for number, result in zip(order, self._trainer.run(items), strict=True):
                values[number][read[number][1]] = result.scores[0][:, 0]
        return values

    def update(self, rollouts: Rollouts) -> dict[str, float]:
        """One step of the optimizer on all of them. The metrics are those from before the step."""
        examples = (example for example, _ in self._read(rollouts, to_learn=True) if example.weight)
        items = [self._objective.readouts(e) for e in examples if len(e.texts[0].step_ends)]
        if not items:
            raise UserError("The rollouts have no response token that counts.")
        self._make_room(items)
        self._compile_shapes(items, to_learn=True)
        stepper = self._trainer.stepper
        batch = stepper.prepare(stepper.forward.pack(items))
        metrics = stepper.metrics(self._trainer.step(batch, self.lr))
        if math.isfinite(metrics["grad_norm"]):
            self._progress.step += 1
        elif not (metrics.get("loss_scale", 1) > 1 and math.isfinite(metrics["loss"])):
            raise RunError(
                f"The gradient is not finite, with a loss of {metrics['loss']:.4g}, so the critic "
                "is left as it was. Look for extreme returns, or choose a wider dtype."
            )
        return metrics | {"step": self._progress.step, "tokens": batch.packing.tokens}

    def save(self, folder: str | Path) -> None:
        """Save the weights and optimizer state to `folder`, over this critic's earlier save."""
        hosts.on_primary(lambda: RunFolder(folder).refuse_foreign())
        with claimed(folder) as run:
            progress = self._trainer.counted(self._progress)
            target = run.checkpoints / str(progress.step)
            hosts.on_primary(lambda: self._prepare(run, progress))
            if not hosts.primary_says(lambda: "saved" if files.exists(target) else ""):
                with contextlib.closing(Saver.of(run, keep=1)) as saver:
                    self._trainer.save(saver, self._config, self._progress)
                    saver.wait()
            self._saved_as.add(str(target))

    def _prepare(self, run: RunFolder, progress: Progress) -> None:
        """Refuse a folder that would lose a model. If it has these weights, renew the rest."""
        if files.exists(run.metrics) or files.exists(run.summary):
            raise UserError(f"{run.path} holds a run of `train`. Save the critic elsewhere.")
        found = [Checkpoint.open(run.checkpoints / str(n)) for n in saved_steps(run.checkpoints)]
        for saved in found:
            step = saved.progress.step
            has_these_weights = step == progress.step and str(saved.folder) in self._saved_as
            if step >= progress.step and not has_these_weights:
                raise UserError(
                    f"{run.path} holds a critic after {step} updates, and this one has had "
                    f"{progress.step}. Use `Critic.load` to go on, or choose another folder."
                )
            if _lineage(saved) != progress.fingerprints[_LINEAGE]:
                raise UserError(
                    f"{run.path} holds another critic, which a save would delete. Use "
                    "`Critic.load` to go on with that one, or choose another folder."
                )
        clear_leftovers(run.checkpoints)
        write_stamped(run.config, self._config.to_json())
        if found and (last := found[-1]).progress.step == progress.step:
            renewed = dataclasses.replace(last, config=self._config, progress=progress)
            renewed.write_state(last.folder, last.checksums)

    def export(
        self, folder: str | Path, *, format: Format = "merged", dtype: str = "float32"
    ) -> None:
        """Export a token classifier with one output, and warn if verl would not load it."""
        # Whole on the host first: the export reads from threads, which must start no collective.
        weights = multihost_utils.process_allgather(self._trainer.state.weights, tiled=True)
        readers = {name: array.__getitem__ for name, array in weights.items()}
        trained = trained_model(self._config, self._progress, readers, self._model.base)
        hosts.on_primary(lambda: export(trained, locate(folder), dtype, format))

    def _read(self, rollouts: Rollouts, to_learn: bool) -> list[tuple[Example, Bools]]:
        """Return each rollout as an example, and which ids of its response are not padding."""
        if isinstance(rollouts, Mapping | str) or not isinstance(rollouts, Iterable):
            raise UserError("The rollouts should be a list, with a dict for each.")
        spec, read = self._model.spec, []
        for number, fields in enumerate(rollouts):
            rollout = Rollout(record := Record.of(f"rollouts[{number}]", fields))
            text = rollout.text(to_learn)
            if (largest := text.ids.max()) >= spec.vocab:
                raise record.error(f"it has the id {largest}, and the model only {spec.vocab} ids")
            if spec.context_is_hard and len(text.ids) > spec.context:
                raise record.error(
                    f"it has {len(text.ids)} tokens, past the model's {spec.context}"
                )
            weight = record.optional("weight", _weight) if to_learn else None
            example = Example((text,), weight=1.0 if weight is None else weight)
            read.append((example, rollout.in_response))
        return read

    def _make_room(self, items: Sequence[Readouts]) -> None:
        """Shapes only grow, so only a batch that is larger than all before can compile."""
        asked = self._length_stats_of(items)
        sizes = zip(self._length_stats[:3], asked[:3], strict=True)
        longest, tree, step = (
            old if new <= old else max(new, int(GROWTH * old)) for old, new in sizes
        )
        stats = LengthStats(longest, tree, step, short_example(np.array([tree])))
        if stats == self._length_stats:
            return
        forward, stepper = self._forward_for(stats), self._trainer.stepper
        if forward.execution == stepper.forward.execution:
            stepper.forward.shapes = forward.shapes
        else:
            self._trainer.stepper = Stepper(forward, self._objective, self._config.optim)
        self._length_stats = stats

    def _compile_shapes(self, items: Sequence[Readouts], to_learn: bool) -> None:
        """On an accelerator, compile new shapes side by side, so that no later batch stalls."""
        stepper = self._trainer.stepper
        forward = stepper.forward
        key = (to_learn, forward.execution, *forward.shapes)
        if self._hardware.platform == "cpu" or key in self._compiled:
            return
        packing = forward.pack(items).with_empty(forward.shapes)
        lowered: Iterable[jax.stages.Lowered]
        if to_learn:
            updates = (lower() for lower in stepper.update_lowerings())
            lowered = itertools.chain(lower_each(with_gradients(stepper, packing)), updates)
        else:
            lowered = lower_each(without_gradients(forward, packing))
        with contextlib.closing(BackgroundCompiler()) as compiler:
            compiler.start(lowered)
            compiler.wait()
        self._compiled.add(key)

    def _length_stats_of(self, items: Sequence[Readouts]) -> LengthStats:
        """A row holds a prompt with all its responses, unless that would leave devices idle."""
        shape = MeshShape.of(self._mesh)
        usual = shape.cp * most_tokens(self._model, self._hardware)
        longest = max(len(item.example.texts[0].ids) for item in items)
        trees = [tree.size for tree in grow_trees(items, max(usual, 4 * longest), share=True)]
        tree = min(max(trees), max(2 * longest, sum(trees) // shape.data_shards))
        # A row with room for one and a half trees would be a third padding.
        step = min(sum(trees), usual * shape.data_shards) if 2 * tree <= usual else 0
        return LengthStats(longest, tree, step)

    def _forward_for(self, stats: LengthStats) -> ShardedForward:
        model, mesh, config = self._model, self._mesh, self._config
        paths = checked_backends(model, mesh, self._hardware, self._dtype)
        execution, shapes = fit_training(
            model,
            MeshShape.of(mesh),
            self._hardware,
            agreed_backends(paths),
            config.train,
            stats,
            config.optim,
        )
        return ShardedForward(model.network, mesh, execution, shapes)


def _lineage(saved: Checkpoint) -> str:
    """Return which critic a checkpoint is of. One without a mark is known by how it started."""
    config = saved.config
    return saved.progress.fingerprints.get(_LINEAGE, f"{config.model.name} {config.output}")


def _weight(value: Any) -> float:
    return read_weight(value.tolist() if hasattr(value, "tolist") else value)


def _as_fields(settings: Mapping[str, Any], allowed: Sequence[str]) -> dict[str, Any]:
    fields = {name.rpartition(".")[2]: name for name in allowed}
    for name in sorted(settings.keys() - fields.keys()):
        advice = hint(name, fields) or f"There are: {', '.join(fields)}."
        raise UserError(f"{name!r} is not a setting that a critic takes here. {advice}")
    return {fields[name]: value for name, value in settings.items()}
