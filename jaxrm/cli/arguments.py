"""Parse a command's flags with tyro: a config and its overrides, or a dataclass of options."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, TypeVar

import tyro

from jaxrm.config.data_file import hint
from jaxrm.config.recipes import load_config, recipe_names
from jaxrm.config.run import Config
from jaxrm.data.tokenization.preparing import SpecialTokens
from jaxrm.errors import UserError
from jaxrm.nn.attention import AttentionChoice

T = TypeVar("T")
_MARKERS = (tyro.conf.FlagCreatePairsOff, tyro.conf.PositionalMetavarFromFieldName)


def parse_config(argv: Sequence[str], prog: str) -> Config:
    """`--config FILE_OR_RECIPE`, and any field of the config as a flag."""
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
    unchanged = shown.flatten()
    return default.override({k: v for k, v in parsed.flatten().items() if v != unchanged[k]})


def parse_options(options: type[T], argv: Sequence[str], prog: str) -> T:
    args = _with_boolean_values(argv, {"as_chat", "data.as_chat", "verifier_as_chat"})
    return tyro.cli(options, args=args, prog=prog, config=_MARKERS)


def _field(argument: str) -> str:
    return argument.removeprefix("--").partition("=")[0].replace("-", "_")


def _refuse_unknown(argv: Sequence[str], fields: Collection[str]) -> None:
    for flag in (a for a in argv if a.startswith("--") and _field(a) not in fields):
        advice = hint(_field(flag), fields, "--") or "--help lists the flags."
        raise UserError(f"There is no flag {flag.partition('=')[0]}. {advice}")


def _with_boolean_values(argv: Sequence[str], booleans: Collection[str]) -> list[str]:
    """A boolean may be given as `--flag`, `--flag true` or `--flag=False`."""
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The flags of every command that runs a trained model."""

    model: tyro.conf.Positional[str]
    """An export, a run folder, a checkpoint or a hub id."""
    mesh: str = "auto"
    """Sizes of dp, fsdp and tp. One may be -1. `auto` replicates a model that fits a device."""
    cpu_devices: int | None = None
    """Emulate this many devices on the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute type."""
    max_length: Annotated[int | None, tyro.conf.arg(aliases=["--data.max-length"])] = None
    """The most tokens in a text. By default, what the model trained with."""
    base: str | None = None
    """The model that a state dict belongs to, or where an adapter's base is now."""
    quantize: Literal["none", "nf4"] | None = None
    """How the base was held when an adapter from elsewhere was trained."""
    attention: Annotated[AttentionChoice | None, tyro.conf.arg(aliases=["--model.attention"])] = (
        None
    )
    """As in training. By default `auto`, or for a checkpoint what its run used."""

    def loading(self) -> dict[str, Any]:
        """The arguments of `Scorer`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(ModelOptions)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringOptions(ModelOptions):
    """The flags of every command that scores."""

    truncate: Annotated[
        Literal["left", "right"] | None, tyro.conf.arg(aliases=["--data.truncate"])
    ] = None
    """Whether a longer text loses its start or its end. By default as in training."""
    as_chat: Annotated[bool | None, tyro.conf.arg(aliases=["--data.as-chat"])] = None
    """Render a plain prompt and response as two turns. By default as in training."""
    special_tokens: SpecialTokens = "parse"
    """With `text`, a control token that a message or a response spells stays text."""
    reduce: Literal["min", "product", "last"] | None = None
    """How a solution's step scores become one score. By default `min` for a process model."""

    def loading(self) -> dict[str, Any]:
        names = ("truncate", "as_chat", "special_tokens")
        return super().loading() | {name: getattr(self, name) for name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileOptions(ScoringOptions):
    """The flags of every command that runs a trained model over records."""

    file: tyro.conf.Positional[str]
    """The records: a file, a glob, a folder, a hub data set, or - for standard input."""
    layout: Annotated[str, tyro.conf.arg(aliases=["--data.layout"])] = ""
    """How to read a record. By default the columns tell."""
    columns: Annotated[str, tyro.conf.arg(aliases=["--data.columns"])] = ""
    """Your names for the layout's columns, as chosen=good,rejected=bad."""
    reference: str | None = None
    """Score with a causal LM, by its log-probability ratio to this model. For DPO, its base."""
