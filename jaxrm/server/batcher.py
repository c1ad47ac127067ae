"""Run the model on whichever requests are waiting, merged into trees.

Two threads take turns, so that one packs and sends a batch while the devices compute the other's.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrm.data.example import Example, Ints, Text
from jaxrm.data.prefixes import sort_key
from jaxrm.forest.batch import Batch
from jaxrm.forest.packing import Packing
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.trees import MIN_SHARED, TrieSize
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.runners import by_text, run_apart
from jaxrm.models.forward import Result, ShardedForward, Weights
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.planning import sizes
from jaxrm.server.config import ServerConfig
from jaxrm.server.monitor import Monitor

logger = logging.getLogger(__name__)

MICRO_BATCHES = 2
"""A batch closes once it fills this many, so that its first request is not kept waiting."""
_NEARLY_FULL = 7 / 8
_LOOK_AHEAD = 1024
"""How many waiting jobs are searched for the rest of a batch's groups."""


class Portion(NamedTuple):
    """Texts of one request that go into one batch, and the slots that they take on their own."""

    items: Sequence[Readouts]
    tokens: int


class _Job(NamedTuple):
    portion: Portion
    results: concurrent.futures.Future[list[Result]]


class _Slots:
    """Counts the slots of texts in trees, which share no prefix shorter than `MIN_SHARED`."""

    def __init__(self) -> None:
        self._trie = TrieSize()

    @property
    def count(self) -> int:
        return self._trie.nodes

    def shared(self, ids: Ints) -> int:
        return found if (found := self._trie.shared(ids)) >= MIN_SHARED else 0

    def add(self, ids: Ints) -> None:
        self._trie.add(ids, self.shared(ids))


class _ServedForward(ShardedForward):
    """A forward pass that threads can share, and that counts its work."""

    def __init__(self, plain: ShardedForward, monitor: Monitor) -> None:
        super().__init__(plain.network, plain.mesh, plain.execution, plain.shapes)
        self._monitor = monitor
        self._launching = threading.Lock()
        """Devices that got two programs in different orders would wait for each other for ever."""

    def launch(self, weights: Weights, batch: Batch) -> Any:
        with self._launching:
            return super().launch(weights, batch)

    def pack(self, items: Sequence[Readouts]) -> Packing:
        packing = super().pack(items)
        self._monitor.texts.inc(len(packing.places))
        self._monitor.text_tokens.inc(packing.text_tokens)
        self._monitor.computed_tokens.inc(packing.tokens)
        self._monitor.slots.inc(packing.slots)
        return packing


