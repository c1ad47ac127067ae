"""Batch the waiting requests dynamically, so that a prefix that they share is computed once.

Two threads alternate, so that one packs and sends a batch while the devices compute the other's.
"""

import concurrent.futures
import contextlib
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
from jaxrm.forest.readouts import Readouts, last_tokens
from jaxrm.forest.trees import MIN_SHARED, TrieSize
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.runners import by_text, run_apart
from jaxrm.models.forward import Result, ShardedForward, Weights
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.planning import sizes
from jaxrm.server.config import ServerConfig
from jaxrm.server.metrics import Metrics

logger = logging.getLogger(__name__)

MICRO_BATCHES = 2
"""A batch closes once it fills this many micro-batches, so that its first request waits little."""
_ROW_TOKENS = 3072
_QUESTION_TOKENS = 8192
"""The room that a judge's row has for further responses and questions, beside the longest text."""
_NEARLY_FULL = 7 / 8
"""The share of a row that a batch must fill to be cut to that row's length."""
_LOOK_AHEAD = 1024
"""The number of waiting jobs that are searched for texts that share a batch's prefixes."""


class Chunk(NamedTuple):
    """Holds texts of one request that go into the same batch."""

    items: Sequence[Readouts]
    tokens: int
    """The number of their tokens, with each prefix that they share counted once."""


class _Job(NamedTuple):
    """Pairs a chunk in the queue with the future that gets a result for each of its texts."""

    chunk: Chunk
    results: concurrent.futures.Future[list[Result]]


class _TokenCounter:
    """Counts the tokens of texts as packing does, which shares a prefix of `MIN_SHARED` or more."""

    def __init__(self) -> None:
        self._trie = TrieSize()

    @property
    def count(self) -> int:
        return self._trie.nodes

    def shared(self, ids: Ints) -> int:
        """Return the length of the prefix that `ids` would share with the texts added so far."""
        length = self._trie.shared(ids)
        return length if length >= MIN_SHARED else 0

    def add(self, ids: Ints) -> None:
        self._trie.add(ids, self.shared(ids))


class _ServedForward(ShardedForward):
    """Makes a forward pass safe to share between threads, and counts its tokens in the metrics."""

    def __init__(self, forward: ShardedForward, metrics: Metrics) -> None:
        super().__init__(forward.network, forward.mesh, forward.execution, forward.shapes)
        self._metrics = metrics
        # Devices that got two programs in different orders would deadlock in their collectives.
        self._launch_lock = threading.Lock()

    def launch(self, weights: Weights, batch: Batch) -> Any:
        with self._launch_lock:
            return super().launch(weights, batch)

    def pack(self, items: Sequence[Readouts]) -> Packing:
        packing = super().pack(items)
        self._metrics.texts.inc(len(packing.places))
        self._metrics.text_tokens.inc(packing.text_tokens)
        self._metrics.computed_tokens.inc(packing.tokens)
        self._metrics.slots.inc(packing.slots)
        return packing


