"""Where the records come from and how they become tokens."""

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
"""Of the rules by which chats become tokens. A model keeps the one that it trained with."""

HARMLESS_FIELDS = frozenset({"cache_dir", "step_break", "blank_steps", "allow_cut_duplicates"})
"""Fields that change neither the examples nor their order."""


@dataclasses.dataclass(frozen=True)
class DataConfig(Section):
    """Where the records come from and how they become tokens."""

    train: Records = ""
    """A file, glob, folder or hub data set (ORG/NAME, ORG/NAME:SPLIT, ORG/NAME:CONFIG:SPLIT).
    Mix several with commas; a.jsonl@2,b.jsonl@0.5 takes the first twice and half of the second.
    From Python, also a datasets.Dataset, a pandas DataFrame or a list of dicts."""
    valid: Records | None = None
    """Validation data; an empty string means none. Name several as easy=a.jsonl,hard=b.jsonl:
    the first picks the best model. When unset, valid_fraction of the training data is used."""
    test: Records = ""
    """Data to report on once, with the best model."""
    valid_fraction: Share = 0.0
    """Share of the training prompts to hold out when valid is unset."""
    split_seed: Whole | None = None
    """Picks the prompts that are held out. By default 0, or the seed that a stored run has used."""

    layout: LayoutChoice = ""
    """The records' format: a built-in layout such as pairs, or your own as formats.py:MyLayout.
    From Python, also a jaxrm.Layout class or instance. By default the columns decide."""
    columns: str = ""
    """Your names for the layout's columns, as chosen=good,rejected=bad. weight= ignores one."""
    attributes: tuple[str, ...] = ()
    """Columns that each hold a label, in place of the one column `label`."""
    form: Literal["short", "long"] = "long"
    """Which answer of a document record to learn. The short form has at most 128 tokens."""
    skip_bad_records: bool = False
    """Skip and list the records that cannot be read, instead of stopping at the first."""

    max_length: Annotated[int, Field(ge=2)] = 1024
    """The most tokens in one text."""
    max_document_length: Annotated[int, Field(ge=3)] = 256
    """The most tokens in one passage of a document."""
    truncate: Literal["auto", Truncation] = "auto"
    """What a longer text loses: its end (right), its start (left), or what lies between its task
    and its end (middle). Or drop its record. By default right, or for a verdict middle."""
    prefix: str = ""
    """Put before every plain text that does not start with it."""
    terminator: str = "eos"
    """Put after every plain text that does not end with it: eos, none, or the text itself."""
    step_separator: str = "\n"
    r"""Put after each step of a solution that is given as a list of steps. \n is a line break."""
    step_break: str = ""
    """Where scoring splits a response that holds no step_separator into steps."""
    blank_steps: bool = False
    """When scoring splits a response, a blank part is a step, and not the start of the next."""
    steps_apart: bool = False
    """Tokenize a prompt, each step and each separator apart, so that no token spans two."""
    as_chat: bool = False
    """Render a plain prompt and response as a user's and an assistant's turn. A model that trains
    only on chats gets this by default."""
    date: str = ""
    """The day that a chat template prints, as 2025-01-31. By default the day that the run began."""
    join_blocks: bool = False
    """Join unlabelled texts and cut them into blocks of max_length."""

    share_prefixes: bool = True
    """Put examples with a long common start into one batch, which computes that start once."""
    max_group: Count = 8
    """The most examples that are kept together for their common start."""
    cache_dir: str = ""
    """Where tokenized data is kept. By default $XDG_CACHE_HOME/jaxrm or ~/.cache/jaxrm."""

    replies: Replies = "auto"
    """A chat's last reply follows the generation prompt, just as it is (sampled) or as the template
    prints it (policy). Or the template prints the whole chat (templated). By default the data and
    the objective decide."""
    special_tokens: SpecialTokens = "auto"
    """Whether a control token that a message or a response spells is that token (parse) or stays
    text. By default it stays text where it could forge a chat's turn."""
    allow_omissions: bool = False
    """Go on without a part of a record that can't reach the model, instead of refusing it."""
    revision: Literal[1, 2] | None = None
    """The rules for rendering chats and verdicts. By default 2, or those that the stored run or
    the starting model trained with."""
    allow_cut_duplicates: bool = False
    """Train even if truncation makes most texts equal to one with another label."""

    @property
    def holds_out(self) -> bool:
        """Whether the validation data is split off from the training data."""
        return self.valid is None and self.valid_fraction > 0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            datetime.date.fromisoformat(self.date or "2025-01-31")
        except ValueError:
            raise UserError(f"--data.date should look like 2025-01-31: {self.date!r}") from None
