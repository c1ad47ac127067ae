"""These functions end a text as another trainer would, or at the start of a verdict."""

import dataclasses
import re

import numpy as np

from jaxrm.data.example import Text, Turn
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.turns import compressed_turns, expanded_turns

BEFORE_A_SPACE = re.compile(r"[ A-Za-z0-9.,:;?!)]")


def at_answer(rendered: Rendered, keeps_space: bool) -> Rendered:
    """End a verdict's text at the token before the answer, if a model would put a space there.

    Most tokenizers join that space to the word, and then the text goes without it.
    """
    if not BEFORE_A_SPACE.match(rendered.text[-1:]):
        return rendered

    def ended(text: str) -> str:
        if not text:
            return ""
        return text.rstrip(" ") + (" " if keeps_space else "")

    whole = ended(rendered.text)
    chats = expanded_turns(rendered.text, rendered.turns)
    return dataclasses.replace(
        rendered,
        text=whole,
        response_start=min(rendered.response_start, max(len(whole) - 1, 0)),
        ending=ended(rendered.ending),
        turns=compressed_turns(whole, ((ended(chat), start) for chat, start in chats)),
        answer_has_space=not keeps_space,
    )


def at_eos(rendered: Rendered, eos: str) -> Rendered:
    """End a text as OpenRLHF does: strip line breaks, add a space and EOS, and add no BOS."""

    def ended(text: str) -> str:
        text = text.rstrip("\n")
        return text if text.endswith(eos) else f"{text} {eos}"

    if not rendered.finished:
        return dataclasses.replace(rendered, templated=True)
    whole = ended(rendered.text)
    body = rendered.text.removesuffix(rendered.ending)
    chats = expanded_turns(rendered.text, rendered.turns)
    return dataclasses.replace(
        rendered,
        text=whole,
        templated=True,
        step_ends=[min(end, len(whole)) for end in rendered.step_ends],
        ending=whole[len(common_start(body, whole.removesuffix(eos))) :],
        turns=compressed_turns(whole, ((chat and ended(chat), start) for chat, start in chats)),
    )


def before_pad(text: Text, pad_id: int) -> Text:
    """Drop a text's last pad tokens, as a classifier of `transformers` is read before them."""

    def length(ids: np.ndarray) -> int:
        return int(np.flatnonzero(ids != pad_id).max(initial=0)) + 1

    def unpadded(turn: Turn) -> Turn:
        if not turn.stop:
            return turn
        ids = np.concatenate([text.ids[: turn.shared], turn.own])
        ids = ids[: length(ids)]
        if len(ids) == turn.stop and turn.shared <= stop:
            return turn
        shared = min(turn.shared, len(ids), stop)
        return turn._replace(shared=shared, own=ids[shared:])

    stop = length(text.ids)
    return dataclasses.replace(
        text,
        ids=text.ids[:stop],
        response_start=min(text.response_start, stop - 1),
        step_ends=np.minimum(text.step_ends, stop - 1),
        turns=tuple(map(unpadded, text.turns)),
    )