class Batcher:
    """Queues the chunks of requests, forms batches of them, and runs the model on each batch."""

    def __init__(self, engine: InferenceEngine, config: ServerConfig, metrics: Metrics) -> None:
        self._engine = engine
        self._wait_seconds = config.wait_ms / 1000
        max_length = engine.tokenization.settings.max_length
        self._is_judge = engine.answers_questions and bool(engine.has_head or engine.why_no_score)
        usual_row = max_length + _QUESTION_TOKENS if self._is_judge else _ROW_TOKENS
        row_tokens = config.row_tokens or usual_row
        longest = max(max_length, row_tokens)
        engine.make_room(longest)
        usual_length = sizes.short_example(np.array([config.row_tokens or _ROW_TOKENS]))
        self._on_cpu = engine.planner.hardware.platform == "cpu"
        ladder = sizes.SERVING_A_JUDGE if self._is_judge and self._on_cpu else sizes.SERVING
        forward = engine.forward(longest, ladder, usual_length)
        self._forward = _ServedForward(forward, metrics)
        shapes, shards = self._forward.shapes, self._forward.shards
        self.row_length = max(shape.length for shape in shapes)
        """The number of tokens in the longest packed row."""
        self._micro_batch_tokens = shapes[0].tokens * shards
        self._single_row_lengths = [shape.length for shape in shapes if shape.rows * shards == 1]
        self._waiting: list[_Job] = []
        self._waiting_tokens = 0
        self._running_tokens = 0
        self._closed = False
        self._changed = threading.Condition()
        """Guards the four attributes above, and wakes the worker that waits for a batch."""
        self._forming_lock = threading.Lock()
        """Lets only one worker form a batch at a time."""
        self.ready = False
        """Whether the weights are loaded and every shape is compiled."""

    def split(self, items: Sequence[Readouts]) -> tuple[list[Chunk], list[int]]:
        """Split a request's texts into chunks of about a batch, keeping shared prefixes together.

        Returns:
            The chunks, and the index of each text among the texts of all the chunks.
        """
        texts = [text for item in items for text in by_text(item)]
        order = sorted(range(len(texts)), key=lambda index: sort_key(_ids_of(texts[index])))
        groups: list[list[Readouts]] = []
        counters: list[_TokenCounter] = []
        for index in order:
            if not groups or counters[-1].count >= MICRO_BATCHES * self._micro_batch_tokens:
                groups.append([])
                counters.append(_TokenCounter())
            groups[-1].append(texts[index])
            counters[-1].add(_ids_of(texts[index]))
        chunks = [
            Chunk(group, counter.count) for group, counter in zip(groups, counters, strict=True)
        ]
        return chunks, np.argsort(order).tolist()

    def submit(self, chunk: Chunk) -> concurrent.futures.Future[list[Result]]:
        """Queue a chunk, and return the future of its texts' results, which may be cancelled."""
        job = _Job(chunk, concurrent.futures.Future())
        with self._changed:
            self._waiting.append(job)
            self._waiting_tokens += chunk.tokens
            self._changed.notify()
        return job.results

    def close(self) -> None:
        """Make `run` return as soon as the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self, when_ready: Callable[[], None]) -> None:
        """Load the weights, compile every shape, and then run batches until `close` is called."""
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
        if self._is_judge:
            options = (np.arange(2, dtype=np.int32),)
            sample = Readouts(sample.example, last_tokens(sample.example), options=options)
        packings = list(forward.every_kind_of_packing(sample))
        with contextlib.closing(BackgroundCompiler()) as compiler:
            compiler.start(
                forward.lower(forward.abstract(packing.blank(0))) for packing in packings
            )
            weights = self._engine.weights
            compiler.wait(give_up=lambda: self._closed)
        for packing in packings:
            if self._closed:
                return
            if not self._on_cpu or packing.slots <= _ROW_TOKENS:  # A longer row takes it seconds.
                jax.block_until_ready(forward.launch(weights, packing.fill(0, forward.own_shards)))

    def _work(self) -> None:
        """Run one batch after another, until the batcher is closed and its queue is empty."""
        while True:
            with self._forming_lock:
                jobs, tokens = self._next_batch()
            if not jobs:
                return
            uncancelled = [job for job in jobs if job.results.set_running_or_notify_cancel()]
            if uncancelled:
                self._answer(uncancelled)
            with self._changed:
                self._running_tokens -= tokens
                self._changed.notify()

    def _is_due(self) -> bool:
        """Return whether to close a batch now.

        While the devices are busy, a batch gathers requests until it is as large as theirs. Sent
        sooner, batches would get ever smaller, and sent later, they would leave the devices idle.
        """
        enough = min(self._running_tokens, self._micro_batch_tokens)
        return self._closed or (bool(self._waiting) and self._waiting_tokens >= enough)

    def _next_batch(self) -> tuple[list[_Job], int]:
        """Wait for the next batch's jobs, and return them with their number of tokens."""
        was_idle = False
        with self._changed:
            while not self._is_due():
                was_idle = not self._waiting and not self._running_tokens
                self._changed.wait()
        if was_idle and self._wait_seconds:
            time.sleep(self._wait_seconds)
        waiting = self._waiting[:_LOOK_AHEAD]
        chosen, tokens = _choose(waiting, MICRO_BATCHES * self._micro_batch_tokens)
        # A batch that just overflows a row would leave the next longer row mostly padding. It is
        # cut to the row that it fills, and the rest waits for the next batch.
        filled = [length for length in self._single_row_lengths if tokens >= _NEARLY_FULL * length]
        if filled and max(filled) < tokens < self._micro_batch_tokens:
            chosen, tokens = _choose(waiting, max(filled))
        with self._changed:  # The indices still hold, since new jobs only join at the end.
            jobs = [self._waiting.pop(index) for index in reversed(chosen)]
            self._waiting_tokens -= sum(job.chunk.tokens for job in jobs)
            self._running_tokens += tokens
        return jobs, tokens

    def _answer(self, jobs: list[_Job]) -> None:
        """Run a batch and set its jobs' results.

        If the batch fails, each job runs again alone, so that only the faulty one gets the error.
        """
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
        """Run the model on all the jobs' texts together, and return each job's results."""
        items = [item for job in jobs for item in job.chunk.items]
        items.sort(key=lambda item: sort_key(_ids_of(item)))
        results = run_apart(self._forward, self._engine.weights, items)
        result_of = dict(zip(items, results, strict=True))
        return [[result_of[item] for item in job.chunk.items] for job in jobs]


def _ids_of(item: Readouts) -> Ints:
    """Return the token ids of an item that has one text."""
    return item.example.texts[0].ids


def _choose(waiting: Sequence[_Job], budget: int) -> tuple[list[int], int]:
    """Return the indices of the jobs for a batch, and their number of tokens.

    The batch gets the oldest job, and the next ones that fit `budget`. It also gets later jobs that
    share most of their tokens with those, such as a group's rollouts that came in separate
    requests, until it has twice its budget.
    """
    counter = _TokenCounter()
    chosen = []
    for index, job in enumerate(waiting):
        if job.results.cancelled():  # It takes no room, and is chosen only to leave the queue.
            chosen.append(index)
            continue
        texts = [text.ids for item in job.chunk.items for text in item.texts]
        shared = counter.shared(texts[0])
        fits = counter.count + job.chunk.tokens - shared <= budget
        is_mostly_shared = 2 * shared > sum(map(len, texts))
        if fits or is_mostly_shared or not counter.count:
            chosen.append(index)
            for ids in texts:
                counter.add(ids)
        if counter.count >= 2 * budget:
            break
    return chosen, counter.count
