"""Shorten a command's imports, in ways that only the owner of a process may."""

import gc
import importlib
import sys

YOUNG_OBJECTS = 20_000


def collect_garbage_less_often() -> None:
    """Collect less often, as every full collection walks a million objects that imports make."""
    gc.set_threshold(max(gc.get_threshold()[0], YOUNG_OBJECTS))


def import_transformers_without_torch() -> None:
    """Have `transformers` start as it does where PyTorch is not installed.

    A command needs only its configs and tokenizers, but these import PyTorch if they can, which
    takes longer than all other imports. `transformers` looks for it once. PyTorch itself can still
    be imported, as for a pickle. Nothing changes if a user's config file has imported either.
    """
    if sys.modules.keys() & {"torch", "transformers"}:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers")
    finally:
        del sys.modules["torch"]
