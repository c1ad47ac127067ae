"""Finds the tokens of each turn's chat, and tokenizes only where it differs from one before."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from jaxrm.data.example import Ints, Spliced, Turn
from jaxrm.data.prefixes import common_length
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.turns import expanded_turns

Encode = Callable[[str], tuple[Ints, Any]]
"""A function that returns a text's ids, and an encoding that has their offsets."""

_MARGIN = 8
"""Tokens that may differ where a tokenizer starts or stops, and tokens that must then agree."""
_LEAST_SHARED = 32


class _Tokens(NamedTuple):
    """This holds a chat's token ids, and where each token ends in its string."""

    ids: Ints
    ends: np.ndarray
    """The offset of the character after each token."""

    @classmethod
    def of(cls, ids: Ints, encoding: Any, origin: int = 0) -> "_Tokens":
        return cls(ids, origin + np.array(encoding.offsets, np.int64).reshape(-1, 2)[:, 1])

    def at(self, character: int) -> int:
        """Return the token that holds this character, or else the next one."""
        return int(np.searchsorted(self.ends, character, "right"))


def turn_tokens(rendered: Rendered, ids: Ints, encoding: Any, encode: Encode) -> Iterator[Turn]:
    """Yield the turns of a text that has these `ids`."""
    last = trunk = _Tokens.of(ids, encoding)
    chats = expanded_turns(rendered.text, rendered.turns)
    for turn, (chat, start) in zip(rendered.turns, chats, strict=True):
        if not chat:
            yield Turn()
            continue
        last = _continued(last if turn.follows else trunk, chat, turn.shared, encode)
        shared = common_length(ids, last.ids)
        yield Turn(last.at(start), shared, last.ids[shared:].copy())


def _continued(base: _Tokens, chat: str, shared: int, encode: Encode) -> _Tokens:
    """Tokenize a `chat` whose first `shared` characters are those of `base`.

    The tokenizer starts a little before they end. Once its tokens fall in with the base's, they
    are those that it would give for the whole chat.
    """
    if (first := base.at(shared) - 4 * _MARGIN) > 0:
        origin, joint = (int(base.ends[token]) for token in (first, first + _MARGIN))
        tail = _Tokens.of(*encode(chat[origin:]), origin)
        old = base.at(joint)
        new = tail.at(joint)
        agreed = common_length(base.ids[old : old + _MARGIN], tail.ids[new:])
        if agreed == _MARGIN and tail.ends[new] == base.ends[old]:
            arrays = zip(base, tail, strict=True)
            return _Tokens(
                *(np.concatenate([before[:old], after[new:]]) for before, after in arrays)
            )
    return _Tokens.of(*encode(chat))


def share_branch_prefixes(turns: Iterable[Turn]) -> list[Turn]:
    """Return `turns` with the tokens that several share beyond the text's kept only once.

    A tool loop whose reasoning a template later drops has such a branch prefix. Each of its turns
    becomes a prefix of the last turn's own tokens, and a rest.
    """
    result: list[Turn] = []
    lengths: dict[int, int] = {}  # For each turn on the open prefix, how much of that it has.
    last = None

    def close() -> None:
        for number, length in lengths.items():
            assert last is not None
            own = Spliced(result[last].own, length, result[number].own)  # type: ignore[abstract]
            result[number] = result[number]._replace(own=cast(Ints, own))
        lengths.clear()

    for turn in turns:
        if len(turn.own):
            length = 0
            if last is not None and result[last].shared == turn.shared:
                length = common_length(result[last].own, turn.own)
            # The prefix only grows, so that the last turn has all that the earlier ones start with.
            if last is not None and length >= next(reversed(lengths.values()), _LEAST_SHARED):
                lengths[last] = length
                result[last] = result[last]._replace(own=result[last].own[length:].copy())
            else:
                close()
            last = len(result)
        result.append(turn)
    close()
    return result
