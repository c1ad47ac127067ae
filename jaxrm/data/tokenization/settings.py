"""These settings are all that is saved with a model about how its texts become tokens."""

import dataclasses
from typing import Any

from jaxrm.data.config import REVISION, DataConfig, Replies, SpecialTokens, Truncation
from jaxrm.data.forms import with_line_breaks
from jaxrm.errors import UserError

SHORT_FORM_LENGTH = 128
TYPED_TEXTS = ("prefix", "terminator", "step_separator", "step_break")
r"""The fields in which a config may write a line break as \n."""


@dataclasses.dataclass(frozen=True)
class TokenizationSettings:
    """This is the saved part of a `Tokenization`. Fields mean what they do in `DataConfig`.

    The defaults add nothing to what the tokenizer and its template do, which is how `transformers`
    feeds a model that was trained elsewhere.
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
    """Whether a truncated text keeps its ending. DPO's don't, or it would learn to stop there."""
    date: str = ""
    steps_apart: bool = False
    step_break: str = ""
    blank_steps: bool = False
    replies: Replies = "auto"
    prompt_ends_line: bool = True
    """Whether a line break may be put between a plain prompt and its steps. TRL puts none."""
    space_before_answer: bool = False
    """Whether a space before a verdict's word is a token of its own, as it is before a digit."""
    special_tokens: SpecialTokens = "auto"
    allow_omissions: bool = False
    revision: int = REVISION

    def __post_init__(self) -> None:
        if self.revision > REVISION:
            raise UserError("The model renders chats by rules that need a newer jaxrm.")

    @property
    def is_first_revision(self) -> bool:
        """Return whether chats go to the template unadapted, even if it loses parts of them.

        In revision 1, a verdict is also read right after the generation prompt, and control tokens
        are parsed.
        """
        return self.revision == 1

    @classmethod
    def from_config(cls, config: DataConfig, is_verdict: bool = False) -> "TokenizationSettings":
        fields: dict[str, Any] = {
            f.name: getattr(config, f.name, f.default) for f in dataclasses.fields(cls)
        }
        fields["revision"] = config.revision or REVISION
        if config.truncate == "auto":
            fields["truncate"] = "middle" if is_verdict and config.revision != 1 else "right"
        if config.form == "short":
            fields["max_length"] = min(config.max_length, SHORT_FORM_LENGTH)
        for name in TYPED_TEXTS:
            fields[name] = with_line_breaks(fields[name])
        return cls(**fields)
