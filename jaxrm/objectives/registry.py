"""Find an objective by the name of its file."""

import dataclasses
import importlib
import pkgutil

from jaxrm import objectives
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.errors import UserError
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig

_ELSEWHERE = {"answer": "jaxrm.documents.answer"}
"""Objectives that belong to an extension, and are imported only when they are asked for."""


def make_objective(config: ObjectiveConfig) -> Objective:
    return _named(config.name)(config)


def _named(wanted: str) -> type[Objective]:
    if wanted in _ELSEWHERE:
        return importlib.import_module(_ELSEWHERE[wanted]).OBJECTIVE
    names = [module.name for module in pkgutil.iter_modules(objectives.__path__)]
    modules = {name: importlib.import_module(f"{objectives.__name__}.{name}") for name in names}
    known = {name: m.OBJECTIVE for name, m in modules.items() if hasattr(m, "OBJECTIVE")}
    if wanted not in known:
        listed = ", ".join(sorted([*known, *_ELSEWHERE]))
        raise UserError(f"--objective.name {wanted!r} is not one of {listed}.")
    return known[wanted]


def switched(config: ObjectiveConfig, name: str) -> ObjectiveConfig:
    """Return `config` for the objective `name`, less the options that only its own one obeys."""
    own = set(_named(config.name).options) - set(_named(name).options)
    return dataclasses.replace(config, name=name, **{k: getattr(ObjectiveConfig, k) for k in own})


def score_spec_of_old_file(config: ObjectiveConfig, outputs: tuple[str, ...]) -> ScoreSpec:
    """For a model that was saved without one. Those were all read at a text's last token."""
    return dataclasses.replace(make_objective(config).score_spec(outputs), ending="whole")
