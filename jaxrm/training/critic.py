"""A value model for the user's own RL loop."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.checkpoints.opening import find_checkpoint, load_trained
from jaxrm.config.run import Config, OptimConfig, TrainConfig
from jaxrm.data.example import Bools, Example, Floats, Text
from jaxrm.data.layouts.base import read_weight
from jaxrm.data.layouts.rollouts import Rollout
from jaxrm.data.record import Record
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.hf.writing.export import Format, export
from jaxrm.loading.api import new_model, saved_model
from jaxrm.loading.inheritance import exported
from jaxrm.loading.model import Model, StoredType
from jaxrm.loading.options import ComputeType, Quantize
from jaxrm.models.config import Matmul, ModelConfig
from jaxrm.nn.attention import AttentionChoice
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.parallel import hosts
from jaxrm.storage.paths import locate
from jaxrm.training.saving import save_in_folder
from jaxrm.training.trainer import Trainer

Rollouts = Iterable[Mapping[str, Any]]

_FIELDS = {name.rpartition(".")[2]: name for name in Config().flatten()}
"""The setting that each of a critic's keywords stands for."""
_KEEP: Any = type("Saved", (), {"__repr__": lambda self: "<as saved>"})()


class Critic:
    """PPO's value model, with verl's values and loss. It keeps its optimizer's state.

    A rollout is a dict of `prompt_ids` and `response_ids`, with an `attention_mask` if they are
    padded. To learn from, it also has `returns`, and may have `old_values` and a `response_mask`:
    one for each response token. Other trainers' names for these, such as `loss_mask`, work too.

    Args:
        model: A causal LM, a reward model or a value model: a hub id, a folder or a finished run.
        lr: AdamW's learning rate. Set the attribute `lr` for a schedule of your own.
        value_clip: How far a value may move from its old one before the loss stops pushing it.
        clip: The largest global norm of a step's gradient, or 0 for no limit.
        beta1: The decay of the gradient's mean.
        beta2: The decay of its mean square.
        eps: What is added to the root of the mean square.
        weight_decay: Decoupled weight decay, which spares biases and norms.
        tune: Which weights train. The head always does.
        lora_rank: The rank of new LoRA weights.
        lora_alpha: Their product is scaled by `lora_alpha / lora_rank`.
        lora_targets: The projections that get LoRA weights. By default all do.
        quantize: With "nf4", frozen layers are held in four bits. By default as the model trained.
        adapter: A PEFT adapter to start from.
        adapter_mode: Whether that adapter trains on, or stays frozen under a new one.
        warm_start: A torch state dict or a value-head file to start from.
        freeze_layers: How many bottom layers are frozen, or below 1, what share of them.
        head_init: How a new head starts.
        seed: The seed of new weights.
        mesh: The sizes of dp, fsdp, cp and tp, as in "fsdp=8".
        cpu_devices: Emulate this many devices on the CPU.
        dtype: The compute type.
        matmul: With "fp8", the layers' GEMMs run in FP8. That changes scores noticeably.
        attention: The attention backend.
        micro_batch_tokens: The tokens that a device computes at once. By default, as many as fit.
        remat: What a layer keeps for the backward pass.
        unroll: With "always", each layer is compiled by itself, for faster steps.
        reduce_dtype: The type in which gradients are summed over fsdp.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        lr: float = OptimConfig.lr,
        value_clip: float | None = ObjectiveConfig.value_clip,
        clip: float | None = OptimConfig.clip,
        beta1: float = OptimConfig.beta1,
        beta2: float = OptimConfig.beta2,
        eps: float = OptimConfig.eps,
        weight_decay: float = OptimConfig.weight_decay,
        tune: Literal["all", "lora", "head"] = ModelConfig.tune,
        lora_rank: int = ModelConfig.lora_rank,
        lora_alpha: float = ModelConfig.lora_alpha,
        lora_targets: Sequence[str] = ModelConfig.lora_targets,
        quantize: Quantize | None = None,
        adapter: str | Path = ModelConfig.adapter,
        adapter_mode: Literal["continue", "frozen"] = ModelConfig.adapter_mode,
        warm_start: str | Path = ModelConfig.warm_start,
        freeze_layers: float = ModelConfig.freeze_layers,
        head_init: Literal["zero", "normal", "mean_embedding"] = ModelConfig.head_init,
        seed: int = TrainConfig.seed,
        mesh: str = Config.mesh,
        cpu_devices: int | None = None,
        dtype: ComputeType = ModelConfig.dtype,
        matmul: Matmul = ModelConfig.matmul,
        attention: AttentionChoice = ModelConfig.attention,
        micro_batch_tokens: int | None = None,
        remat: Literal["auto", "projections", "attention", "full"] = TrainConfig.remat,
        unroll: Literal["auto", "always", "never"] = TrainConfig.unroll,
        reduce_dtype: Literal["compute", "float32"] = OptimConfig.reduce_dtype,
    ) -> None:
        settings = _as_settings(locals(), skip=("self", "model"))
        if quantize is None:
            del settings["model.quantize"]
        settings |= {
            "model.name": exported(str(model), " `Critic.load` goes on with a saved critic."),
            "objective.name": "critic",
            "optim.schedule": "constant",
            "data.terminator": "none",
        }
        config = Config().override(settings)
        loaded = new_model(config, ("score",), lm_head=False)
        # Rollouts are never cut, and neither is a text that the export scores.
        self._start(loaded, config.override({"data.max_length": loaded.definition.spec.context}))

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        mesh: str = Config.mesh,
        cpu_devices: int | None = None,
        lr: float = _KEEP,
        value_clip: float | None = _KEEP,
        clip: float | None = _KEEP,
        dtype: ComputeType = _KEEP,
        matmul: Matmul = _KEEP,
        attention: AttentionChoice = _KEEP,
        micro_batch_tokens: int | None = _KEEP,
        remat: Literal["auto", "projections", "attention", "full"] = _KEEP,
        unroll: Literal["auto", "always", "never"] = _KEEP,
        reduce_dtype: Literal["compute", "float32"] = _KEEP,
    ) -> Self:
        """Go on from what `save` wrote, or from a run of the objective `critic`, on any mesh.

        The keywords are those of `Critic`. Those after `cpu_devices` default to the saved values.
        """
        settings = _as_settings(locals(), skip=("cls", "folder"))
        saved = find_checkpoint(locate(folder))
        if not load_trained(saved).score_spec.is_critic:
            raise UserError(
                f"{folder} holds no critic. `Critic(FOLDER)` starts one from its model."
            )
        config = saved.config.override(settings | {"optim.schedule": "constant"})
        critic = cls.__new__(cls)
        critic._start(saved_model(saved, config), config, saved)
        return critic

    def _start(self, model: Model, config: Config, saved: Checkpoint | None = None) -> None:
        self._trainer = Trainer.from_config(model, config, saved)
        self._trainer.record_format()

    @property
    def lr(self) -> float:
        """The learning rate. Setting it compiles nothing."""
        return self._trainer.config.optim.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._trainer.config = self._trainer.config.override({"optim.lr": rate})

    def values(self, rollouts: Rollouts) -> list[Floats]:
        """Return each rollout's value for each response token, read at the token before it."""
        read = self._read(rollouts, to_learn=False)
        texts = [example.texts[0] for example, _ in read]
        answered = (number for number, text in enumerate(texts) if len(text.step_ends))
        order = sorted(answered, key=lambda number: texts[number].ids.tobytes())
        items = [
            Readouts(Example((Text(texts[n].ids[:-1]),)), (texts[n].step_ends,)) for n in order
        ]
        values = [np.zeros(len(real), np.float32) for _, real in read]
        if items:
            for number, result in zip(order, self._trainer.results(items), strict=True):
                values[number][read[number][1]] = result.scores[0][:, 0]
        return values

    def update(self, rollouts: Rollouts) -> dict[str, float]:
        """Take one optimizer step on all `rollouts`, and return the metrics from before it."""
        examples = (example for example, _ in self._read(rollouts, to_learn=True) if example.weight)
        objective = self._trainer.stepper.objective
        items = [objective.readouts(e) for e in examples if len(e.texts[0].step_ends)]
        if not items:
            raise UserError("The rollouts have no response token that counts.")
        return self._trainer.update(items)

    def save(self, folder: str | Path) -> None:
        """Save the weights and optimizer state to `folder`, over this critic's earlier save."""
        save_in_folder(self._trainer, folder, "critic")

    def export(
        self, folder: str | Path, *, format: Format = "merged", dtype: StoredType = "float32"
    ) -> None:
        """Export a token classifier with one output, and warn if verl would not load it.

        Args:
            folder: Where to write.
            format: With "adapter", LoRA weights are not merged in.
            dtype: The type of the stored weights.
        """
        trained = dataclasses.replace(self._trainer.model.as_trained(), step=self._trainer.steps)
        hosts.on_primary(lambda: export(trained, locate(folder), dtype, format))

    def _read(self, rollouts: Rollouts, to_learn: bool) -> list[tuple[Example, Bools]]:
        """Return each rollout as an example, and which ids of its response are not padding."""
        if isinstance(rollouts, Mapping | str) or not isinstance(rollouts, Iterable):
            raise UserError("The rollouts should be a list, with a dict for each.")
        spec = self._trainer.model.definition.spec
        read = []
        for number, fields in enumerate(rollouts):
            record = Record.of(f"rollouts[{number}]", fields)
            rollout = Rollout(record)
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


def _weight(value: Any) -> float:
    return read_weight(value.tolist() if hasattr(value, "tolist") else value)


def _as_settings(arguments: Mapping[str, Any], skip: Sequence[str]) -> dict[str, Any]:
    """Return a call's keywords under their names in a config."""
    given = {name: value for name, value in arguments.items() if value is not _KEEP}
    return {_FIELDS[name]: value for name, value in given.items() if name not in skip}
