"""A config as data: YAML, or JSON, which is read as YAML.

Each value is read by the type of its field, not by YAML's guess. So `1e-5` is a number, and `no`
is text where the field is text. Without quotes, `false`, `None` and `null` are never text.
"""

import dataclasses
import difflib
import json
import re
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.json_files import read_versioned
from jaxrm.sections import checked, plain_type

SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 1 << 20
_STANDARD = "tag:yaml.org,2002:"
_KNOWN_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "seq", "map")
_ONE_LINE = {
    "train": ", as in a.jsonl,b.jsonl",
    "valid": ", as in easy=a.jsonl,hard=b.jsonl",
    "columns": ", as in chosen=good,rejected=bad",
    "options": ", as in width=2,power=1",
    "mesh": ", as in dp=2,fsdp=4",
}


@dataclasses.dataclass
class _Header:
    """The keys that a file may hold beside settings."""

    extends: str = ""
    format_version: int = 0


def read_settings(path: Path) -> dict[str, Any]:
    """Return a file's settings under their flags' names, and its `extends` if it has one."""
    owners = _owners(Config) | _owners(_Header)
    settings: dict[str, Any] = {}
    for name, key, node in _entries(path, _parse(path), ""):
        where = f"{path}, line {key.start_mark.line + 1}"
        if name not in owners:
            raise UserError(f"{where}: there is no setting {name!r}. {hint(name, owners)}".strip())
        if name in settings:
            raise UserError(f"{where}: {name} is set twice.")
        try:
            settings[name] = _value(node, owners[name], name.rpartition(".")[2])
        except ValueError as error:
            raise UserError(f"{where}: {name} {error}.") from None
        if name == "format_version":
            read_versioned(path)  # A run's own file, which a newer jaxrm may have written.
    settings.pop("format_version", None)
    return settings


def hint(name: str, known: Collection[str], mark: str = "") -> str:
    """Suggest the same field in another section, or else a name that is spelt much like it."""
    elsewhere = [field for field in known if field.endswith("." + name.split(".")[-1])]
    close = elsewhere[:1] or difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {mark}{close[0]}?" if close else ""


def _owners(section: type, prefix: str = "") -> dict[str, type]:
    """Return the dataclass that has each flag's field, by the flag's name."""
    found: dict[str, type] = {}
    for field in dataclasses.fields(section):
        kind, name = plain_type(section, field.name), prefix + field.name
        is_section = isinstance(kind, type) and dataclasses.is_dataclass(kind)
        found |= _owners(kind, f"{name}.") if is_section else {name: section}
    return found


class _Composer(yaml.SafeLoader):
    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        is_bare = kind is yaml.ScalarNode and implicit[0]
        if is_bare and value.lower() == "none":
            return _STANDARD + "null"
        tag = super().resolve(kind, value, implicit)
        return tag if tag.removeprefix(_STANDARD) in _KNOWN_TAGS else _STANDARD + "str"

    def compose_node(self, parent: Any, index: Any) -> Any:
        node: Any = super().compose_node(parent, index)
        if node.tag.removeprefix(_STANDARD) not in _KNOWN_TAGS:
            problem = f"the tag {node.tag.replace(_STANDARD, '!!')} has no meaning in a config"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node


def _parse(path: Path) -> yaml.Node | None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is past a config's limit of {MAX_BYTES:,} bytes. Is it data?")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            json.loads(text)  # YAML would let mistakes pass.
            text = text.replace("\t", " ")
        return yaml.compose(text, _Composer)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: can't read this YAML ({error.problem}).") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"Can't read {path}: {str(error)[:200]}") from None


def _entries(path: Path, node: Any, prefix: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield each setting's name, key and value. Sections may be nested, or in dotted keys."""
    if node is None or (prefix and node.tag == _STANDARD + "null"):
        return
    if not isinstance(node, yaml.MappingNode):
        raise UserError(
            f"{path}, line {node.start_mark.line + 1}: {prefix[:-1] or 'a config'} should hold "
            f"names with their values, but is {_text(node)[:60]!r}."
        )
    sections = {name.partition(".")[0] for name in _owners(Config) if "." in name}
    for key, value in node.value:
        name = prefix + _text(key).strip().lower().replace("-", "_")
        if name in sections:
            yield from _entries(path, value, f"{name}.")
        elif not prefix and name != "mesh" and isinstance(value, yaml.MappingNode) and value.value:
            yield f"{name}.{_text(value.value[0][0])}", key, value  # A misspelt section.
        else:
            yield name, key, value


def _value(node: yaml.Node, section: type, name: str) -> Any:
    kind = plain_type(section, name)
    takes_a_list = typing.get_origin(kind) is tuple
    items = node.value if takes_a_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        if takes_a_list:
            raise ValueError("must be a plain list")
        raise ValueError(f"must be a single value{_ONE_LINE.get(name, '')}")
    text = _text(node)
    is_bare_eos = text.lower() == "eos" and not getattr(node, "style", None)
    value: Any = text
    if isinstance(node, yaml.SequenceNode):
        value = [_text(item) for item in items]
    elif node.tag == _STANDARD + "null":
        value = "" if (name, text) == ("valid", "none") else None  # None leaves `valid` unset.
    elif node.tag == _STANDARD + "bool" and text.lower() == "false" and kind not in (int, float):
        value = False
    elif typing.get_origin(kind) is Literal or (name == "terminator" and is_bare_eos):
        value = int(text) if text.isdecimal() else text.lower()
    elif kind is float and text.isdecimal():
        value = int(text)
    elif kind is int and re.fullmatch(r"[\d.]+[eE][+-]?\d+", text):
        value = float(text)
    return checked(section, name, value)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        return "a list" if isinstance(node, yaml.SequenceNode) else "a section"
    # JSON spells a character beyond U+FFFF as two escapes, which YAML does not join.
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
