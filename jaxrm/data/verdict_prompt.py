"""A verdict's prompt may name a record's columns, as in `Is it the same as {reference}?`."""

import functools
import re
from collections.abc import Mapping

from jaxrm.data.columns import column_name

CRITERION_FIELD = "criterion"
"""A prompt that names this is asked once for each criterion of a rubric."""
_MARKUP = re.compile(r"(\{\{|\}\}|\{[^\W\d]\w*\})")


@functools.lru_cache(64)
def parts_of(prompt: str) -> tuple[str, ...]:
    """Return a prompt's literal texts, with the name of a column between each two.

    `{{` is a brace, and so is a `}}` that closes it. Any other brace, as in JSON, is itself.
    """
    parts = [""]
    open_braces = 0
    for number, piece in enumerate(_MARKUP.split(prompt)):
        is_markup = number % 2
        if is_markup and piece == "{{":
            parts[-1] += "{"
            open_braces += 1
        elif is_markup and piece == "}}" and open_braces:
            parts[-1] += "}"
            open_braces -= 1
        elif is_markup and piece != "}}":
            parts += [column_name(piece[1:-1]), ""]
        else:
            parts[-1] += piece
    return tuple(parts)


def columns_of(prompt: str) -> tuple[str, ...]:
    """Return the columns that a prompt names, each once."""
    return tuple(dict.fromkeys(parts_of(prompt)[1::2]))


def filled(prompt: str, columns: Mapping[str, str]) -> str:
    """Return a prompt with its columns' texts put in. Braces in those texts mean nothing."""
    parts = enumerate(parts_of(prompt))
    return "".join(columns[part] if number % 2 else part for number, part in parts)
