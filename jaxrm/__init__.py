"""Train reward models, value models and verifiers on any JAX mesh.

`__init__.pyi` lists the public API. Each name is imported on first use, so `import jaxrm` is quick
and needs only the standard library, as does the server's client in `jaxrm.rewards`.
"""

import ast
import importlib
from pathlib import Path
from typing import Any


def _read_stub() -> dict[str, tuple[str, str]]:
    """Return each public name's module and its name there, from the imports in `__init__.pyi`."""
    stub = ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
    return {
        alias.asname: (f"{__name__}.{statement.module}", alias.name)
        for statement in stub.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
        if alias.asname
    }


_ORIGINS = _read_stub()
__all__ = sorted(_ORIGINS)


def __getattr__(name: str) -> Any:
    if name not in _ORIGINS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _ORIGINS[name]
    return getattr(importlib.import_module(module), attribute)


def __dir__() -> list[str]:
    return list(__all__)
