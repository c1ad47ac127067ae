"""Export a model's LoRA weights and its head as a PEFT adapter."""

import collections
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.hf.adapters import stacked
from jaxrm.hf.adapters.peft import CONFIG_FILE, PREFIX, LoraWeights, is_named
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.multimodal import as_multimodal
from jaxrm.hf.reading.hub import parse_model_name
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.classes import base_name, loading_class
from jaxrm.hf.writing.shards import write_tensors
from jaxrm.json_files import write_json

_TASK_TYPES = {"causal": "CAUSAL_LM", "sequence": "SEQ_CLS", "token": "TOKEN_CLS"}


def why_not_adapter(model: ModelDefinition) -> str | None:
    """Return why the model can't be exported as a PEFT adapter, or None if it can."""
    if model.config.tune == "all":
        return "its backbone's own weights were trained"
    if not any(name.endswith(".a") for name in model.param_specs):
        return "it has no LoRA weights"
    if model.base.remote_code:
        return "its base has a class of its own, which PEFT can't load"
    if model.initial.replaces_backbone:
        return f"its base is the state dict {model.config.warm_start}, which PEFT can't load"
    return None


def write_adapter(trained: TrainedModel, folder: Path, dtype: np.dtype) -> None:
    """Write `adapter_model.safetensors` and `adapter_config.json` into `folder`."""
    model = trained.definition
    base = model.base
    model_class = loading_class(base, trained.task, as_adapter=True)
    multimodal = base.multimodal if model_class.multimodal else None
    location = parse_model_name(base_name(model))
    adapted = trained.factors()
    stacks, stack_ranks = _stack_experts(model, adapted)
    names = {m: as_multimodal(m, base.family.root) if multimodal else m for m in adapted | stacks}
    modules = [names[module] for module in adapted]
    parameters = [names[parameter] for parameter in stacks]
    factors = {names[m]: lora for m, lora in (adapted | stacks).items()}
    ranks = {names[m]: stack_ranks.get(m, lora.rank) for m, lora in (adapted | stacks).items()}
    holders = dict(zip(parameters, stacked.holders(parameters), strict=True))
    head = dict(trained.head_tensors())
    tensors = head | {
        f"{holders.get(module, module)}.lora_{letter}.weight": factor
        for module, lora in factors.items()
        for letter, factor in (("A", lora.a), ("B", lora.b))
    }
    stored = {PREFIX + name: tensor for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", stored, dtype)

    rank, rank_pattern = _default_and_pattern(ranks)
    alpha, alpha_pattern = _default_and_pattern(
        {module: _tidy(lora.scale * ranks[module]) for module, lora in factors.items()}
    )
    settings = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[trained.task],
        "base_model_name_or_path": str(location._replace(revision=None)),
        "revision": location.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "target_modules": _shortest_names(model, adapted.keys()) or sorted(modules),
        "modules_to_save": sorted({name.partition(".")[0] for name in head}) or None,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": model.base.family.conv1d,
        "inference_mode": True,
    }
    if parameters:
        settings["target_parameters"] = parameters
    if multimodal:
        settings["exclude_modules"] = multimodal.tower_pattern
    write_json(folder / CONFIG_FILE, settings)


def _stack_experts(
    model: ModelDefinition, adapted: dict[str, LoraWeights]
) -> tuple[dict[str, LoraWeights], dict[str, int]]:
    """Remove the LoRA weights of MoE experts and routers from `adapted`, and stack them for PEFT.

    Return the stacked weights, and the rank of one expert in each.
    """
    family = model.base.family
    loras = {}
    for module in stacked.routed_modules(family, model.spec) & adapted.keys():
        lora = adapted.pop(module)
        loras[module] = (lora.a, lora.b, lora.scale)
    stacks, ranks = {}, {}
    for parameter in stacked.parameters(family, model.spec):
        if joined := stacked.join(parameter, loras):
            weights, ranks[parameter.name] = joined
            stacks[parameter.name] = LoraWeights(*weights)
    return stacks, ranks


def _tidy(alpha: float) -> float:
    """Round `alpha` to float32's precision, since it is recovered from a float32 scale."""
    alpha = float(f"{alpha:.7g}")
    return int(alpha) if alpha.is_integer() else alpha


def _default_and_pattern(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the most common value, and the others in the form of PEFT's `rank_pattern`."""
    ((default, _),) = collections.Counter(values.values()).most_common(1)
    return default, {
        re.escape(module): value for module, value in values.items() if value != default
    }


def _shortest_names(model: ModelDefinition, modules: Collection[str]) -> list[str]:
    """Return short `target_modules` that match exactly `modules`, or [] if there are none."""
    in_layer = {model.base.family.in_layer(module)[1] for module in modules}
    for names in ({path.rpartition(".")[2] for path in in_layer}, in_layer):
        if {m for m in model.initial.projections if is_named(m, names)} == set(modules):
            return sorted(names)
    return []
