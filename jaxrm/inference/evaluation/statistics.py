"""These functions compute intervals, calibration and correlation on plain arrays."""

import math
from typing import Any

import numpy as np

RESAMPLES = 2000
BINS = 10
ACCEPTED_ERROR = 0.05
_DRAWS_AT_ONCE = 2_000_000


def mean(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean, or NaN if every weight is 0."""
    return float(values @ weights / weights.sum()) if weights.any() else math.nan


def interval(
    values: np.ndarray,
    weights: np.ndarray,
    prompts: np.ndarray,
    bounds: tuple[float, float] = (0, 1),
) -> list[float]:
    """Return a weighted mean's 95% interval by the Bayesian bootstrap, resampling whole prompts.

    Resampling alone knows only the values that it has seen, and gives a point if they are all
    alike. So each end is found with one more prompt, which lies at that end's bound. For
    independent values of 0 and 1, that is exactly Clopper and Pearson's interval.
    """
    counted = weights > 0
    group = np.unique(prompts[counted], return_inverse=True)[1]
    sums, masses = (np.bincount(group, part[counted]) for part in (values * weights, weights))
    if len(sums) < 2 or not np.isfinite(sums).all():
        return [math.nan, math.nan]
    unseen = mean(masses, masses)
    columns = np.vstack([np.stack([sums, sums, masses], 1), unseen * np.array([*bounds, 1])])
    rng = np.random.default_rng(0)
    batch = max(_DRAWS_AT_ONCE // len(columns), 1)
    sizes = np.diff([*range(0, RESAMPLES, batch), RESAMPLES])
    draws = (rng.standard_exponential((size, len(columns))) @ columns for size in sizes)
    low, high, mass = np.concatenate(list(draws)).T
    ends = np.quantile(low / mass, 0.025), np.quantile(high / mass, 0.975)
    return np.clip(np.round(ends, 12), *bounds).tolist()


def bin_of(predicted: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], predicted)


def calibration(
    predicted: np.ndarray,
    observed: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | int = 1,
    variances: np.ndarray | float = 0.0,
) -> dict[str, Any]:
    """Return the expected calibration error, the Brier score and the bins that are not empty.

    The bins have equal widths. A prediction may be the mean of `counts` predictions that share a
    bin and an observation.
    """
    place = bin_of(predicted)
    members = [place == number for number in np.unique(place[weights > 0])]
    bins = [
        {
            "count": int((inside * counts).sum()),
            "predicted": mean(predicted, weights * inside),
            "observed": mean(observed, weights * inside),
        }
        for inside in members
    ]
    gaps = np.array([abs(row["predicted"] - row["observed"]) for row in bins])
    return {
        "ece": mean(gaps, np.array([weights @ inside for inside in members])),
        "brier": mean(np.square(predicted - observed) + variances, weights),
        "bins": bins,
    }


def acceptance(sureness: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Return the largest share of the surest answers that has at most `ACCEPTED_ERROR`.

    `accept_from` is the least probability among those. Equally sure answers go together.
    """
    levels, level = np.unique(-sureness, return_inverse=True)
    masses, errors = (np.bincount(level, weights * part).cumsum() for part in (1, 1 - hits))
    acceptable = np.flatnonzero((errors <= ACCEPTED_ERROR * masses + 1e-9) & (masses > 0))
    if not len(acceptable):
        return {"accepted_at_5_percent": 0.0, "accept_from": math.nan}
    last = acceptable[-1]
    share = float(masses[last] / masses[-1])
    return {"accepted_at_5_percent": share, "accept_from": float(-levels[last])}


def correlation(method: Any, a: np.ndarray, b: np.ndarray) -> float:
    """Return the correlation by SciPy's function `method`, or NaN if a side is constant."""
    return float(method(a, b).statistic) if np.ptp(a) > 0 and np.ptp(b) > 0 else math.nan


def auc(scores: np.ndarray, right: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """Return the chance that a right text outscores a wrong one. A tie counts as half."""
    level = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(level, side * weights) for side in (right, ~right))
    if not (positives.any() and negatives.any()):
        return math.nan
    return mean((np.cumsum(negatives) - negatives / 2) / negatives.sum(), positives)
