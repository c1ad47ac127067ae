"""One thread that runs the model, on whichever requests are waiting, merged into trees."""

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrm.data.example import Example, Text
from jaxrm.data.prefixes import sort_key
from jaxrm.forest.packing import Packing
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.trees import TrieSize
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.runners import by_text, run_apart
from jaxrm.models.forward import Result, ShardedForward
from jaxrm.server.config import ServerConfig
from jaxrm.server.monitor import Monitor

logger = logging.getLogger(__name__)

FRACTIONS = (1, 5 / 8, 3 / 8, 1 / 4, 1 / 8, 1 / 32)
"""More sizes than a file needs, since a batch here may be anything from one text up."""
MICRO_BATCHES = 2
"""A batch closes once it fills this many, so that its first request is not kept waiting."""
_LOOK_AHEAD = 1024
"""How many waiting jobs are searched for the rest of a batch's groups."""


class _Job(NamedTuple):
    items: Sequence[Readouts]
    results: concurrent.futures.Future[list[Result]]


class _CountingForward(ShardedForward):
    monitor: Monitor

    def pack(self, items: Sequence[Readouts]) -> Packing:
        packing = super().pack(items)
        self.monitor.texts.inc(len(packing.places))
        self.monitor.text_tokens.inc(packing.text_tokens)
        self.monitor.computed_tokens.inc(packing.tokens)
        self.monitor.slots.inc(packing.slots)
        return packing


class Batcher:
    def __init__(self, engine: InferenceEngine, config: ServerConfig, monitor: Monitor) -> None:
        self._engine, self._wait = engine, config.wait_ms / 1000
        longest = max(engine.tokenization.settings.max_length, config.row_tokens)
        engine.make_room(longest)
        plain = engine.forward(longest, FRACTIONS)
        self._forward = _CountingForward(plain.network, plain.mesh, plain.execution, plain.shapes)
        self._forward.monitor = monitor
        self.row_length = plain.shapes[0].length
        self._batch_tokens = MICRO_BATCHES * plain.shapes[0].tokens * plain.shards
        self._waiting: list[_Job] = []
        self._changed, self._closed = threading.Condition(), False
        self.ready = False

    def portions(self, items: Sequence[Readouts]) -> tuple[list[list[Readouts]], list[int]]:
        """A request's texts in runs of about a batch, and the place of each text among them all.

        They are submitted one after another, so that other requests get their turns.
        """
        texts = [text for item in items for text in by_text(item)]
        order = sorted(range(len(texts)), key=lambda t: sort_key(texts[t].example.texts[0].ids))
        portions: list[list[Readouts]] = []
        trie = TrieSize()
        for text in (texts[t] for t in order):
            if not portions or trie.nodes >= self._batch_tokens:
                portions.append([])
                trie = TrieSize()
            portions[-1].append(text)
            trie.add(text.example.texts[0].ids)
        return portions, np.argsort(order).tolist()

    def submit(self, items: Sequence[Readouts]) -> concurrent.futures.Future[list[Result]]:
        job = _Job(items, concurrent.futures.Future())
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.results

    def close(self) -> None:
        """`run` returns once nothing is waiting."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self, when_ready: Callable[[], None]) -> None:
        """Load the weights, compile every shape, and then work until closed."""
        forward = self._forward
        sample = self._engine.lines().readouts(Example((Text(np.zeros(2, np.int32)),)))
        for batch in forward.every_kind_of_batch(sample):
            if self._closed:
                return
            jax.block_until_ready(forward.compute(self._engine.weights, forward.send(batch)))
        self.ready = True
        when_ready()
        while jobs := self._next_batch():
            if wanted := [job for job in jobs if job.results.set_running_or_notify_cancel()]:
                self._answer(wanted)

    def _next_batch(self) -> list[_Job]:
        with self._changed:
            was_idle = not self._waiting
            self._changed.wait_for(lambda: self._waiting or self._closed)
        if was_idle:
            time.sleep(self._wait)
        chosen = _choose(self._waiting[:_LOOK_AHEAD], self._batch_tokens)
        with self._changed:  # Newcomers only join at the end.
            return [self._waiting.pop(place) for place in reversed(chosen)]

    def _answer(self, jobs: list[_Job]) -> None:
        """A job is never blamed for its company: whatever fails in a batch is tried alone."""
        try:
            answers = self._compute(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].results.set_exception(error)
                return
            logger.warning("A batch failed (%.200r). Its requests run one at a time.", error)
            for job in jobs:
                self._answer([job])
            return
        for job, results in zip(jobs, answers, strict=True):
            job.results.set_result(results)

    def _compute(self, jobs: list[_Job]) -> list[list[Result]]:
        items = [item for job in jobs for item in job.items]
        items.sort(key=lambda item: sort_key(item.example.texts[0].ids))
        found = run_apart(self._forward, self._engine.weights, items)
        results = dict(zip(items, found, strict=True))
        return [[results[item] for item in job.items] for job in jobs]


def _choose(waiting: Sequence[_Job], budget: int) -> list[int]:
    """The oldest jobs that fill the budget, and later ones that mostly repeat them.

    Those are the other rollouts of a group, from a client that sends one in each request.
    """
    trie, chosen = TrieSize(), []
    for place, job in enumerate(waiting):
        if job.results and job.results.cancelled():  # It takes no room, and leaves the queue.
            chosen.append(place)
            continue
        texts = [text.ids for item in job.items for text in item.texts]
        if trie.nodes < budget or 2 * trie.shared(texts[0]) > sum(map(len, texts)):
            chosen.append(place)
            for ids in texts:
                trie.add(ids)
        if trie.nodes >= 2 * budget:
            break
    return chosen
