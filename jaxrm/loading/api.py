"""Build a `Model` from a name and keywords, or from a config."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jax.sharding import Mesh

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.checkpoints.opening import is_run_or_checkpoint, load_trained, model_source
from jaxrm.config.run import Config
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.fingerprints import check_adapter_base
from jaxrm.hf.reading.initial import InitialWeights
from jaxrm.loading.inheritance import inherit
from jaxrm.loading.model import Model, ModelSetup
from jaxrm.loading.opening import usual_reading
from jaxrm.loading.options import ComputeType, Quantize
from jaxrm.models.config import Matmul
from jaxrm.nn.attention import AttentionChoice
from jaxrm.parallel import runtime
from jaxrm.parallel.sharding import MeshShape
from jaxrm.planning.planner import Planner
from jaxrm.storage.paths import locate

_OF_THIS_MACHINE = ("mesh", "cpu_devices", "model.dtype", "model.matmul", "model.attention")
"""The settings that a checkpoint does not fix."""


def load_model(
    name: str | Path,
    *,
    outputs: int | Sequence[str] | None = None,
    lm_head: bool | None = None,
    tune: Literal["all", "lora", "head"] = "all",
    lora_rank: int = 16,
    lora_alpha: float = 32,
    lora_targets: Sequence[str] = (),
    quantize: Quantize | None = None,
    freeze_layers: float = 0,
    head_bias: bool = False,
    head_init: Literal["zero", "normal", "mean_embedding"] = "zero",
    verdict_tokens: tuple[str, str] | None = None,
    verdict_prompt: str | None = None,
    seed: int = 0,
    mesh: str = "auto",
    cpu_devices: int | None = None,
    dtype: ComputeType = "auto",
    matmul: Matmul = "default",
    attention: AttentionChoice = "auto",
) -> Model:
    """Load a model onto a mesh, as an NNX module that can be called, trained and exported.

    Args:
        name: A hub id, a model's or an adapter's folder, a run, or what `Trainer.save` wrote. A
            checkpoint has its own head and tuning, so only the last four arguments apply to it.
        outputs: The number of the head's outputs, or a name for each. A model without a head gets
            a new one. By default the model keeps its head, or stays a causal LM.
        lm_head: Whether to load the LM's output layer, which a loss on tokens needs. By default it
            is loaded for a model without a head.
        tune: Which weights train. The head always does.
        lora_rank: The rank of new LoRA weights.
        lora_alpha: Their product is scaled by `lora_alpha / lora_rank`.
        lora_targets: The projections that get LoRA weights, such as "q_proj". By default all do.
        quantize: With "nf4", frozen layers are held in four bits. By default an adapter's base is
            held as it was when the adapter trained.
        freeze_layers: How many bottom layers are frozen, with the embeddings. A value below 1 is a
            share of the layers.
        head_bias: Whether a new head has a bias.
        head_init: How a new head starts. With "zero", every first score is 0.
        verdict_tokens: For training a judge, its words for no and yes. By default ("No", "Yes").
        verdict_prompt: For training a judge, the question that its verdict answers.
        seed: The seed of new weights.
        mesh: The sizes of dp, fsdp, cp and tp, as in "dp=2,fsdp=4". By default the weights are
            split within a host, and replicated across hosts.
        cpu_devices: Emulate this many devices on the CPU.
        dtype: The compute type. By default it is bfloat16 on accelerators that have it.
        matmul: With "fp8", the layers' GEMMs run in FP8. That changes scores noticeably.
        attention: The attention backend. By default it is the fastest that passes its check.
    """
    of_model: dict[str, Any] = {
        "tune": tune,
        "lora_rank": lora_rank,
        "lora_alpha": lora_alpha,
        "lora_targets": lora_targets,
        "freeze_layers": freeze_layers,
        "head_bias": head_bias,
        "head_init": head_init,
        "dtype": dtype,
        "matmul": matmul,
        "attention": attention,
    }
    given = {
        "quantize": quantize,
        "verdict_tokens": verdict_tokens,
        "verdict_prompt": verdict_prompt,
    }
    of_model |= {name: value for name, value in given.items() if value is not None}
    settings = {f"model.{key}": value for key, value in of_model.items()}
    settings |= {"model.name": name, "train.seed": seed, "mesh": mesh, "cpu_devices": cpu_devices}
    config = Config().override(settings)
    names = _output_names(outputs)

    path = locate(name)
    source = model_source(path) if is_run_or_checkpoint(path) else path
    if not isinstance(source, Checkpoint):
        return new_model(config, names, lm_head)
    _refuse_other_structure(config, names, source)
    own = {key: config.flatten()[key] for key in _OF_THIS_MACHINE}
    model = saved_model(source, source.config.override(own))
    if lm_head not in (None, model.definition.logits):
        raise _other_structure(source, "lm_head", not lm_head)
    return model


def new_model(config: Config, outputs: tuple[str, ...] | None, lm_head: bool | None) -> Model:
    """Load the model that `config` names, with a head that has these `outputs`, or with its own."""
    mesh = runtime.start(config.mesh, config.cpu_devices)
    resolved, base, _ = inherit(config)
    initial = InitialWeights(base, resolved.model)
    settings, score_spec = usual_reading(initial)
    width = len(outputs or (initial.head.labels if initial.head else ())) or None
    definition = ModelDefinition(
        base,
        resolved.model,
        outputs=width,
        logits=width is None if lm_head is None else lm_head,
        dtype=runtime.Hardware.of(mesh).compute_type(config.model.dtype),
        tp=MeshShape.of(mesh).tp,
        initial=initial,
    )
    check_adapter_base(definition, named=not base.is_adapter)
    objective = initial.metadata.get("objective", {})
    if outputs and (initial.head is None or definition.replaces_head):
        # Until a trainer says otherwise, its texts are tokenized as `transformers` would.
        score_spec, objective = ScoreSpec(outputs, tokens_known=False), {}
    elif outputs and outputs != _numbered(len(outputs)):
        refuse_moved_outputs(score_spec.outputs, outputs)
        score_spec = dataclasses.replace(score_spec, outputs=outputs)
    # Whether a verdict's question is kept depends on the objective, so a trainer decides that.
    loaded = dataclasses.replace(resolved.model, verdict_prompt=config.model.verdict_prompt)
    config = dataclasses.replace(config, model=loaded)
    tokenization = Tokenization(base.tokenizer, settings)
    return Model(
        ModelSetup(_planner(definition, mesh), config, tokenization, score_spec, objective)
    )


def saved_model(saved: Checkpoint, config: Config) -> Model:
    """Load a checkpoint's weights onto the mesh of `config`, which is otherwise its own."""
    mesh = runtime.start(config.mesh, config.cpu_devices)
    trained = load_trained(dataclasses.replace(saved, config=config))
    dtype = runtime.Hardware.of(mesh).compute_type(config.model.dtype)
    definition = trained.definition.for_training(dtype, MeshShape.of(mesh).tp)
    setup = ModelSetup(
        _planner(definition, mesh),
        config,
        trained.tokenization,
        trained.score_spec,
        trained.objective,
        saved.progress,
    )
    return Model(setup, saved)


