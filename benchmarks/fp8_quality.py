"""Measure what FP8 costs the judge of `truthfulqa.py question`, in scoring and in training.

python benchmarks/fp8_quality.py [--data FOLDER] [any flag of train]

The judge trains twice in bfloat16 with the same seed, once with FP8 GEMMs. Each is scored on the
test set with and without them. A finished run is scored, and not trained again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import truthfulqa

import jaxrm

MATMULS = ("default", "fp8")
BASELINE = "trained default, scored default"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=truthfulqa.DATA, metavar="FOLDER")
    options, flags = parser.parse_known_args()
    test = options.data / "truthfulqa/test.jsonl"
    answers, scores = truthfulqa.read(test), {}
    for trained in MATMULS:
        own = [f"--model.matmul={trained}", f"--output=runs/fp8_quality/{trained}"]
        summary = truthfulqa.train_judge(options.data, ["--model.dtype=bfloat16", *flags, *own])
        for scored in MATMULS:
            scorer = jaxrm.Scorer(summary["export"], dtype="bfloat16", matmul=scored)
            name = f"trained {trained}, scored {scored}"
            scores[name] = shares = truthfulqa.probabilities(scorer, test)
            figures = {
                "ece": truthfulqa.calibration_error(shares, answers),
                "mean_change": np.abs(shares - scores[BASELINE]).mean(),
            }
            print(json.dumps({"judge": name} | figures), flush=True)
    for name, figures in truthfulqa.aucs(scores, BASELINE, answers).items():
        print(json.dumps({"judge": name} | figures))


if __name__ == "__main__":
    main()
