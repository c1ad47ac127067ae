"""From a name that the user gave to a path, on a disk or in a bucket."""

import importlib.util
import os
import re
from pathlib import Path
from typing import cast

from jaxrm.errors import UserError

CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}
"""Each scheme is also the name of the extra that installs its client."""
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def has_scheme(name: str | os.PathLike) -> bool:
    return bool(_SCHEME.match(os.fspath(name)))


def cache_folder() -> Path:
    """Return the folder in which jaxrm keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "jaxrm"


def with_home(name: str | os.PathLike) -> str:
    """Return `name` with the home folder in the place of a leading `~`.

    A run that lies in a folder named `~` is still found under its name.
    """
    text = os.fspath(name)
    if not text.startswith("~") or (text.strip("~/") and any(Path(text).glob("*"))):
        return text
    return os.path.expanduser(text)


def locate(name: str | os.PathLike) -> Path:
    """In a bucket it is etils' path, which has only some of the methods of `Path`."""
    text = os.fspath(name)
    if not (found := _SCHEME.match(text)):
        return Path(with_home(text))
    if (scheme := found[1]) not in CLIENTS:
        raise UserError(f"{text} has the scheme {scheme}://. Give a local path, gs:// or s3://.")
    if not text.removeprefix(found[0]).partition("/")[0]:
        raise UserError(f"{text} names no bucket.")
    if importlib.util.find_spec(CLIENTS[scheme]) is None:
        raise UserError(f"{text} needs {CLIENTS[scheme]}: pip install 'jaxrm[{scheme}]'.")
    import fsspec.config
    from etils import epath

    os.environ.setdefault("EPATH_USE_TF", "0")  # Or etils prefers TensorFlow's client to fsspec's.
    for protocol in {"gs": ("gs", "gcs"), "s3": ("s3",)}[scheme]:
        # Other hosts write there too, so no listing may be remembered.
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    return cast(Path, epath.Path(text))


def absolute(name: str | os.PathLike) -> Path:
    return locate(name) if has_scheme(name) else locate(name).resolve()


def on_disk(name: str, flag: str) -> Path:
    if has_scheme(name):
        raise UserError(f"{flag} must be on a disk, not {name}.")
    return locate(name)
