"""Write the config reference from the dataclasses: python docs/config_reference.py"""

import ast
import dataclasses
import inspect
import itertools
import typing
from pathlib import Path
from typing import Any

import jaxrm

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config reference

`python docs/config_reference.py` makes this page from the dataclasses.

A config is a [YAML or JSON file](training.md#a-config-as-a-file), or a Python file whose
`get_config()` returns a `jaxrm.Config`. `--config` takes such a file or the name of a recipe. Each
field is also a flag that overrides the config, spelled with `_` or `-`. The defaults below are the
dataclasses' own; a recipe sets others.
"""


def descriptions(cls: type) -> dict[str, str]:
    """The string that follows each field in the source."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: " ".join(following.value.value.split())
        for field, following in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def table(section: Any, prefix: str) -> list[str]:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    types = typing.get_type_hints(type(section))
    for name, meaning in descriptions(type(section)).items():
        if typing.get_origin(types[name]) is typing.Literal:
            meaning += f" One of {', '.join(f'`{c}`' for c in typing.get_args(types[name]))}."
        rows.append(f"| `--{prefix}{name}` | `{getattr(section, name)!r}` | {meaning} |")
    return rows


def page() -> str:
    config = jaxrm.Config()
    lines = [INTRODUCTION, *table(config, "")]
    for name, section in vars(config).items():
        if dataclasses.is_dataclass(section):
            lines += ["", f"## {name}", "", *table(section, f"{name}.")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
