"""An example that has been read but not yet tokenized: what a layout makes of a record."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrm.data.forms import Form
from jaxrm.data.message import Content

Label = float | None
"""None where the label is not known."""


@dataclasses.dataclass
class DraftText:
    """As its record has it. `Surroundings.form` decides whether it is plain or a chat."""

    prompt: Content
    response: Content
    labels: Sequence[Label] = ()
    step_ends: Sequence[int] = ()
    """For each step, how many characters of the response lie before its end."""
    step_labels: Sequence[Label] = ()
    turn_labels: Sequence[Label] = ()
    """One for each of the last so many assistant's turns."""
    rank: int = 0
    in_one_piece: bool = False
    """It came as one string or one chat, and the layout has only guessed where its prompt ends."""
    finished: bool = True
    old_values: Sequence[float] = ()


@dataclasses.dataclass
class Draft:
    """Fields mean what they do in `Example`."""

    texts: list[DraftText]
    forms: list[Form] = dataclasses.field(default_factory=list)
    """One for each text. A layout leaves them out, unless they are ids."""
    record: int = 0
    task: str = ""
    """What the trials of one task have in common, if the record says."""
    weight: float = 1.0
    margin: float = 0.0
    preference: float = 1.0
    subset: str = ""
    documents: Sequence[str] = ()
    document_scores: Sequence[float] = ()
    answers: Sequence[str] = ()
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_blank(self) -> bool:
        return not any(len(form.prompt) or len(form.response) for form in self.forms)

    @classmethod
    def of(cls, form: Form) -> "Draft":
        """Of a text that comes from no record, and has no label."""
        return cls([DraftText("", "")], [form])
