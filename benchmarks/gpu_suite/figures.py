"""Time a side, and compare its measurements with jaxrm's.

A measurement is a dict. It has the `side`, `what` it did, and the `seconds` of each repeat. It may
have the `work` of one repeat in some `unit`, the `tokens` that it computed for that, and `results`
by name. Any other key is shown as it is.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Figures = dict[str, Any]

TOLERANCES = {
    **dict.fromkeys(("output", "dq", "dk", "dv"), 0.03),
    **dict.fromkeys(("loss", "logprobs"), 0.02),
    **dict.fromkeys(("grad_norm", "probabilities"), 0.1),
    **dict.fromkeys(("scores", "head_gradient"), 0.25),
    "trained_weights": 0,
}
"""The relative error that bfloat16 may cause in each result.

Scores and the head's gradient differ by a few percent in a deep dense model. In an MoE model they
differ by over 10%, since rounding changes which experts a token chooses.
"""
FP8_FACTOR = 2.5
"""FP8 may cause this many times those errors. It moves the scores of two random layers by 13%."""


def timed(action: Callable[[], object], repeats: int = 5, warm_ups: int = 2) -> list[float]:
    """Return the seconds of each repeat. `action` must wait for the device."""
    seconds = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return seconds[warm_ups:]


def compared(measurements: Iterable[Figures]) -> Iterator[Figures]:
    """Summarize each measurement. The first of each `what` is jaxrm's, and the rest its peers."""
    ours: dict[str, Figures] = {}
    for side in measurements:
        if "seconds" not in side:
            yield side
            continue
        times = [1e3 * seconds for seconds in side["seconds"]]
        found = {"what": side["what"], "side": side["side"], "ms": statistics.median(times)}
        if len(times) > 1:
            found["range"] = [min(times), max(times)]
        if "unit" in side:
            found[f"{side['unit']}_per_second"] = _rate(side, "work")
        if (own := ours.setdefault(side["what"], side)) is not side:
            found |= _against(own, side)
        yield found | {k: side[k] for k in side if k not in ("seconds", "work", "unit", "results")}


def _rate(side: Figures, key: str) -> float:
    return side.get(key, 1) / statistics.median(side["seconds"])


def _against(ours: Figures, peer: Figures) -> Figures:
    found: Figures = {"jaxrm_lead": _rate(ours, "work") / _rate(peer, "work")}
    if "tokens" in ours and "tokens" in peer:
        found["jaxrm_lead_per_token"] = _rate(ours, "tokens") / _rate(peer, "tokens")
    for name, theirs in peer.get("results", {}).items():
        error = np.linalg.norm(np.subtract(ours["results"][name], theirs)) / np.linalg.norm(theirs)
        found.setdefault("errors", {})[name] = float(error)
        if not error <= TOLERANCES[name] * (FP8_FACTOR if ours.get("matmul") == "fp8" else 1):
            found["failed"] = f"it disagrees with jaxrm in {name}"
    return found


def show(figures: Figures) -> None:
    """Print one line of JSON, to four digits."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded), flush=True)
