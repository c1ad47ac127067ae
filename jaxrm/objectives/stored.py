"""Describe a loss in a checkpoint or an export, so that the model is used without its code."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxrm import user_code
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.registry import make_objective, names_built_in
from jaxrm.sections import from_json

_TRAITS = "traits"


class StoredObjective(Objective):
    """Stands for a user's loss whose code is not loaded. It knows its data, but no loss."""

    def __init__(self, name: str, traits: Mapping[str, Any]) -> None:
        self._title = user_code.plain_name(name)
        self.kinds = tuple(traits.get("kinds", ()))  # type: ignore[misc]
        self.scale = traits.get("scale", "reward")
        self.per_token = traits.get("per_token", False)
        self.uses_head = traits.get("uses_head", True)
        self.uses_logits = traits.get("uses_logits", False)
        self.mode = TokenizationMode(**traits.get("mode", {}))

    @property
    def title(self) -> str:
        return self._title


def describe(config: ObjectiveConfig, objective: Objective) -> dict[str, Any]:
    """Return the JSON that is saved with a model which `objective` has trained."""
    name = user_code.stored_name(config.name)
    name = os.path.basename(name)  # An export may be published, and names no local folder.
    settings = dataclasses.asdict(dataclasses.replace(config, name=name))
    if names_built_in(name):
        return settings
    shared = ("kinds", "scale", "per_token", "uses_head", "uses_logits")
    traits = {key: getattr(objective, key) for key in shared}
    mode = {key: getattr(objective.mode, key) for key in ("ending", "turns")}
    return settings | {_TRAITS: traits | {"mode": mode}}


def stored_objective(saved: Mapping[str, Any]) -> Objective:
    """Return the objective that `describe` has saved. No code that it names is run."""
    name = saved.get("name", ObjectiveConfig.name)
    if not names_built_in(name):
        return StoredObjective(str(name), saved.get(_TRAITS, {}))
    return make_objective(from_json(ObjectiveConfig, saved))


def score_spec_of_old_file(saved: Mapping[str, Any], outputs: tuple[str, ...]) -> ScoreSpec:
    """Return the spec of a model that was saved without one, and so is read at its last token."""
    return dataclasses.replace(stored_objective(saved).score_spec(outputs), ending="whole")
