"""Programs are shared among tests only where nothing that they depend on differs."""

import numpy as np

from jaxrm.objectives import bradley_terry
from tests import runs


def test_another_setting_or_patched_code_gives_another_program(config, monkeypatch):
    def loss(changes=()):
        return runs.first_gradients(config.override(dict(changes)))[1]["loss"]

    plain = loss()
    assert loss() == plain != loss({"objective.label_smoothing": 0.3})
    original = bradley_terry.logistic_loss
    monkeypatch.setattr(bradley_terry, "logistic_loss", lambda *args: 2 * original(*args))
    np.testing.assert_allclose(loss(), 2 * plain, rtol=1e-6)
