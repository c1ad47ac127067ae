"""Load a user's own Python: a config file, or a loss or a layout that is named as `file.py:name`.

Only a name that the user gives in a flag, a config or a call may come here. A name that is read
from a checkpoint or an export must not, since opening those runs no code.
"""

import contextlib
import hashlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError

_FROM_PYTHON = " (from Python)"
_NOT_LOADED = " (not loaded)"


def names_code(name: object) -> bool:
    """Return whether `name` has the form `file.py:name`."""
    if not isinstance(name, str):
        return False
    file, _, attribute = name.rpartition(":")
    return file.endswith(".py") and attribute.isidentifier()


def stored_name(code: Any) -> str:
    """Return the text that stands for a loss or a layout in a file, also if that is an object."""
    if isinstance(code, str):
        return code
    if isinstance(code, type):
        return code.__name__ + _FROM_PYTHON
    return getattr(code, "title", type(code).__name__) + _FROM_PYTHON


def disarmed(name: Any) -> Any:
    """Return a name that was read from a stored file, in a form that `names_code` refuses."""
    return name + _NOT_LOADED if names_code(name) else name


def is_missing(name: Any) -> bool:
    """Return whether a stored name stands for code that the user must give again."""
    return isinstance(name, str) and name.endswith((_FROM_PYTHON, _NOT_LOADED))


def plain_name(code: Any) -> str:
    """Return the name of a loss or a layout as the user gave it, without any mark."""
    return stored_name(code).removesuffix(_FROM_PYTHON).removesuffix(_NOT_LOADED)


def without_file(code: Any) -> str:
    """Return a name by which a loss or a layout is compared, wherever its file lies."""
    is_users = not isinstance(code, str) or names_code(code) or is_missing(code)
    name = plain_name(code)
    return f"your own {name.rpartition(':')[2]}" if is_users else name


def load_object(name: str, flag: str) -> Any:
    """Return the object that `file.py:name` names. Error messages begin with `flag`."""
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{flag} {name}: there is no file {path.absolute()}.")
    module = import_file(path)
    if not hasattr(module, attribute):
        raise UserError(f"{flag} {name}: {path} defines no {attribute!r}.")
    return getattr(module, attribute)


def import_file(path: Path) -> types.ModuleType:
    """Import a Python file, once for each version of its text. It may import its neighbours."""
    source, absolute = path.read_bytes(), path.resolve()
    name = f"jaxrm_user_{hashlib.sha256(bytes(absolute) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(absolute)
        if str(absolute.parent) not in sys.path:
            sys.path.append(str(absolute.parent))
        try:
            with errors_of(path):
                exec(compile(source, absolute, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def errors_of(path: Path) -> Iterator[None]:
    """Turn any error of the code in the file `path` into a `UserError` that names its line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()
        ]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise UserError(f"{place}: {type(error).__name__}: {error}") from None
