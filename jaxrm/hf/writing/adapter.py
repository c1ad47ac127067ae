"""Write a model's low-rank terms and its head as an adapter that PEFT loads."""

import collections
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.hf.adapters import stacked
from jaxrm.hf.adapters.peft import CONFIG_FILE, PREFIX, Factors, is_named
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.multimodal import as_multimodal
from jaxrm.hf.reading.hub import locate
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.classes import base_name, loading_class
from jaxrm.hf.writing.shards import write_tensors
from jaxrm.json_files import write_json

_TASK_TYPES = {"causal": "CAUSAL_LM", "sequence": "SEQ_CLS", "token": "TOKEN_CLS"}


def why_not_adapter(model: ModelDefinition) -> str | None:
    if model.config.tune == "all":
        return "its backbone's own weights were trained"
    if not any(name.endswith(".a") for name in model.param_specs):
        return "it has no LoRA weights"
    if model.base.published:
        return "its base has a class of its own, which PEFT can't load"
    if model.initial.replaces_backbone:
        return f"its base is the state dict {model.config.warm_start}, which PEFT can't load"
    return None


def write_adapter(trained: TrainedModel, folder: Path, dtype: np.dtype) -> None:
    model, base = trained.model, trained.model.base
    inside = base.multimodal if loading_class(base, trained.task, True).multimodal else None
    adapted, place = trained.factors(), locate(base_name(model))
    stacks, stack_ranks = _stack_experts(model, adapted)
    names = {m: as_multimodal(m, base.family.root) if inside else m for m in adapted | stacks}
    modules, parameters = ([names[m] for m in some] for some in (adapted, stacks))
    factors = {names[m]: terms for m, terms in (adapted | stacks).items()}
    ranks = {names[m]: stack_ranks.get(m, terms.rank) for m, terms in (adapted | stacks).items()}
    holders = dict(zip(parameters, stacked.holders(parameters), strict=True))
    head = dict(trained.head_tensors())
    tensors = head | {
        f"{holders.get(module, module)}.lora_{letter}.weight": factor
        for module, terms in factors.items()
        for letter, factor in (("A", terms.a), ("B", terms.b))
    }
    stored = {PREFIX + name: tensor for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", stored, dtype)

    rank, rank_pattern = _usual_and_others(ranks)
    alpha, alpha_pattern = _usual_and_others(
        {m: _tidy(f.scale * ranks[m]) for m, f in factors.items()}
    )
    settings = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[trained.task],
        "base_model_name_or_path": str(place._replace(revision=None)),
        "revision": place.revision,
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
    if inside:
        settings["exclude_modules"] = inside.tower_pattern
    write_json(folder / CONFIG_FILE, settings)


def _stack_experts(
    model: ModelDefinition, adapted: dict[str, Factors]
) -> tuple[dict[str, Factors], dict[str, int]]:
    """Take the terms of experts and routers out of `adapted`, and join them as PEFT does.

    Also returns their ranks for one expert.
    """
    family, stacks, ranks = model.base.family, {}, {}
    routed = stacked.routed_modules(family, model.spec) & adapted.keys()
    terms = {m: (f.a, f.b, f.scale) for m in routed for f in [adapted.pop(m)]}
    for parameter in stacked.parameters(family, model.spec):
        if joined := stacked.join(parameter, terms):
            stacks[parameter.name], ranks[parameter.name] = Factors(*joined[0]), joined[1]
    return stacks, ranks


def _tidy(alpha: float) -> float:
    """Without the rounding of a float32 scale."""
    alpha = float(f"{alpha:.7g}")
    return int(alpha) if alpha.is_integer() else alpha


def _usual_and_others(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    ((usual, _),) = collections.Counter(values.values()).most_common(1)
    return usual, {re.escape(module): v for module, v in values.items() if v != usual}


def _shortest_names(model: ModelDefinition, modules: Collection[str]) -> list[str]:
    """Ends of names by which PEFT finds `modules` and no others, if there are any."""
    in_layer = {model.base.family.in_layer(module)[1] for module in modules}
    for names in ({path.rpartition(".")[2] for path in in_layer}, in_layer):
        if {m for m in model.initial.projections if is_named(m, names)} == set(modules):
            return sorted(names)
    return []
