"""Check that a checkpoint belongs to a model and an optimizer, before training goes on."""

import dataclasses
from collections.abc import Mapping

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.hf import fingerprints
from jaxrm.hf.definition import ModelDefinition
from jaxrm.models.config import PATHS, ModelConfig
from jaxrm.parallel.sharding import ParamSpec

ORIGIN = "origin"
"""The key of the fingerprint of the weights that a run started from."""
DATA = ("data.train", "data.valid")
"""The keys of the fingerprints of tokens and labels."""
_FREE = (*PATHS, "dtype", "matmul", "attention", "verdict_prompt", "head_init")
"""These leave the meaning of saved weights as it is, or their contents are compared instead."""


def model_fingerprints(model: ModelDefinition) -> dict[str, str]:
    """Return the fingerprints of the model's files, which are read again at each start."""
    return {"model.name": model.frozen_fingerprint()} | fingerprints.of_files(model)


def fingerprints_without_data(model: ModelDefinition) -> dict[str, str]:
    """Return the fingerprints of a checkpoint from outside a run. No run's data matches them."""
    return model_fingerprints(model) | dict.fromkeys((*DATA, ORIGIN), "")


def changed_settings(config: ModelConfig, saved: Checkpoint) -> list[str]:
    """Return a clause for each of the model's settings that gives saved weights another meaning."""
    before = dataclasses.asdict(saved.config.model)
    return [
        f"{name} was {before[name]!r} and is now {now!r}"
        for name, now in dataclasses.asdict(config).items()
        if name not in _FREE and now != before[name]
    ]


def changed_model(
    model: ModelDefinition, optimizer_state: Mapping[str, ParamSpec], saved: Checkpoint
) -> list[str]:
    """Return a clause on the first difference in the model's files or in the arrays' shapes."""
    name, before = model.config.name, saved.progress.fingerprints
    current = model_fingerprints(model)
    weights = current.pop("model.name")
    if parts := fingerprints.changed(before, current):
        return [f"--model.name {name!r} has changed in its {parts}"]
    if weights != before["model.name"]:
        was = saved.config.model.name
        return [
            f"--model.name was {was!r} (fingerprint {before['model.name'][:8] or 'none'}) and is "
            f"now {name!r}, with other contents ({weights[:8] or 'none'})"
        ]
    if _shapes(saved.param_specs) != _shapes(model.trainable):
        return [f"--model.name {name!r} now holds a model of another shape"]
    old, new = _arrays(saved.groups.get("optimizer", optimizer_state)), _arrays(optimizer_state)
    if old != new:
        had, has = min(old - new, default="nothing"), min(new - old, default="nothing")
        return [f"the optimizer's state has another structure, with {has} in the place of {had}"]
    return []


def _shapes(param_specs: Mapping[str, ParamSpec]) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in param_specs.items()}


def _arrays(param_specs: Mapping[str, ParamSpec]) -> set[str]:
    return {f"{name} {spec.dtype}{list(spec.shape)}" for name, spec in param_specs.items()}
