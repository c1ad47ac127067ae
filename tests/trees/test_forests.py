"""Texts that share nodes, rows and micro-batches score as they do alone."""

import tracemalloc

import numpy as np
import pytest

from jaxrm.data.example import Example, Spliced, Text, Turn
from jaxrm.forest.packing import Packing
from jaxrm.forest.readouts import Readouts, with_turn_ends
from jaxrm.forest.rows import BatchShape
from jaxrm.forest.trees import TrieSize, merge
from jaxrm.loading.opening import open_trained
from jaxrm.models.forward import ShardedForward
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all
from tests import tiny_models

SHAPES = [BatchShape(2, 64), BatchShape(1, 32)]


def random_texts(rng, count, longest=64):
    """Each is new, or repeats, cuts short, extends or branches from an earlier one."""
    texts = [rng.integers(0, 263, rng.integers(1, longest + 1), np.int32)]
    while len(texts) < count:
        other = texts[rng.integers(len(texts))]
        kept = rng.choice([0, len(other), rng.integers(len(other) + 1)])
        added = rng.choice([0, rng.integers(longest - kept + 1)])
        if kept + added:
            texts.append(np.append(other[:kept], rng.integers(0, 263, added, np.int32)))
    return texts


def random_items(seed):
    """Examples of one to six texts, often too large for a row."""
    rng = np.random.default_rng(seed)
    texts, items = random_texts(rng, 24), []
    while texts:
        count = rng.integers(1, 7)
        own, texts = texts[:count], texts[count:]
        reads = tuple(np.unique(np.int32([rng.integers(len(t)), len(t) - 1])) for t in own)
        items.append(Readouts(Example(tuple(map(Text, own))), reads))
    return items


@pytest.mark.parametrize("seed", range(20))
def test_a_node_sees_exactly_its_own_text(seed):
    rng = np.random.default_rng(seed)
    texts = random_texts(rng, 12, longest=600)
    for trunk in texts[:2] * 6:  # Branches, of which some go on as their trunk does.
        shared = rng.integers(len(trunk))
        own = np.append(trunk[shared : shared + rng.integers(400)], rng.integers(3, size=2))
        texts.append(Spliced(trunk, shared, np.int32(own)))
    forest, counter = merge(texts), TrieSize()
    nodes = np.arange(len(forest.ids))
    for text, path in zip(texts, forest.paths, strict=True):
        counter.add(text)
        seen = nodes[(nodes <= path[-1]) & (path[-1] < forest.subtree_end)]
        np.testing.assert_array_equal(forest.ids[seen], text)
        np.testing.assert_array_equal(forest.positions[seen], np.arange(len(text)))
    np.testing.assert_array_equal(forest.texts, np.bincount(np.concatenate(forest.paths)))
    prefixes = {text[:n].tobytes() for text in texts for n in range(1, len(text) + 1)}
    assert len(nodes) == counter.nodes == len(prefixes)


@pytest.fixture(scope="module")
def model(tiny):
    """Its window is longer than a device's part of any row, and shorter than most texts."""
    folder = tiny("mistral", "sequence", sliding_window=20)
    trained, mesh = open_trained(folder), runtime.start("fsdp=2,cp=4", 8)
    forward = ShardedForward(trained.definition.network, mesh, Execution(FLOAT32), SHAPES)
    return (
        forward,
        place_all(trained.definition.param_specs, trained.readers, mesh),
        tiny_models.load(folder),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_forests_score_as_their_texts_do_alone(seed, model):
    forward, weights, reference = model
    items = random_items(seed)
    assert max(len(merge([t.ids for t in i.example.texts]).ids) for i in items) > 64
    for item, result in zip(items, forward.run(weights, items), strict=True):
        for text, reads, scores in zip(item.example.texts, item.reads, result.scores, strict=True):
            alone = [tiny_models.last_scores(reference, text.ids[: i + 1]).item() for i in reads]
            np.testing.assert_allclose(scores[:, 0], alone, atol=1e-5)


def test_ids_in_padding_slots_change_nothing(model):
    forward, weights, _ = model
    text = Text(np.arange(3, 43, dtype=np.int32))
    batch = forward.pack([Readouts(Example((text,)), (np.int32([39]),))]).fill(0, [0, 1])
    noisy = np.where(batch.ids, batch.ids, np.random.default_rng(0).integers(0, 263, (4, 64)))
    clean, found = (
        forward.compute(weights, forward.send(batch._replace(ids=np.int32(ids)))).scores[0, 0]
        for ids in (batch.ids, noisy)
    )
    assert clean == found != 0


def test_processes_fill_their_own_rows_of_one_layout():
    packing = Packing(random_items(0), SHAPES, shards=3)
    for b in range(len(packing.batches)):
        parts = [packing.fill(b, own).ids for own in ([0], [1, 2])]
        np.testing.assert_array_equal(np.concatenate(parts), packing.fill(b, [0, 1, 2]).ids)


def test_a_chat_that_branches_at_every_turn_is_packed_in_linear_memory():
    """Copies of its 400 branches would take 800 bytes a token."""
    ids = np.random.default_rng(0).integers(0, 263, 100_000, np.int32)
    turns = [Turn(at, at, np.int32([300, 301])) for at in range(250, 100_000, 250)]
    tracemalloc.start()
    item = with_turn_ends(Readouts(Example((Text(ids, turns=tuple(turns)),)), (np.int32([0]),)))
    packing = Packing([item], [BatchShape(1, 102_400)], shards=1)
    batch = packing.fill(0, [0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert packing.tokens == len(ids) + 2 * len(turns) and peak < 200 * len(ids)
    last = packing.places[0, len(item.texts) - 1]
    assert batch.positions[0, batch.reads.nodes[0, last.reads]] == turns[-1].stop - 1
