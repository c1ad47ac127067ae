"""Devices get like shares of a step, and long rows are used only for texts that need them."""

import numpy as np
import pytest

from jaxrm.data.example import Example, Text
from jaxrm.forest.packing import Packing
from jaxrm.forest.rows import BatchShape
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.registry import make_objective

readouts = make_objective(ObjectiveConfig()).readouts


def pair(rng, prompt, replies):
    start = rng.integers(1, 1000, prompt, np.int32)
    texts = (np.append(start, rng.integers(1, 1000, n, np.int32)) for n in replies)
    return readouts(Example(tuple(Text(ids, rank=rank) for rank, ids in enumerate(texts))))


def skewed_pairs(seed, count=128):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal([4.5, 3.8, 3.8], 0.8, (count, 3)).clip(2, [500, 250, 250]).astype(int)
    return [pair(rng, prompt, replies) for prompt, *replies in lengths]


@pytest.mark.parametrize(
    "shapes", [[BatchShape(1, 16384)], [BatchShape(4, 1024)], [BatchShape(1, 4096)]]
)
@pytest.mark.parametrize("seed", range(3))
def test_the_busiest_device_is_near_the_mean_in_tokens_and_in_attention(shapes, seed):
    packing = Packing(skewed_pairs(seed), shapes, 8)
    rows = [packing.fill(b, range(8)) for b in range(len(packing.batches))]
    tokens = np.array([(row.ids > 0).reshape(8, -1).sum(1) for row in rows])
    keys = np.array([((row.positions + 1) * (row.ids > 0)).reshape(8, -1).sum(1) for row in rows])
    assert tokens.sum() == packing.tokens
    for work in (tokens, keys):
        assert work.max(1).sum() <= 1.15 * work.mean(1).sum()


def test_a_long_text_gets_a_long_row_and_leaves_the_others_in_short_ones():
    shapes = [BatchShape(4, 1024), BatchShape(2, 1024), BatchShape(1, 6144)]
    items = skewed_pairs(0)
    assert {batch.shape.length for batch in Packing(items, shapes, 2).batches} == {1024}
    items.append(pair(np.random.default_rng(1), 4500, (300, 400)))
    packing = Packing(items, shapes, 2)
    assert [batch.shape.length for batch in packing.batches].count(6144) == 1
    assert packing.places[128, 0][:2] == packing.places[128, 1][:2]
    assert len(packing.places) == 2 * len(items)


def test_the_terms_of_a_large_ranking_take_no_token_slots():
    texts = tuple(Text(np.int32([1, 2, 3 + rank]), rank=rank) for rank in range(640))
    packing = Packing([readouts(Example(texts))], [BatchShape(1, 704)], 1)
    terms = packing.fill_terms(0, [0], 1, {})
    assert packing.slots == 704
    assert terms.counted.sum() == 640 * 639 // 2
    assert terms.weights.sum(dtype=np.float64) == pytest.approx(1, 1e-5)
