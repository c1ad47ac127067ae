"""Count the records that were truncated or look misformatted, and warn once of each kind.

The server's client uses this module too, so it imports only the standard library.
"""

import collections
import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)

PER_REQUEST_OPTIONS = ("truncate", "as_chat", "special_tokens")
"""The options of a scorer that one request to a server may change."""
RESULT_COUNTS = ("tokens_cut", "responses_lost", "steps_lost", "control_tokens")
"""The counts that a record's result includes, unless they are 0."""

_WARNINGS = {
    "tokens_cut": "were cut to {limit}. --max-length raises the limit, and --truncate chooses "
    "the side.",
    "responses_lost": "lost a whole response, whose score then says nothing about it. "
    "--truncate left keeps responses.",
    "steps_lost": "lost whole steps, which do not count in their scores.",
    "forged_turns": "spell control tokens that are read as the marks of turns. "
    "--special-tokens text keeps them text.",
    "plain_texts": "are plain text, but the model has a chat template and probably expects it. "
    "Give messages, or a prompt and a response with --as-chat (in a search, --verifier-as-chat).",
    "rendered_prompts": "have a prompt that the chat template has rendered, and are scored as "
    "plain text. If the model trained on chats, --as-chat ends them as chats.",
    "unmarked_responses": "do not say where the response starts, so all after the first line is "
    "taken for steps. Give a prompt and a response.",
    "error": "got a score that is not finite. Try a wider --dtype.",
}


class WarningCounter:
    """Counts the scored records to which each warning applies, and logs each warning once.

    Args:
        max_length: The length to which texts are truncated, if it is known.
        unit: What the warnings call the records, in the plural.
    """

    def __init__(self, max_length: int | None = None, unit: str = "records") -> None:
        self._limit = f"{max_length} tokens" if max_length else "length"
        self._unit = unit
        self._logged: set[str] = set()
        self.total = 0
        self.counts = collections.Counter[str]()

    def add(self, metadata: Mapping[str, Any]) -> None:
        """Count one record, and each warning that is a key of its metadata."""
        self.total += 1
        self.counts.update(kind for kind in metadata if kind in _WARNINGS)

    def warn(self) -> None:
        """Log each warning that applies to some record and has not been logged yet."""
        for kind, message in _WARNINGS.items():
            if self.counts[kind] and kind not in self._logged:
                self._logged.add(kind)
                share = f"{self.counts[kind]:,} of {self.total:,} {self._unit}"
                logger.warning("%s %s", share, message.format(limit=self._limit))
