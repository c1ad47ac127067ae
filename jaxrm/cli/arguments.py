"""Parse a command's flags with tyro: a config and its overrides, or a dataclass of options."""

import argparse
import re
import typing
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import tyro

from jaxrm.cli import console
from jaxrm.config.data_file import hint
from jaxrm.config.recipes import load_config, recipe_names
from jaxrm.config.run import Config
from jaxrm.errors import UserError

T = TypeVar("T")
_MARKERS = (tyro.conf.FlagCreatePairsOff, tyro.conf.PositionalMetavarFromFieldName)


def parse_config(argv: Sequence[str], prog: str) -> Config:
    """Return the config that `--config` names, with any of its fields overridden by a flag."""
    parser = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    known, rest = parser.parse_known_args(argv)
    default = load_config(known.config) if known.config else Config()
    flat = default.flatten()
    _refuse_unknown(rest, [*flat, "config", "help"])
    # tyro can't show records that a config holds in memory, so they are put back afterwards.
    shown = Config.from_json(default.to_json())
    parsed = tyro.cli(
        Config,
        args=_with_boolean_values(rest, {k for k, v in flat.items() if isinstance(v, bool)}),
        default=shown,
        prog=f"{prog} --config FILE_OR_RECIPE",
        description=f"Every field overrides the config. Recipes: {', '.join(recipe_names())}.",
        config=(tyro.conf.FlagConversionOff,),
        use_underscores=True,
    )
    given = {_field(argument) for argument in rest if argument.startswith("--")}
    return default.override({k: v for k, v in parsed.flatten().items() if k in given})


def call_with_flags(function: Callable[..., T], argv: Sequence[str], prog: str) -> T:
    """Call a function or a dataclass, with a flag for each parameter and its docstring as help."""
    types = typing.get_type_hints(function)
    for flag in filter(re.compile(r"--(data|model)\.").match, argv):
        if (name := _field(flag).partition(".")[2]) in types:
            short = name.replace("_", "-")
            raise UserError(
                f"{flag.partition('=')[0]} is a flag of training. Here it is --{short}."
            )
    console.option_names.update(types)
    args = _with_boolean_values(argv, {name for name in types if types[name] == bool | None})
    return tyro.cli(function, args=args, prog=prog, config=_MARKERS)


def _field(argument: str) -> str:
    return argument.removeprefix("--").partition("=")[0].replace("-", "_")


def _refuse_unknown(argv: Sequence[str], fields: Collection[str]) -> None:
    for flag in (a for a in argv if a.startswith("--") and _field(a) not in fields):
        advice = hint(_field(flag), fields, "--") or "--help lists the flags."
        if flag.startswith("--objective."):
            advice += " A loss of your own takes --objective.options NAME=VALUE."
        raise UserError(f"There is no flag {flag.partition('=')[0]}. {advice}")


def _with_boolean_values(argv: Sequence[str], booleans: Collection[str]) -> list[str]:
    """Spell out each boolean, which may be given as `--flag`, `--flag true` or `--flag=False`."""
    result, rest = [], list(argv)
    while rest:
        argument = rest.pop(0)
        if argument.startswith("--") and _field(argument) in booleans:
            flag, equals, value = argument.partition("=")
            if not equals:
                value = rest.pop(0) if rest and rest[0].lower() in ("true", "false") else "True"
            argument = f"{flag}={value.capitalize()}"
        result.append(argument)
    return result
