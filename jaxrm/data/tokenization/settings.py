"""All that is saved with a model about how its texts become tokens."""

import dataclasses
from typing import Any

from jaxrm.data.config import DataConfig, Replies, Truncation
from jaxrm.data.forms import with_line_breaks

SHORT_FORM_LENGTH = 128
TYPED_TEXTS = ("prefix", "terminator", "step_separator", "step_break")
r"""In a config, these may spell a line break as \n."""


@dataclasses.dataclass(frozen=True)
class TokenizationSettings:
    """Fields mean what they do in `DataConfig`.

    The defaults add nothing to what the tokenizer and its template do, which is how
    `transformers` feeds a model that was trained elsewhere.
    """

    max_length: int = 1024
    prefix: str = ""
    terminator: str = "none"
    truncate: Truncation = "right"
    step_separator: str = "\n"
    as_chat: bool = False
    max_document_length: int = 256
    form: str = "long"
    keep_ending: bool = True
    """Whether a cut pair keeps its ending. Not for DPO, which would learn to end texts there."""
    date: str = ""
    steps_apart: bool = False
    step_break: str = ""
    blank_steps: bool = False
    replies: Replies = "auto"
    prompt_ends_line: bool = True
    """Whether a line break may be put between a plain prompt and its steps. TRL puts none."""

    @classmethod
    def from_config(cls, config: DataConfig) -> "TokenizationSettings":
        fields: dict[str, Any] = {
            f.name: getattr(config, f.name, f.default) for f in dataclasses.fields(cls)
        }
        if config.form == "short":
            fields["max_length"] = min(config.max_length, SHORT_FORM_LENGTH)
        for name in TYPED_TEXTS:
            fields[name] = with_line_breaks(fields[name])
        return cls(**fields)
