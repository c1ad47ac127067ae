"""The tokenization mode says what a model will do with a text, where that changes its tokens."""

import collections
import dataclasses
from typing import Literal

from jaxrm.data.forms import Chat
from jaxrm.data.score_spec import Ending

Purpose = Literal["train", "predict_tokens", "score_text", "score_steps"]
"""What the tokens are for.

- `train`: they are training data, whose labels say where the model is read.
- `predict_tokens`: a trained language model continues them, or gives their log-probabilities.
- `score_text`: a trained head scores each whole text.
- `score_steps`: a trained head scores each step, so a response without steps is split.
"""
Turns = Literal["none", "response", "own", "all"]
"""Which of a chat's assistant turns get spans. The model's `own` are those of the response, or all
in a record that is one chat."""
Counts = collections.Counter[str]
"""Counts that go into an example's metadata, such as that of its forged turns."""
BRANCH_TOKENS_CUT = "branch_tokens_cut"
"""The metadata key that counts those of an example's cut tokens that were only in branches."""
QUESTION_MARKER = "MarkAskedkraM"
"""This stands in a rendered text where each of the record's questions will go."""


@dataclasses.dataclass(frozen=True)
class TokenizationMode:
    """This is the part of a `Tokenization` that comes from the objective or the `ScoreSpec`."""

    purpose: Purpose = "train"
    ending: Ending = "whole"
    """How a text ends. This and the next two fields mean what they do in `ScoreSpec`."""
    pad_id: int | None = None
    question: str = ""
    turns: Turns = "none"
    is_language_model: bool = False
    """Whether the model trains to predict tokens. With no `turns`, it predicts all of a text's."""
    keeps_responses: bool = False
    """Whether a text to score is cut on the left, if a cut on the right leaves no response."""
    from_elsewhere: bool = False
    """Whether another trainer made the model, and left no record of how it tokenized."""
    expects_chats: bool = False
    """Whether a plain text is counted, to warn that the model has probably seen only chats."""
    is_judge: bool = False
    """Whether the model answers a record's rubric and questions, with the logits of its LM head."""
    words: tuple[str, ...] = ()
    """A judge's labels for no and yes, if they are not the usual ones."""
    needs_questions: str = ""
    """If a record without a rubric or questions has no score, the message that refuses it."""
    pairwise: bool = False
    """Whether a judge is shown both responses of a pair."""

    @property
    def is_training(self) -> bool:
        return self.purpose == "train"

    @property
    def gives_verdicts(self) -> bool:
        """Return whether a judge's two words are read at the end of a text without questions."""
        return self.is_judge and self.ending == "reply_start"

    def first_turn(self, text: Chat) -> int:
        """Return the index of the message from which the assistant's turns get spans."""
        if self.turns == "all":
            return 0
        if text.first_own is None or (self.turns == "response" and text.response):
            return len(text.prompt)
        return text.first_own
