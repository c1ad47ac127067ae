"""A draft is what a layout makes of a record: an example that is not yet tokenized."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrm.data.forms import Form


@dataclasses.dataclass
class Draft:
    """A draft holds an example's raw texts. Its other fields mean what they do in `Example`."""

    texts: list[Form]
    record: int = 0
    task: str = ""
    """The id that all trials of one task share, if the record has one."""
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
        return not any(len(text.prompt) or len(text.response) for text in self.texts)

    @property
    def has_questions(self) -> bool:
        return bool(self.texts[0].questions)
