"""Sums over repeated indices, as a GPU computes them."""

import jax
import numpy as np
import pytest

from jaxrm.nn import repeats, target


@pytest.mark.parametrize(
    ("count", "places"), [(5, 2), (64, 1), (333, 3), (333, 400), (700, 40), (9000, 2)]
)
def test_the_first_value_of_an_index_gets_its_sum_and_the_others_zero(count, places, monkeypatch):
    monkeypatch.setattr(target, "on_cpu", lambda: False)
    rng = np.random.default_rng(count)
    indices = np.minimum(rng.geometric(1 / places, count), 2 * places) - 2
    values = rng.integers(1, 100, (count, 2, 3)).astype(np.float32)
    _, firsts, inverse = np.unique(indices, return_index=True, return_inverse=True)
    expected = np.zeros_like(values)
    np.add.at(expected, firsts[inverse], values)
    np.testing.assert_array_equal(jax.jit(repeats.merge_repeats)(values, indices), expected)
