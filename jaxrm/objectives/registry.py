"""Build the objective that a config names: a built-in one, or a user's own."""

import copy
import dataclasses
import importlib
import inspect
import json
from collections.abc import Callable
from typing import Any

import pydantic

from jaxrm import user_code
from jaxrm.errors import UserError
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.functions import FunctionLoss

_BUILT_IN = {
    "answer": "jaxrm.documents.answer:Answer",
    "binary": "jaxrm.objectives.binary:Binary",
    "bradley_terry": "jaxrm.objectives.bradley_terry:BradleyTerry",
    "causal_lm": "jaxrm.objectives.causal_lm:CausalLM",
    "critic": "jaxrm.objectives.critic:ClippedValue",
    "dpo": "jaxrm.objectives.dpo:Dpo",
    "judge": "jaxrm.objectives.judge:Judge",
    "plackett_luce": "jaxrm.objectives.plackett_luce:PlackettLuce",
    "process": "jaxrm.objectives.process:Process",
    "regression": "jaxrm.objectives.regression:Regression",
    "verifier": "jaxrm.objectives.verifier:OutcomeValue",
}
"""Each is imported only when it is asked for, so that scoring loads no document encoder."""
_FLAGS = [f.name for f in dataclasses.fields(ObjectiveConfig) if f.name not in ("name", "options")]
"""The options of the built-in objectives."""


def names_built_in(name: object) -> bool:
    return isinstance(name, str) and name in _BUILT_IN


def make_objective(config: ObjectiveConfig) -> Objective:
    """Return a new objective with the options of `config`. This runs the file that it may name."""
    obeyed = _flags_of(config.name)
    name = user_code.plain_name(config.name)
    for flag in _FLAGS:
        default = getattr(ObjectiveConfig, flag)
        if flag not in obeyed and getattr(config, flag) != default:
            advice = (
                "" if names_built_in(config.name) else " Your own loss takes --objective.options."
            )
            raise UserError(
                f"--objective.{flag} does not apply to the objective {name}. Leave it at "
                f"{default}.{advice}"
            )
    if not names_built_in(config.name):
        return _users_own(config)
    if config.options:
        raise UserError(
            f"--objective.options is for a loss of your own. The options of {name} have flags of "
            "their own, which `jaxrm train --help` lists."
        )
    return _built_in_class(name)(**{flag: getattr(config, flag) for flag in obeyed})


def switched(config: ObjectiveConfig, name: Any) -> ObjectiveConfig:
    """Return `config` for the objective `name`, without the options that only its own one obeys."""
    dropped = set(_flags_of(config.name)) - set(_flags_of(name))
    defaults = {flag: getattr(ObjectiveConfig, flag) for flag in dropped}
    return dataclasses.replace(config, name=name, options="", **defaults)


def _built_in_class(name: str) -> type[Objective]:
    module, _, attribute = _BUILT_IN[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def _flags_of(name: object) -> list[str]:
    if not (isinstance(name, str) and names_built_in(name)):
        return []
    return list(inspect.signature(_built_in_class(name)).parameters)


def _users_own(config: ObjectiveConfig) -> Objective:
    loss, flag = config.name, "--objective.name"
    name = user_code.plain_name(loss)
    if isinstance(loss, str):
        if not user_code.names_code(loss):
            raise UserError(
                f"{flag} {loss!r} is not one of {', '.join(_BUILT_IN)}. Name a loss of your own "
                "with its file, as in losses.py:hinge."
            )
        loss = user_code.load_object(loss, flag)
    if isinstance(loss, FunctionLoss):
        parameters = list(inspect.signature(loss.function).parameters.values())
        options = _parsed_options(config.options, parameters[2:], name, loss.options)
        return loss.with_options(**options)
    if isinstance(loss, type) and issubclass(loss, Objective):
        parameters = list(inspect.signature(loss).parameters.values())
        objective = loss(**_parsed_options(config.options, parameters, name, {}))
    elif isinstance(loss, Objective):
        if config.options:
            raise UserError(f"{name} is an instance, so give its options to its constructor.")
        objective = copy.copy(loss)
    else:
        raise UserError(
            f"The loss {name} is no objective. Decorate a function with @jaxrm.pair_loss or "
            "@jaxrm.label_loss, or subclass jaxrm.Objective."
        )
    _check_definition(objective, name)
    return objective


def _check_definition(objective: Objective, name: str) -> None:
    kinds = getattr(objective, "kinds", ())
    known = ("preference", "labelled", "steps", "rollouts", "text")
    if not kinds or isinstance(kinds, str) or not set(kinds) <= set(known):
        raise UserError(f"The objective {name} needs `kinds`, a tuple of some of {known}.")
    if objective.scale not in ("reward", "log_odds", "value"):
        raise UserError(f"The objective {name} needs a `scale` of reward, log_odds or value.")
    kind = type(objective)
    has_loss = kind.loss is not Objective.loss or kind.term_values is not Objective.term_values
    if kind.readouts is Objective.readouts or (objective.uses_head and not has_loss):
        raise UserError(f"The objective {name} must define the methods `readouts` and `loss`.")


def _parsed_options(
    text: str, parameters: list[inspect.Parameter], name: str, preset: dict[str, Any]
) -> dict[str, Any]:
    """Return the values in `width=2,power=1`, each converted to the type of its parameter."""
    by_name = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    options = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if key not in by_name or not equals:
            raise UserError(
                f"--objective.options {pair!r} should be NAME=VALUE, for an option of {name}. It "
                f"has {', '.join(by_name) or 'none'}."
            )
        try:
            options[key] = _converter(by_name[key])(value)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise UserError(f"--objective.options {pair!r} is refused. {problem}.") from None
    for key, parameter in by_name.items():
        if parameter.default is parameter.empty and key not in options | preset:
            raise UserError(f"The loss {name} needs --objective.options {key}=VALUE.")
    return options


def _converter(parameter: inspect.Parameter) -> Callable[[str], Any]:
    """Return the function that reads a value: by the annotation, or else by the default's type."""
    kind = parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        by_default = {bool: bool, str: str, int: int | float, float: float}
        kind = by_default.get(type(parameter.default), int | float | str)
    adapter: pydantic.TypeAdapter = pydantic.TypeAdapter(kind)

    def convert(text: str) -> Any:
        try:
            return adapter.validate_python(text if kind is str else json.loads(text))
        except json.JSONDecodeError:
            return adapter.validate_python(text)

    return convert
