"""An accelerator's few shapes are fitted to the data, and pad steps that they have not seen."""

import numpy as np
import pytest

from jaxrm.forest.rows import BatchShape, fewest_rows
from jaxrm.forest.shapes import fitted_shapes
from jaxrm.parallel import runtime
from jaxrm.training.job import TrainingJob
from tests import runs


def draw(seed, steps, trees):
    sizes = np.random.default_rng(seed).lognormal(5.3, 0.6, (steps, trees)).clip(20, 1000)
    return np.sort(sizes.astype(int))[:, ::-1].tolist()


def padding(steps, shapes, shards):
    slots = sum(s.tokens for sizes in steps for s in fewest_rows(sizes, shapes, shards).shapes)
    return 1 - np.sum(steps) / (slots * shards)


@pytest.mark.parametrize(
    ("trees", "shards", "given", "most"),
    [
        (128, 1, [(1, 16384), (1, 12288), (1, 10240), (1, 6144)], 0.03),
        (128, 8, [(1, 4480), (1, 3392), (1, 2816), (1, 1728)], 0.06),
        (128, 1, [(16, 1024), (12, 1024), (10, 1024), (6, 1024), (4, 4096)], 0.04),
    ],
)
def test_three_fitted_shapes_pad_less_than_four_fixed_ones(trees, shards, given, most):
    given = [BatchShape(*shape) for shape in given]
    shapes = fitted_shapes(draw(0, 64, trees), given, shards, least=1000)
    assert len(shapes) < len(given) and 1000 <= shapes[0].tokens <= given[0].tokens
    assert max(s.length for s in shapes[1:]) == 4096 or given[0].rows == 1
    unseen = draw(1, 100, trees)
    assert padding(unseen, shapes, shards) < min(most, padding(unseen, given, shards))


def test_equal_steps_get_one_shape_unless_a_rare_text_needs_a_longer_row():
    given = [BatchShape(1, 6144), BatchShape(1, 3840), BatchShape(1, 1536)]
    steps = [[128] * 40] * 16
    assert fitted_shapes(steps, given, 1, least=128) == [(1, 5120)]
    assert fitted_shapes(steps, given, 1, least=6100) == [(1, 6144), (1, 5120)]


def test_a_run_s_shapes_keep_to_its_settings_whatever_its_length(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.Hardware, "of", lambda mesh: runtime.Hardware("tpu", 1 << 34))
    config = runs.config(tiny(), runs.pairs(320), tmp_path, {"train.batch_size": 32})

    def shapes(tokens, steps=None):
        changed = config.override({"train.micro_batch_tokens": tokens, "train.max_steps": steps})
        return TrainingJob(changed, runtime.start("fsdp=1", 1)).forward.shapes

    assert shapes(None) == shapes(None, steps=2) and len(shapes(None)) <= 3
    assert shapes(1024)[0] == (1, 1024)
