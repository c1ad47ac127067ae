"""Train a model of about 1B weights on pairs, in jaxrm and in `transformers`.

    python benchmarks/gpu.py                   # a Llama, on pairs like hh-rlhf's; one GPU of 80 GB
    python benchmarks/gpu.py --pairs long      # texts of 8,000 tokens that share 6,000
    python benchmarks/gpu.py --pairs experts   # two layers of Qwen3-30B-A3B, also with the loop
    python benchmarks/gpu.py --pairs hybrid    # four layers of Qwen3.5-9B, on the long texts
    python benchmarks/gpu.py --tiny            # the same script at a size for a CPU

Both sides start from the same random weights and take the same batches, with float32 weights and
moments and bfloat16 products. Each side's figures are printed as it ends. No network is needed.
"""

import argparse
import statistics
import sys
import tempfile

import numpy as np
from gpu_suite import workloads
from gpu_suite.child import Figures, in_child, show


def described(side: Figures, ours: Figures, work: workloads.Workload) -> Figures:
    if "seconds" not in side:
        return side
    rates = [work.batch / seconds for seconds in side["seconds"]]
    found = {"side": side["side"], "pairs_per_second": statistics.median(rates)}
    found["range"] = [min(rates), max(rates)]
    if side is not ours:
        found["jaxrm_lead"] = statistics.median(np.divide(side["seconds"], ours["seconds"]))
        if not abs(side["first_loss"] - ours["first_loss"]) <= work.loss_tolerance:
            found["failed"] = "its first loss is not jaxrm's"
    return found | {key: value for key, value in side.items() if key != "seconds"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", choices=workloads.WORKLOADS, default="hh")
    parser.add_argument("--tiny", action="store_true", help="a model and batches for a CPU")
    parser.add_argument("--steps", type=int, help="timed steps")
    args = parser.parse_args()
    work, shown = workloads.workload(args.pairs, args.tiny), []
    with tempfile.TemporaryDirectory() as folder:
        arguments = folder, args.pairs, args.tiny, args.steps or work.steps
        for function in ("ours.train", *work.also, "peer.train"):
            for side in in_child(function, *arguments):
                if not shown:
                    ours = side
                shown.append(described(side, ours, work))
                show({"pairs": args.pairs} | shown[-1])
            if "failed" in ours:  # The peer takes its model and its batches from jaxrm's side.
                break
    sys.exit(any("failed" in side for side in shown))


if __name__ == "__main__":
    main()
