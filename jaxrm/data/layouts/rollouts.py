"""An RL trainer's rollouts: token ids, and a return for each token of the response.

A token's value is read at the token before it. So a rollout is a text with a step that ends
before each token that counts, and the returns are those steps' labels.
"""

from typing import Any

import numpy as np

from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.example import Floats, Ints, Text
from jaxrm.data.forms import Ids
from jaxrm.data.layouts.base import Layout, Reading
from jaxrm.data.record import BadValue, Record, list_of, number, or_none, unpacked


def read_rollout(record: Record, to_learn: bool) -> Text:
    """Unless it is `to_learn` from, every token of the response counts, and none has a return."""
    if record.problem:
        raise record.error(record.problem)
    prompt, response = record.get("prompt_ids", _ids), record.get("response_ids", _ids)
    if not len(prompt):
        raise record.field_error("prompt_ids", "is empty, so the first value can't be read")
    before = np.arange(len(response), dtype=np.int32) + len(prompt) - 1
    text = Text(np.concatenate([prompt, response]), len(prompt), step_ends=before)
    if not to_learn:
        return text

    def for_each_token(name: str, values: np.ndarray) -> np.ndarray:
        if len(values) != len(response):
            raise record.field_error(name, f"has {len(values)} items for {len(response)} tokens")
        return values

    def where_it_counts(name: str) -> Floats:
        values = for_each_token(name, record.get(name, _numbers))[counts]
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise record.field_error(name, "has an item that is not a finite number")
        return values.astype(np.float32)

    mask = record.optional("response_mask", _mask)
    counts = np.ones(len(response), bool) if mask is None else for_each_token("response_mask", mask)
    text.step_ends, text.step_labels = before[counts], where_it_counts("returns")
    text.old_values = np.full(counts.sum(), np.nan, np.float32)
    if record.optional("old_values", _numbers) is not None:
        text.old_values = where_it_counts("old_values")
    return text


def _numbers(value: Any) -> np.ndarray:
    """From a list, a NumPy array, or a tensor on any device. A null is NaN."""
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


def _read(record: Record, reading: Reading) -> list[Draft]:
    text = read_rollout(record, to_learn=not reading.scoring)
    if not (len(text.step_ends) or reading.scoring):
        return []
    prompt, response = np.split(text.ids, [text.response_start])
    steps = [] if reading.scoring else text.step_ends.tolist()
    returns, old_values = text.step_labels.tolist(), text.old_values.tolist()
    labelled = DraftText("", "", step_labels=returns, old_values=old_values)
    return [Draft([labelled], [Ids(prompt, response, step_ends=steps)])]


ROLLOUTS = Layout("rollouts", "rollouts", [("prompt_ids", "response_ids")], _read)