class Batcher:
    def __init__(self, engine: InferenceEngine, config: ServerConfig, monitor: Monitor) -> None:
        self._engine, self._wait = engine, config.wait_ms / 1000
        longest = max(engine.tokenization.settings.max_length, config.row_tokens)
        engine.make_room(longest)
        usual = sizes.short_example(np.array([config.row_tokens]))
        self._forward = _ServedForward(engine.forward(longest, sizes.SERVING, usual), monitor)
        shapes, shards = self._forward.shapes, self._forward.shards
        self.row_length = max(shape.length for shape in shapes)
        self._largest = shapes[0].tokens * shards
        self._single_rows = [shape.length for shape in shapes if shape.rows * shards == 1]
        self._waiting: list[_Job] = []
        self._waiting_tokens = self._running_tokens = 0
        self._changed, self._choosing, self._closed = threading.Condition(), threading.Lock(), False
        self.ready = False

    def portions(self, items: Sequence[Readouts]) -> tuple[list[Portion], list[int]]:
        """A request's texts in runs of about a batch, and the place of each text among them all.

        They are submitted one after another, so that other requests get their turns.
        """
        texts = [text for item in items for text in by_text(item)]
        order = sorted(range(len(texts)), key=lambda t: sort_key(texts[t].example.texts[0].ids))
        runs: list[tuple[list[Readouts], _Slots]] = []
        for text in (texts[t] for t in order):
            if not runs or runs[-1][1].count >= MICRO_BATCHES * self._largest:
                runs.append(([], _Slots()))
            run, slots = runs[-1]
            run.append(text)
            slots.add(text.example.texts[0].ids)
        return [Portion(run, slots.count) for run, slots in runs], np.argsort(order).tolist()

    def submit(self, portion: Portion) -> concurrent.futures.Future[list[Result]]:
        job = _Job(portion, concurrent.futures.Future())
        with self._changed:
            self._waiting.append(job)
            self._waiting_tokens += portion.tokens
            self._changed.notify()
        return job.results

    def close(self) -> None:
        """`run` returns once nothing is waiting."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self, when_ready: Callable[[], None]) -> None:
        """Load the weights, compile every shape, and then work until closed."""
        self._warm_up()
        if self._closed:
            return
        self.ready = True
        when_ready()
        with concurrent.futures.ThreadPoolExecutor(2, "batches") as threads:
            workers = [threads.submit(self._work) for _ in range(2)]
            for worker in concurrent.futures.as_completed(workers):
                self.close()  # If one has failed, the other must end too.
                worker.result()

    def _warm_up(self) -> None:
        """Compile while the weights load, and run each program once, since a first run is slow."""
        forward = self._forward
        sample = self._engine.lines().readouts(Example((Text(np.zeros(2, np.int32)),)))
        kinds = list(forward.every_kind_of_packing(sample))
        with contextlib.closing(BackgroundCompiler()) as compiler:
            compiler.start(forward.lower(forward.abstract(kind.blank(0))) for kind in kinds)
            weights = self._engine.weights
            compiler.wait(give_up=lambda: self._closed)
        for kind in itertools.takewhile(lambda _: not self._closed, kinds):
            jax.block_until_ready(forward.launch(weights, kind.fill(0, forward.own_shards)))

    def _work(self) -> None:
        while True:
            with self._choosing:
                jobs, tokens = self._next_batch()
            if not jobs:
                return
            if wanted := [job for job in jobs if job.results.set_running_or_notify_cancel()]:
                self._answer(wanted)
            with self._changed:
                self._running_tokens -= tokens
                self._changed.notify()

    def _is_due(self) -> bool:
        """Return whether to close a batch now.

        While the devices are busy, a batch gathers requests until it is as large as theirs. Sent
        sooner, batches would get ever smaller, and sent later, they would leave the devices idle.
        """
        enough = min(self._running_tokens, self._largest)
        return self._closed or (bool(self._waiting) and self._waiting_tokens >= enough)

    def _next_batch(self) -> tuple[list[_Job], int]:
        """Wait for the next batch's jobs, and return them with the slots that they take."""
        was_idle = False
        with self._changed:
            while not self._is_due():
                was_idle = not self._waiting and not self._running_tokens
                self._changed.wait()
        if was_idle and self._wait:
            time.sleep(self._wait)
        waiting = self._waiting[:_LOOK_AHEAD]
        chosen, tokens = _choose(waiting, MICRO_BATCHES * self._largest)
        filled = max((n for n in self._single_rows if tokens >= _NEARLY_FULL * n), default=tokens)
        if filled < tokens < self._largest:  # The rest would be mostly padding, and can wait.
            chosen, tokens = _choose(waiting, filled)
        with self._changed:  # Newcomers only join at the end.
            jobs = [self._waiting.pop(place) for place in reversed(chosen)]
            self._waiting_tokens -= sum(job.portion.tokens for job in jobs)
            self._running_tokens += tokens
        return jobs, tokens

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
        items = [item for job in jobs for item in job.portion.items]
        items.sort(key=lambda item: sort_key(item.example.texts[0].ids))
        found = run_apart(self._forward, self._engine.weights, items)
        results = dict(zip(items, found, strict=True))
        return [[results[item] for item in job.portion.items] for job in jobs]


def _choose(waiting: Sequence[_Job], budget: int) -> tuple[list[int], int]:
    """Return the places of the jobs for a batch, and the slots that they take.

    Those are the oldest job, the next that fit the budget, and later ones that mostly repeat them:
    the other rollouts of a group, from a client that sends one in each request.
    """
    slots, chosen = _Slots(), []
    for place, job in enumerate(waiting):
        if job.results.cancelled():  # It takes no room, and leaves the queue.
            chosen.append(place)
            continue
        texts = [text.ids for item in job.portion.items for text in item.texts]
        shared = slots.shared(texts[0])
        fits = slots.count + job.portion.tokens - shared <= budget
        if fits or not slots.count or 2 * shared > sum(map(len, texts)):
            chosen.append(place)
            for ids in texts:
                slots.add(ids)
        if slots.count >= 2 * budget:
            break
    return chosen, slots.count
