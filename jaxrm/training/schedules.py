"""Learning-rate schedules. All but `quadratic` are those of `transformers` by the same name."""

import math

from jaxrm.config.run import Schedule

POLYNOMIAL_END = 1e-7
QUADRATIC_STRETCH = 1.2
"""`quadratic` decays over this many times the run's length, so it ends above zero."""


def learning_rate(
    schedule: Schedule, peak: float, step: int, *, warmup: int, total: int, cycles: int = 1
) -> float:
    """The rate of the update that follows `step` finished ones."""
    if schedule != "constant" and step < warmup:
        return peak * step / warmup
    end = total * QUADRATIC_STRETCH if schedule == "quadratic" else total
    progress = min((step - warmup) / max(end - warmup, 1), 1)
    match schedule:
        case "constant" | "constant_with_warmup":
            return peak
        case "linear":
            return peak * (1 - progress)
        case "quadratic":
            return peak * (1 - progress) ** 2
        case "polynomial":
            floor = min(POLYNOMIAL_END, peak)
            return floor + (peak - floor) * (1 - progress)
        case "cosine_with_restarts" if progress < 1:
            progress = progress * cycles % 1
    return peak * (1 + math.cos(math.pi * progress)) / 2
