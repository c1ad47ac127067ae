"""A config as data: YAML, or JSON, which is read as YAML.

Each value is read by the type of its field, not by YAML's guess. So `1e-5` is a number, and `no`
is text where the field is text.
"""

import dataclasses
import difflib
import json
import math
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.json_files import read_stamped

SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 1 << 20
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def read_settings(path: Path) -> dict[str, Any]:
    """By their flags' names, with `extends` among them if the file has it."""
    kinds = _types(Config) | {"extends": str, "format_version": int}
    settings: dict[str, Any] = {}
    for name, key, node in _entries(path, _parse(path), ""):
        where = f"{path}, line {key.start_mark.line + 1}"
        if name not in kinds:
            raise UserError(f"{where}: there is no setting {name!r}. {hint(name, kinds)}".strip())
        if name in settings:
            raise UserError(f"{where}: {name} is set twice.")
        try:
            settings[name] = _value(node, kinds[name])
        except ValueError as error:
            raise UserError(
                f"{where}: {name} should be {error}, but is {_spelling(node)}."
            ) from None
    if settings.pop("format_version", None):
        read_stamped(path)  # A run's own file, which a newer jaxrm may have written.
    return settings


def hint(name: str, known: typing.Collection[str], mark: str = "") -> str:
    """Suggests the same field in another section, or else a name that is spelt much like it."""
    elsewhere = [field for field in known if field.endswith("." + name.split(".")[-1])]
    close = elsewhere[:1] or difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {mark}{close[0]}?" if close else ""


def _types(section: type, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(section).items():
        is_section = isinstance(kind, type) and dataclasses.is_dataclass(kind)
        found |= _types(kind, f"{prefix}{name}.") if is_section else {prefix + name: kind}
    return found


def _parse(path: Path) -> yaml.Node | None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is past a config's limit of {MAX_BYTES:,} bytes. Is it data?")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            json.loads(text)  # YAML would let mistakes pass.
            text = text.replace("\t", " ")
        return yaml.compose(text, yaml.SafeLoader)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: this is not YAML ({error.problem}).") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"Can't read {path}: {str(error)[:200]}") from None


def _entries(path: Path, node: Any, prefix: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Sections may be nested, or spelt out in dotted keys."""
    if node is None or (prefix and _is_null(node)):
        return
    if not isinstance(node, yaml.MappingNode):
        raise UserError(
            f"{path}, line {node.start_mark.line + 1}: {prefix[:-1] or 'a config'} should hold "
            f"names with their values, but is {_spelling(node)}."
        )
    sections = {name.partition(".")[0] for name in _types(Config) if "." in name}
    for key, value in node.value:
        spelt = key.value if isinstance(key, yaml.ScalarNode) else _spelling(key)
        name = prefix + spelt.strip().lower().replace("-", "_")
        if name in sections:
            yield from _entries(path, value, f"{name}.")
        elif not prefix and isinstance(value, yaml.MappingNode) and value.value:
            yield f"{name}.{value.value[0][0].value}", key, value  # A misspelt section.
        else:
            yield name, key, value


def _value(node: yaml.Node, kind: Any) -> Any:
    """Raises `ValueError` with what was expected."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if _is_null(node) and type(None) in arguments else _value(node, arguments[0])
    if origin is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(_value(item, arguments[0]) for item in items)
    expected = f"one of {', '.join(arguments)}" if origin is Literal else _KINDS.get(kind, "null")
    if not isinstance(node, yaml.ScalarNode) or _is_null(node):
        raise ValueError(expected)
    # JSON spells a character beyond U+FFFF as two escapes, which YAML does not join.
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    try:
        if origin is Literal:
            return {choice: choice for choice in arguments}[text.lower()]
        if kind in (int, float):
            return _number(text, kind)
        return {str: text}[kind] if kind is not bool else _TRUTHS[text.lower()]
    except (KeyError, ValueError):
        raise ValueError(expected) from None


def _number(text: str, kind: type) -> float:
    if text.lstrip("+-").isdecimal():
        return int(text)
    number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(text)
    return kind(number)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _spelling(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return "empty" if _is_null(node) else repr(node.value[:60])
    return "a list" if isinstance(node, yaml.SequenceNode) else "a section"
