"""The `data` section of a config says where records come from and how they become tokens."""

import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

from pydantic import Field

from jaxrm.errors import UserError
from jaxrm.sections import Count, Section, Share, TextOrObject, Whole

if TYPE_CHECKING:
    from jaxrm.data.user_layout import Layout

    Records = str | Iterable[Mapping[str, Any]]
    LayoutChoice = str | Layout | type[Layout]
else:
    Records = LayoutChoice = TextOrObject

Truncation = Literal["right", "left", "middle", "drop"]
Replies = Literal["auto", "sampled", "policy", "templated"]
SpecialTokens = Literal["auto", "parse", "text"]
REVISION: Final = 2
"""The newest revision of the rules for rendering chats. A model keeps the one it trained with."""

HARMLESS_FIELDS = frozenset({"cache_dir", "step_break", "blank_steps", "allow_cut_duplicates"})
"""Fields that change neither the examples nor their order."""


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    """These options say where the records come from and how they become tokens."""

    train: Records = ""
    """A file, glob, folder or hub data set (ORG/NAME, ORG/NAME:SPLIT, ORG/NAME:CONFIG:SPLIT).
    Mix several with commas; a.jsonl@2,b.jsonl@0.5 takes the first twice and half of the second.
    From Python, also a datasets.Dataset, a pandas DataFrame or a list of dicts."""
    valid: Records | None = None
    """Validation data; an empty string means none. Name several as easy=a.jsonl,hard=b.jsonl:
    the first picks the best model. When unset, valid_fraction of the training data is used."""
    test: Records = ""
    """Test data. The best model is evaluated on it once, at the end."""
    valid_fraction: Share = 0.0
    """The fraction of the training prompts to hold out when valid is unset."""
    split_seed: Whole | None = None
    """The seed that picks the held-out prompts. By default 0, or that of the resumed run."""

    layout: LayoutChoice = ""
    """The records' format: a built-in layout such as pairs, or your own as formats.py:MyLayout.
    From Python, also a jaxrm.Layout class or instance. By default the columns decide."""
    columns: str = ""
    """Your names for the layout's columns, as chosen=good,rejected=bad. weight= ignores one."""
    attributes: tuple[str, ...] = ()
    """Several label columns to learn, in place of the one column `label`."""
    form: Literal["short", "long"] = "long"
    """Which answer of a document record to learn. The short form has at most 128 tokens."""
    skip_bad_records: bool = False
    """Skip and list the records that cannot be read, instead of stopping at the first."""

    max_length: Annotated[int, Field(ge=2)] = 1024
    """The most tokens in one text."""
    max_document_length: Annotated[int, Field(ge=3)] = 256
    """The most tokens in one passage of a document."""
    truncate: Literal["auto", Truncation] = "auto"
    """Where to cut a text that is too long: right (its end), left (its start) or middle. drop
    leaves the record out. By default right, or middle for a verdict."""
    prefix: str = ""
    """Text to put before every plain text that does not start with it."""
    terminator: str = "eos"
    """Text to put after every plain text that does not end with it: eos, none, or your own."""
    step_separator: str = "\n"
    r"""Text to put after each step of a solution that lists its steps. \n is a line break."""
    step_break: str = ""
    """When scoring, split a response into steps at this text if it has no step_separator."""
    blank_steps: bool = False
    """When scoring splits a response, count a blank part as a step of its own."""
    steps_apart: bool = False
    """Tokenize the prompt, each step and each separator separately, so that no token spans two."""
    as_chat: bool = False
    """Render a plain prompt and response with the chat template. This is on by default if all the
    training data is chats."""
    date: str = ""
    """The date that the chat template prints, as 2025-01-31. By default the run's first day."""
    join_blocks: bool = False
    """Join unlabelled texts and cut them into blocks of max_length."""

    share_prefixes: bool = True
    """Put examples with a long shared prefix into one batch, which computes that prefix once."""
    max_group: Count = 8
    """The most examples that are kept together because they share a prefix."""
    cache_dir: str = ""
    """Where tokenized data is kept. By default $XDG_CACHE_HOME/jaxrm or ~/.cache/jaxrm."""

    replies: Replies = "auto"
    """How to render a chat's last reply. sampled: the generation prompt, then the reply unchanged.
    policy: the generation prompt, then the reply as the template prints it. templated: the whole
    chat as the template prints it. By default the data and the objective decide."""
    special_tokens: SpecialTokens = "auto"
    """How to read a special token that is written in a message or a response: as that token (parse)
    or as text. By default it is text where it could forge a chat's turn."""
    allow_omissions: bool = False
    """Accept a record even if a part of it can't reach the model."""
    revision: Literal[1, 2] | None = None
    """The version of the rules for rendering chats and verdicts. By default 2, or the version that
    the resumed run or the starting model trained with."""
    allow_cut_duplicates: bool = False
    """Train even if truncation makes most texts equal to another text with a different label."""

    @property
    def holds_out(self) -> bool:
        """Return whether the validation data is split off from the training data."""
        return self.valid is None and self.valid_fraction > 0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            datetime.date.fromisoformat(self.date or "2025-01-31")
        except ValueError:
            raise UserError(f"--data.date should look like 2025-01-31: {self.date!r}") from None
