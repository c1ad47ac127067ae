"""A section of a config: a dataclass whose values are checked and converted by their types."""

import dataclasses
import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from jaxrm import migrations, user_code
from jaxrm.errors import UserError

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
TextOrObject = pydantic.SkipValidation[str]
"""Text in a flag or a file. From Python it may be an object, which is kept as it is."""

Function = typing.TypeVar("Function", bound=Callable[..., Any])

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_OFF = {"terminator": "none", "quantize": "none", "clip": 0.0}
"""The value that None and False stand for, in fields that are not turned off by being empty."""
_OFF_WORDS = {"wandb": ("false", "no", "off", "none")}
"""In these fields, a word that turns the setting off must not be taken for a name."""
_MAY_NAME_CODE = (("ObjectiveConfig", "name"), ("DataConfig", "layout"))


class Section:
    """The base of a frozen dataclass of options, which pydantic checks against their types.

    A subclass adds only the checks that no type can express.
    """

    def __post_init__(self: Any) -> None:
        section = type(self).__name__.removesuffix("Config").lower()
        for field in dataclasses.fields(self):
            try:
                value = checked(type(self), field.name, getattr(self, field.name))
            except ValueError as error:
                flag = f"--{section}.{field.name}" if section else f"--{field.name}"
                raise UserError(f"{flag} {error}.") from None
            object.__setattr__(self, field.name, value)


def from_json(cls: Any, content: Mapping[str, Any], version: int = 1) -> Any:
    """Return a dataclass with the meaning that it had when it was saved, in the format `version`.

    Fields that were added since take their defaults. A name of the form `file.py:name` is marked
    so that it can't be loaded, since whoever wrote the file need not be trusted.
    """
    if unknown := sorted(set(content) - {field.name for field in dataclasses.fields(cls)}):
        raise UserError(f"The saved setting {unknown[0]!r} needs a newer jaxrm.")

    def decode(name: str, value: Any) -> Any:
        kind = plain_type(cls, name)
        if dataclasses.is_dataclass(kind):
            return from_json(kind, value, version)
        if (cls.__name__, name) in _MAY_NAME_CODE:
            return user_code.disarmed(str(value or ""))
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        if choices and value not in (*choices, getattr(cls, name)):  # The default may be None.
            if version >= migrations.CHOICES_CHECKED_SINCE:
                raise UserError(
                    f"The saved setting {name!r} is {value!r}, which is not one of "
                    f"{', '.join(map(str, choices))}. It needs a newer jaxrm, or is damaged."
                )
            return migrations.unknown_choice(name, getattr(cls, name))
        return bool(value) if kind is bool and value is not None else value

    return cls(**{name: decode(name, value) for name, value in content.items()})


def checked(section: type, name: str, value: Any) -> Any:
    """Return `value` as the field's type, or raise `ValueError` with the rest of a sentence."""
    kind = plain_type(section, name)
    if dataclasses.is_dataclass(kind):
        return value
    return _validated(_loosely(section, name, value), _hints(section)[name], kind)


def checked_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return the value of a keyword argument as its type, or raise `UserError`."""
    try:
        return _validated(value, annotation, _plain(annotation))
    except ValueError as error:
        raise UserError(f"{name} {error}.") from None


def checks_arguments(function: Function) -> Function:
    """Decorate a function, so that its named arguments are checked against their annotations."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checking(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        for name, value in call.arguments.items():
            annotation = signature.parameters[name].annotation
            call.arguments[name] = checked_argument(name, value, annotation)
        return function(*call.args, **call.kwargs)

    return typing.cast(Function, checking)


def _validated(value: Any, annotation: Any, kind: Any) -> Any:
    try:
        result = _adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        limits = error.errors()[0].get("ctx", {})
        broken = [f"{words} {limits[key]:g}" for key, words in _BOUNDS.items() if key in limits]
        expected = broken[0] if broken else _described(kind)
        raise ValueError(f"must be {expected}, not {repr(value)[:60]}") from None
    return value if type(value) is int and kind is float else result  # Files show 32, not 32.0.


@functools.cache
def plain_type(section: type, name: str) -> Any:
    """Return a field's type without its bounds, and without `| None`."""
    return _plain(_hints(section)[name])


def _plain(annotation: Any) -> Any:
    while typing.get_origin(annotation) in (typing.Union, types.UnionType, Annotated):
        annotation = typing.get_args(annotation)[0]
    return annotation


def _loosely(section: type, name: str, value: Any) -> Any:
    """Convert what people write and pydantic would refuse: a path, one item, or None for off."""
    kind = plain_type(section, name)
    is_list = typing.get_origin(kind) is tuple
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and is_list:
        return (value,)
    is_off_word = isinstance(value, str) and value.lower() in _OFF_WORDS.get(name, ())
    if not (value is None or value is False or is_off_word):
        return value
    default = getattr(section, name, None)
    if value is None and default is None:
        return None
    if name in _OFF:
        return _OFF[name]
    if kind is bool or ((kind is str or is_list) and not default):
        return kind()
    return value


def _described(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, typing.get_args(kind)))}"
    if typing.get_origin(kind) is tuple:
        first, last = typing.get_args(kind)
        return f"a list{'' if last is ... else ' of two'}, each item {_described(first)}"
    return _KINDS[kind]


@functools.cache
def _hints(section: type) -> dict[str, Any]:
    return typing.get_type_hints(section, include_extras=True)


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(annotation, config={"allow_inf_nan": False})
