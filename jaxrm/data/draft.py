"""An example that has been read but not yet tokenized: what a layout makes of a record."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrm.data.chat import Content

Label = float | None
"""None where the label is not known."""


@dataclasses.dataclass
class DraftText:
    prompt: Content
    response: Content
    labels: Sequence[Label] = ()
    step_ends: Sequence[int] = ()
    """For each step, how many characters of the response lie before its end."""
    step_labels: Sequence[Label] = ()
    rank: int = 0
    whole: bool = False
    """It came as one string or chat. A string is never recast as a chat of prompt and response."""
    opened: bool = False
    """The template has rendered the prompt already, and left the reply open."""
    unfinished: bool = False
    """It is scored at the end of its last step, with nothing to close it."""


@dataclasses.dataclass
class Draft:
    """Fields mean what they do in `Example`."""

    texts: list[DraftText]
    record: int = 0
    weight: float = 1.0
    margin: float = 0.0
    preference: float = 1.0
    subset: str = ""
    documents: Sequence[str] = ()
    document_scores: Sequence[float] = ()
    answers: Sequence[str] = ()
    remarks: dict[str, Any] = dataclasses.field(default_factory=dict)
    template_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
