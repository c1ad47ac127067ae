"""This layout reads an RL trainer's rollouts: token ids, and a return for each response token.

A token's value is read at the token before it. So a rollout is a text with a step that ends before
each token that counts, and the returns are those steps' labels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrm.data.draft import Draft
from jaxrm.data.example import Bools, Floats, Ints, Text
from jaxrm.data.forms import Ids
from jaxrm.data.layouts.base import BuiltinLayout, ReadOptions
from jaxrm.data.record import BadValue, Record, is_blank, list_of, number, or_none, unpacked

_LOSS_MASKS = ("response_mask", "loss_mask", "response_loss_mask", "action_mask")
_TOOL_MASKS = ("tool_mask", "env_mask")
"""TRL's loss mask is the product of one of these and `completion_mask`."""
_IMAGES = ("multi_modal_inputs", "multi_modal_data", "mm_train_inputs", "pixel_values")


class Rollout:
    """This reads a rollout's tokens, masks and targets, as verl, OpenRLHF or TRL names them."""

    def __init__(self, record: Record) -> None:
        if record.problem:
            raise record.error(record.problem)
        self._record = record
        self._prompt = record.get("prompt_ids", _ids)
        response = self._agreed(self._given(("response_ids", "completion_ids"), _ids))
        self._response = record.get("response_ids", _ids) if response is None else response
        self._real = self._without_padding()
        self.in_response: Bools = self._real[len(self._prompt) :]
        """For each id of the response, whether it is a token and not padding."""
        if not self._real[: len(self._prompt)].any():
            raise record.field_error("prompt_ids", "is empty, so the first value can't be read")
        self._refuse_other_inputs()

    def text(self, to_learn: bool) -> Text:
        """Return its tokens without padding. Only a text `to_learn` from has masks and returns."""
        ids = np.concatenate([self._prompt, self._response])[self._real]
        start = len(ids) - int(self.in_response.sum())
        text = Text(ids, start, step_ends=np.arange(start, len(ids), dtype=np.int32) - 1)
        if not to_learn:
            return text
        counts = self._loss_mask()
        text.step_ends = text.step_ends[counts[self.in_response]]
        text.step_labels = self._targets("returns", counts)
        names = self._given(("old_values", "values"), _numbers)
        old = self._agreed({name: self._targets(name, counts) for name in names})
        text.old_values = np.full(counts.sum(), np.nan, np.float32) if old is None else old
        return text

    def _given(self, names: Sequence[str], read: Callable[[Any], Any]) -> dict[str, np.ndarray]:
        """Return the values of those of `names` that the record has."""
        fields = {name: self._record.optional(name, read) for name in names}
        return {name: values for name, values in fields.items() if values is not None}

    def _agreed(self, spellings: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the one value that all these fields have, or None if there are no fields."""
        first = next(iter(spellings), "")
        for name, values in spellings.items():
            if not np.array_equal(values, spellings[first]):
                raise self._record.field_error(name, f"disagrees with {first!r}. Give only one")
        return spellings.get(first)

    def _sized(self, name: str, values: np.ndarray, count: int) -> np.ndarray:
        if len(values) != count:
            raise self._record.field_error(name, f"has {len(values)} items for {count} tokens")
        return values

    def _without_padding(self) -> Bools:
        """Return which ids of the prompt and the response are attended to."""
        start = len(self._prompt)
        length = len(self._response)
        prompt = self._given(("prompt_attention_mask", "prompt_mask"), _mask)
        if not prompt.get("prompt_mask", np.ones(1)).any():  # All zeros, it is a loss mask.
            del prompt["prompt_mask"]
        response = self._given(("response_attention_mask",), _mask)
        for name, mask in self._given(("attention_mask",), _mask).items():
            prompt[name], response[name] = np.split(
                self._sized(name, mask, start + length), [start]
            )
        parts = []
        for masks, count in ((prompt, start), (response, length)):
            real = self._agreed({name: self._sized(name, m, count) for name, m in masks.items()})
            parts.append(np.ones(count, bool) if real is None else real)
        return np.concatenate(parts)

    def _refuse_other_inputs(self) -> None:
        for name, positions in self._given(("position_ids",), _numbers).items():
            positions = self._sized(name, positions, len(self._real))[self._real]
            if (positions != np.arange(len(positions))).any():
                message = "must count the tokens from 0. Mark any padding with 'attention_mask'"
                raise self._record.field_error(name, message)
        for name in _IMAGES:
            value = self._record.raw(name)
            if not is_blank(value) and (not hasattr(value, "__len__") or len(value)):
                raise self._record.field_error(name, "holds images, and a critic reads only text")

    def _loss_mask(self) -> Bools:
        """Return which ids of the response are learnt from."""
        given = self._given((*_LOSS_MASKS, "completion_mask", *_TOOL_MASKS), _mask)
        masks = {name: self._in_response(name, mask) for name, mask in given.items()}
        written = self._agreed({name: masks.pop(name) for name in _TOOL_MASKS if name in masks})
        if written is not None:
            name = next(name for name in _TOOL_MASKS if name in given)
            masks[name] = written & masks.pop("completion_mask", True)
        counts = self._agreed(masks)
        return self.in_response if counts is None else counts

    def _in_response(self, name: str, mask: Bools) -> Bools:
        """Cut a mask to the response. verl's may cover all ids, and OpenRLHF's all but one."""
        extra = len(mask) - len(self._response)
        if extra in (len(self._prompt), len(self._prompt) - 1):
            if mask[:extra].any():
                raise self._record.field_error(name, "marks a token of the prompt")
            mask = mask[extra:]
        return self._sized(name, mask, len(self._response)) & self.in_response

    def _targets(self, name: str, counts: Bools) -> Floats:
        """Return a field's numbers where they count. OpenRLHF's are as long as `action_mask`."""
        values = self._record.get(name, _numbers)
        actions = self._given(("action_mask",), _mask)
        if any(len(mask) == len(values) == len(self._real) - 1 for mask in actions.values()):
            values = values[len(self._prompt) - 1 :]
        values = self._sized(name, values, len(counts))[counts]
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise self._record.field_error(name, "has an item that is not a finite number")
        return values.astype(np.float32)


def _numbers(value: Any) -> np.ndarray:
    """Read numbers from a list, a NumPy array, or a tensor on any device. A null is NaN."""
    items = value.tolist() if hasattr(value, "tolist") else unpacked(value)
    if not isinstance(items, list | tuple):
        raise BadValue("a list of numbers", value)
    if set(map(type, items)) <= {int, float, bool}:
        try:
            return np.array(items, np.float64)
        except OverflowError:
            raise BadValue("a list of finite numbers", value) from None
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    return np.array(list_of(or_none(number))(items), np.float64)


def _ids(value: Any) -> Ints:
    ids = _numbers(value)
    if not ((ids >= 0) & (ids < 2**31) & (ids == np.floor(ids))).all():
        raise BadValue("a list of token ids", value)
    return ids.astype(np.int32)


def _mask(value: Any) -> np.ndarray:
    mask = _numbers(value)
    if not np.isin(mask, (0, 1)).all():
        raise BadValue("a list of ones and zeros", value)
    return mask == 1


def _read(record: Record, options: ReadOptions) -> list[Draft]:
    text = Rollout(record).text(to_learn=not options.scoring)
    if not (len(text.step_ends) or options.scoring):
        return []
    prompt, response = np.split(text.ids, [text.response_start])
    steps = [] if options.scoring else text.step_ends.tolist()
    ids = Ids(prompt, response, step_ends=steps)
    ids.step_labels = text.step_labels.tolist()
    ids.old_values = text.old_values.tolist()
    return [Draft([ids])]


ROLLOUTS = BuiltinLayout("rollouts", "rollouts", [("prompt_ids", "response_ids")], _read)
