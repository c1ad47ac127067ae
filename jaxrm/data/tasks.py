"""Finds which trials of several files belong to one task. Each file may number its tasks from 0."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from jaxrm.data.example_set import Part
from jaxrm.data.forms import Chat, Form, Ids
from jaxrm.data.message import comparison_keys, first_of
from jaxrm.data.store import Store


def is_run(form: Form) -> bool:
    """Return whether a text is a chat of which the model wrote several turns."""
    if not isinstance(form, Chat):
        return False
    own_turns = form.messages[len(form.prompt) if form.first_own is None else form.first_own :]
    return sum(message.role == "assistant" for message in own_turns) > 1


def opening(form: Form) -> str:
    """Return a hash of a text's prompt, or of a chat up to the end of its first user's turn."""
    if isinstance(form, Chat):
        start: object = comparison_keys(form.messages[: first_of(form.messages, "user") + 1])
    else:
        start = form.prompt.tolist() if isinstance(form, Ids) else form.prompt or form.response
    return hashlib.sha256(ascii(start).encode()).hexdigest()[:16]


def by_file(parts: Sequence[Part]) -> list[Part]:
    """Return `parts` with a key for each task, where several files use one id for other tasks.

    Files share a task only if they have a trial each with the same id and the same opening.
    """
    if len({file for part in parts for file in part.store.summary.trials}) < 2:
        return list(parts)
    from scipy.sparse import coo_array, csgraph

    trials = [(number, *trial) for number, p in enumerate(parts) for trial in _trials(p.store)]
    owners, indices, keys = (np.array([trial[i] for trial in trials], np.int64) for i in range(3))
    nodes: dict[tuple[object, ...], int] = {}
    in_file = [nodes.setdefault((key, "file", f), len(nodes)) for *_, key, f, _ in trials]
    opened = [nodes.setdefault((key, "opening", start), len(nodes)) for *_, key, _, start in trials]
    links = coo_array((np.ones(len(trials)), (in_file, opened)), shape=(len(nodes), len(nodes)))
    tasks = csgraph.connected_components(links, directed=False)[1][in_file]
    if len(set(tasks)) == len(set(keys)):
        return list(parts)
    apart = []
    for number, (store, chosen) in enumerate(parts):
        table = store.tables["examples"].copy()
        in_part = owners == number
        table["prompt_key"][indices[in_part]] = (
            -1 - tasks[in_part]
        )  # No hash of a prompt is negative.
        digest = hashlib.sha256(store.summary.fingerprint.encode() + table["prompt_key"].tobytes())
        summary = dataclasses.replace(store.summary, fingerprint=digest.hexdigest())
        apart.append(Part(Store({**store.tables, "examples": table}, summary), chosen))
    return apart


def _trials(store: Store) -> list[tuple[int, int, str, str]]:
    """Return the index, the key, the file and the opening of each example that has a task id."""
    places = {
        record: (file, start)
        for file, openings in store.summary.trials.items()
        for start, records in openings.items()
        for record in records
    }
    rows = enumerate(store.tables["examples"][["record", "prompt_key"]].tolist())
    return [(index, key, *places[record]) for index, (record, key) in rows if record in places]