def _planner(definition: ModelDefinition, mesh: Mesh) -> Planner:
    if definition.extension:
        raise UserError("A document encoder can't be loaded as a `Model`. Use `jaxrm.Generator`.")
    definition.log_warnings()
    dtype = runtime.Hardware.of(mesh).compute_type(definition.config.dtype)
    planner = Planner.on(mesh, definition, dtype)
    planner.agree_on_backends()  # Their checks could not run later, inside a user's `jit`.
    return planner


def _output_names(outputs: Any) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    if type(outputs) is int and outputs > 0:
        return _numbered(outputs)
    names = (outputs,) if isinstance(outputs, str) else outputs
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise UserError(f"outputs should be a number from 1, or a list of names, not {outputs!r}.")
    if len(set(names)) < len(names):
        raise UserError(f"outputs has a name twice: {outputs!r}.")
    return tuple(names)


def _numbered(count: int) -> tuple[str, ...]:
    return ("score",) if count == 1 else tuple(f"LABEL_{i}" for i in range(count))


def refuse_moved_outputs(before: Sequence[str], now: Sequence[str]) -> None:
    """Refuse new names for a head's outputs, if one of the old names would mean another output."""
    if any(name in before and before[place] != name for place, name in enumerate(now)):
        raise UserError(
            f"The model's outputs are {', '.join(before)}, in that order, and not {', '.join(now)}."
        )


def _refuse_other_structure(
    config: Config, outputs: tuple[str, ...] | None, saved: Checkpoint
) -> None:
    """Refuse an argument that is neither its default nor what the checkpoint has."""
    given, usual, own = config.flatten(), Config().flatten(), saved.config.flatten()
    differing: Mapping[str, Any] = {
        key.rpartition(".")[2]: own[key]
        for key in given.keys() - {"model.name", *_OF_THIS_MACHINE}
        if given[key] not in (usual[key], own[key])
    }
    width = len(saved.progress.output_names) * any(n.startswith("head.") for n in saved.param_specs)
    own_names = saved.progress.output_names if width else None
    if outputs and outputs not in (_numbered(width), tuple(own_names or ())):
        differing = {"outputs": own_names}
    if differing:
        raise _other_structure(saved, *min(differing.items()))


def _other_structure(saved: Checkpoint, argument: str, value: Any) -> UserError:
    return UserError(
        f"{saved.folder} is a checkpoint with {argument}={value!r}. To change that, export it, and "
        "load the export."
    )
