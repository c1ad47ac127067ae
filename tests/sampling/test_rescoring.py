"""A verifier that keeps its keys and values, against `transformers` on each whole text."""

import numpy as np
import pytest

from jaxrm.data.example import Example, Text
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.engine import InferenceEngine
from jaxrm.sampling import rescoring
from jaxrm.sampling.rescoring import Rescorer
from tests import runs, tiny_models


def rounds_of_a_search():
    """Three records, with one start. Each round's texts leave earlier ones near their ends."""
    rng = np.random.default_rng(0)
    texts = {record: [[*range(5, 15), *rng.integers(3, 250, 30)]] for record in (0, 1, 2)}
    for _ in range(3):
        asked = []
        for record, own in texts.items():
            parents = [own[i] for i in rng.integers(len(own), size=4)]
            children = [
                [*ids[: len(ids) - rng.integers(2)], *rng.integers(3, 250, rng.integers(9))]
                for ids in parents
            ]
            own += children
            asked += [(record, ids) for ids in children]
        yield zip(*asked, strict=True)


def item_of(ids):
    return Readouts(Example((Text(np.int32(ids)),)), (np.int32([20, len(ids) - 1]),))


def never(items):
    pytest.fail("The cache was not used.")


@pytest.mark.parametrize(
    ("family", "mesh", "rows", "slots"),
    [
        ("gemma2", "dp=2,tp=2", 3, None),
        ("gpt_oss", "dp=1", 1, None),
        ("llama", "dp=1", 3, 70),
    ],
)
def test_scores_are_those_of_whole_texts_and_each_token_is_computed_once(
    family, mesh, rows, slots, tiny, monkeypatch
):
    """With few `slots`, tokens are evicted and computed again."""
    monkeypatch.setattr(rescoring, "ROW_TOKENS", 16)
    monkeypatch.setattr(rescoring, "CPU_ROWS", (rows,))
    monkeypatch.setattr(rescoring, "row_class", lambda length: 80)
    if slots:
        reserve = rescoring.KVPool.reserve
        monkeypatch.setattr(rescoring.KVPool, "reserve", lambda t, *_: reserve(t, slots, 1, 0))
    folder = tiny(family, "sequence")
    engine, model = InferenceEngine(folder, **runs.on_mesh(mesh)), tiny_models.load(folder)
    rescorer, prefixes = Rescorer(engine), set()
    for records, texts in rounds_of_a_search():
        results = rescorer.run(records, list(map(item_of, texts)), never)
        for record, ids, result in zip(records, texts, results, strict=True):
            expected = [tiny_models.last_scores(model, own).item() for own in (ids[:21], ids)]
            np.testing.assert_allclose(result.scores[0][:, 0], expected, atol=1e-4)
            shard = record % engine.mesh.shape["dp"]
            prefixes |= {(shard, *ids[: length + 1]) for length in range(len(ids))}
    assert rescorer.computed > len(prefixes) if slots else rescorer.computed == len(prefixes)


def test_layers_that_borrow_keys_and_values_borrow_the_kept_ones(tmp_path):
    tiny_models.save_without_torch(tmp_path, "gemma4_text", "sequence", num_labels=1)
    engine = InferenceEngine(tmp_path, cpu_devices=1)
    rescorer, items = rescoring.rescorer_for(engine), [item_of(range(3, end)) for end in (40, 50)]
    found = [rescorer.run([0], [item], never)[0].scores for item in items]
    expected = [result.scores for result in engine.forward(64).run(engine.weights, items)]
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert rescorer.computed == 47
    assert rescoring.rescorer_for(engine) is rescorer
    again = rescorer.run([0], items[:1], never)[0].scores
    np.testing.assert_allclose(again, found[0], atol=1e-6)
    assert rescorer.computed == 47 + 37


def test_an_infinity_or_a_text_too_long_to_keep_goes_the_usual_way(tiny, monkeypatch):
    engine = InferenceEngine(tiny("llama", "sequence"), cpu_devices=1)
    engine.weights["decoder.embed"] = engine.weights["decoder.embed"].at[99].set(np.inf)
    rescorer, sound = Rescorer(engine), item_of(range(3, 40))
    (expected,) = rescorer.run([0], [sound], never)
    spoilt = [item_of([*range(3, 40), 99]), item_of(range(3, 50))]
    assert rescorer.run([0, 0], spoilt, lambda items: items) == spoilt
    (result,) = rescorer.run([0], spoilt[1:], never)
    np.testing.assert_allclose(result.scores[0][0], expected.scores[0][0], atol=1e-6)
    monkeypatch.setattr(rescoring, "MEMORY_DIVISOR", 10**9)
    assert rescorer.run([0], [sound], lambda items: items) == [sound]
