"""Time both passes of attention over one row: the portable path, the kernel and FlexAttention.

    python benchmarks/gpu_attention.py          # 16,384 tokens and the 1B model's heads, on a GPU
    python benchmarks/gpu_attention.py --tiny   # the same script at a size for a CPU

`--kernel mosaic` times the Mosaic kernel against the portable path and the Pallas kernel instead.
The sides get the same bfloat16 inputs and the same mask, and must agree with the portable path.
Each figure is printed as it ends. No network is needed.
"""

import argparse
import statistics
import sys

import numpy as np
from gpu_suite.child import Figures, in_child, show

TOLERANCE = 3e-2
"""For a relative error, with both sides in bfloat16."""


def described(side: Figures, earlier: dict[str, Figures], kernel: str = "pallas") -> Figures:
    """`earlier` has the sides that have run on the same row."""
    times = [1e3 * seconds for seconds in side["seconds"]]
    found = {key: value for key, value in side.items() if key not in ("seconds", "sample")}
    found |= {"milliseconds": statistics.median(times), "range": [min(times), max(times)]}
    if "portable" in earlier:
        pairs = zip(side["sample"], earlier["portable"]["sample"], strict=False)
        errors = [np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs]
        found["error"] = float(np.max(errors))
        if not found["error"] <= TOLERANCE:
            found["failed"] = "its results are not the portable path's"
    sides = earlier | {side["side"]: side}
    for peer in earlier if side["side"] == kernel else [side["side"]]:
        if kernel in sides and len(sides[peer]["sample"]) == len(sides[kernel]["sample"]) > 1:
            theirs, ours = (statistics.median(sides[name]["seconds"]) for name in (peer, kernel))
            found[f"kernel_lead_over_{peer}"] = theirs / ours
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a row and heads for a CPU")
    parser.add_argument("--kernel", choices=("pallas", "mosaic"), default="pallas")
    args = parser.parse_args()
    length, repeats = (512, 2) if args.tiny else (16384, 10)
    by_row: dict[str, dict[str, Figures]] = {}
    ok = True
    children = [in_child("ours.attention", length, args.tiny, repeats, args.kernel)]
    if args.kernel == "pallas":
        children.append(in_child("peer.attention", length, args.tiny, repeats))
    for child in children:
        for side in child:
            found = side
            if "seconds" in side:
                found = described(side, by_row.setdefault(side["row"], {}), args.kernel)
                by_row[side["row"]][side["side"]] = side
            show({"tokens": length} | found)
            ok &= "failed" not in found
    sys.exit(not ok)


if __name__ == "__main__":
    main()
