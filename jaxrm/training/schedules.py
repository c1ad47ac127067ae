"""Learning-rate schedules. All but `quadratic` are those of `transformers` by the same name."""

import functools

import jax
import numpy as np
import optax

from jaxrm.config.run import Schedule

POLYNOMIAL_END = 1e-7
QUADRATIC_STRETCH = 1.2
"""`quadratic` decays over this many times the run's length, so it ends above zero."""
AHEAD = 1024
"""Rates are computed for this many steps at once, since each call waits for the device."""


def learning_rate(
    schedule: Schedule, peak: float, step: int, *, warmup: int, total: int, cycles: int = 1
) -> float:
    """The rate of the update that follows `step` finished ones."""
    floor = min(POLYNOMIAL_END, peak) if schedule == "polynomial" and step >= warmup else 0
    share = _shares(schedule, warmup, total, cycles, step // AHEAD)[step % AHEAD]
    return floor + (peak - floor) * float(share)


@functools.lru_cache(4)
def _shares(schedule: Schedule, warmup: int, total: int, cycles: int, block: int) -> np.ndarray:
    length = max(total * (QUADRATIC_STRETCH if schedule == "quadratic" else 1) - warmup, 1)
    cosine = optax.cosine_decay_schedule(1, length)
    decay = {
        "linear": optax.linear_schedule(1, 0, length),
        "polynomial": optax.linear_schedule(1, 0, length),
        "quadratic": optax.polynomial_schedule(1, 0, 2, length),
        "cosine": cosine,
        # Optax's own restarts need cycles of a whole number of steps.
        "cosine_with_restarts": lambda step: cosine(step * cycles % length) * (step < length),
    }.get(schedule, optax.constant_schedule(1))
    if schedule == "constant":
        warmup = 0
    shares = optax.join_schedules([optax.linear_schedule(0, 1, max(warmup, 1)), decay], [warmup])
    return np.asarray(jax.jit(shares)(np.arange(AHEAD) + block * AHEAD))
