"""Turn a path or a URL that the user gave into a path object, on a disk or in a bucket."""

import importlib.util
import os
import re
from pathlib import Path
from typing import cast

from jaxrm.errors import UserError

CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}
"""The fsspec package for each URL scheme. The extra that installs it is named after the scheme."""
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def has_scheme(name: str | os.PathLike) -> bool:
    """Return whether `name` is a URL, such as `s3://bucket/key`, and not a local path."""
    return bool(_SCHEME.match(os.fspath(name)))


def cache_folder() -> Path:
    """Return jaxrm's cache folder, which holds only files that can be recreated."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "jaxrm"


def with_home(name: str | os.PathLike) -> str:
    """Return `name` with a leading `~` expanded to the home folder.

    If a folder exists under the unexpanded name and is not empty, `name` is returned as it is.
    """
    text = os.fspath(name)
    if not text.startswith("~") or (text.strip("~/") and any(Path(text).glob("*"))):
        return text
    return os.path.expanduser(text)


def locate(name: str | os.PathLike) -> Path:
    """Return the path for `name`, after checking a URL's scheme and that its client is installed.

    For a bucket this is an `etils.epath.Path`, which has only some of the methods of `Path`.
    """
    text = os.fspath(name)
    if not (match := _SCHEME.match(text)):
        return Path(with_home(text))
    scheme = match[1]
    if scheme not in CLIENTS:
        raise UserError(f"{text} has the scheme {scheme}://. Give a local path, gs:// or s3://.")
    if not text.removeprefix(match[0]).partition("/")[0]:
        raise UserError(f"{text} names no bucket.")
    if importlib.util.find_spec(CLIENTS[scheme]) is None:
        raise UserError(f"{text} needs {CLIENTS[scheme]}: pip install 'jaxrm[{scheme}]'.")
    import fsspec.config
    from etils import epath

    os.environ.setdefault("EPATH_USE_TF", "0")  # Or etils prefers TensorFlow's client to fsspec's.
    for protocol in {"gs": ("gs", "gcs"), "s3": ("s3",)}[scheme]:
        # Other hosts write there too, so listings must not be cached.
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    return cast(Path, epath.Path(text))


def absolute(name: str | os.PathLike) -> Path:
    return locate(name) if has_scheme(name) else locate(name).resolve()


def on_disk(name: str, flag: str) -> Path:
    """Return the local path for `name`. Raise a `UserError` about `flag` if it is a URL."""
    if has_scheme(name):
        raise UserError(f"{flag} must be on a disk, not {name}.")
    return locate(name)
