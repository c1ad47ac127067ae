"""Texts as other trainers end them, for the models that those trained."""

import dataclasses

import numpy as np

from jaxrm.data.example import Turn
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.rendered import Rendered, RenderedTurn, Tokenized


def at_eos(rendered: Rendered, eos: str) -> Rendered:
    """OpenRLHF strips line breaks, adds a space and EOS if that is missing, and adds no BOS."""

    def ended(text: str) -> str:
        text = text.rstrip("\n")
        return text if text.endswith(eos) else f"{text} {eos}"

    def ended_turn(turn: RenderedTurn) -> RenderedTurn:
        if not (so_far := rendered.text[: turn.shared] + turn.own):
            return turn
        own = ended(so_far)
        shared = len(common_start(whole, own))
        return RenderedTurn(turn.start, shared, own[shared:])

    if not rendered.finished:
        return dataclasses.replace(rendered, templated=True)
    whole, body = ended(rendered.text), rendered.text.removesuffix(rendered.ending)
    return dataclasses.replace(
        rendered,
        text=whole,
        templated=True,
        step_ends=[min(end, len(whole)) for end in rendered.step_ends],
        ending=whole[len(common_start(body, whole.removesuffix(eos))) :],
        turns=[ended_turn(turn) for turn in rendered.turns],
    )


def before_pad(text: Tokenized, pad_id: int) -> Tokenized:
    """A sequence classifier of `transformers` is read at the last token that is not the pad."""

    def length(ids: np.ndarray) -> int:
        return int(np.flatnonzero(ids != pad_id).max(initial=0)) + 1

    def unpadded(turn: Turn) -> Turn:
        if not turn.stop:
            return turn
        ids = np.concatenate([text.ids[: turn.shared], turn.own])
        ids = ids[: length(ids)]
        shared = min(turn.shared, len(ids), stop)
        return turn._replace(shared=shared, own=ids[shared:])

    stop = length(text.ids)
    return text._replace(
        ids=text.ids[:stop],
        response_start=min(text.response_start, stop - 1),
        step_ends=[min(end, stop - 1) for end in text.step_ends],
        turns=[unpadded(turn) for turn in text.turns],
    )
