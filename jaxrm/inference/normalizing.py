"""Give a model's scores a mean of 0 and a deviation of 1, in its own head."""

import dataclasses
import logging
from typing import Any

import numpy as np

from jaxrm.errors import RunError, UserError
from jaxrm.hf.trained import TrainedModel
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import NOT_FINITE

logger = logging.getLogger(__name__)


def normalized(engine: InferenceEngine, records: Any, **reading: Any) -> TrainedModel:
    """Return the model, normalized over all texts of `records`, and for each output alone."""
    score_spec = engine.score_spec
    if score_spec.is_judge:
        raise UserError(
            f"--normalize needs a head that gives rewards, and {engine.name} is a judge."
        )
    if not engine.has_head or score_spec.rates_steps:
        raise UserError(
            f"--normalize needs a head that gives rewards, and {engine.name} gives "
            f"{'probabilities of steps' if engine.has_head else 'log-probabilities'}."
        )
    found = []
    for line in engine.score_records(records, **reading):
        if "error" in line:
            raise RunError(NOT_FINITE)
        found += line.get("scores", [])
        found += [line[key] for key in ("score", "chosen_score", "rejected_score") if key in line]
    scores = np.reshape(found, (-1, score_spec.width))
    mean, deviation = scores.mean(0), scores.std(0)
    if (deviation <= 1e-6 * np.abs(mean)).any():
        raise UserError(f"--normalize needs texts whose scores differ, and {records} has none.")
    logger.info("On %d texts, the mean was %s and the deviation %s.", len(scores), mean, deviation)

    kernel, bias = engine.trained.folded_head()
    kernel, bias = score_spec.joined(kernel.T).T, score_spec.joined(bias[None])[0]
    changed = dataclasses.replace(
        score_spec, outputs=engine.output_names, weights=(), scale="reward"
    )
    return engine.trained.with_head(kernel / deviation[:, None], (bias - mean) / deviation, changed)
