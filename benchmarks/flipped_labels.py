"""Flip a tenth of the labels of some pairs, and count how many `jaxrm eval --records` lists first.

python benchmarks/flipped_labels.py PAIRS.jsonl [--model EleutherAI/pythia-14m] [--pairs N]

A model is trained on each half of the prompts, flips included. Each half is then listed by the
model that never saw it, and by the model that trained on it.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from scipy import stats

import jaxrm


def halves(path: Path, count: int) -> list[list[dict[str, str]]]:
    """Flip a tenth of the pairs, and split them in two by prompt. An `id` marks each flip."""
    pairs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()][:count]
    rng = random.Random(0)
    for pair in rng.sample(pairs, len(pairs) // 10):
        pair.update(chosen=pair["rejected"], rejected=pair["chosen"], id="flipped")
    prompts = sorted({pair["prompt"] for pair in pairs})
    first = set(rng.sample(prompts, len(prompts) // 2))
    return [[pair for pair in pairs if (pair["prompt"] in first) == side] for side in (True, False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--pairs", type=int, default=None, help="use only the first so many")
    options = parser.parse_args()
    parts = halves(options.file, options.pairs)
    lists: dict[str, list[dict]] = {"never saw them": [], "trained on them": []}
    with tempfile.TemporaryDirectory() as folder:
        for index, part in enumerate(parts):
            settings = {"model.name": options.model, "data.train": part, "data.max_length": 512}
            settings |= {"train.batch_size": 8, "optim.lr": 5e-5, "output": f"{folder}/{index}"}
            summary = jaxrm.train(jaxrm.load_config("rm_llama").override(settings))
            scorer, out = jaxrm.Scorer(summary["export"]), Path(folder, "worst.jsonl")
            for lines, records in zip(lists.values(), (parts[1 - index], part), strict=True):
                scorer.evaluate(records, records_file=out)
                lines += map(json.loads, out.read_text().splitlines())
    print("the model | pairs | flips | right on unflipped | flips in the worst tenth | p | quarter")
    for name, lines in lists.items():
        flips = ["id" in line for line in sorted(lines, key=lambda line: -line["loss"])]
        right = [line["scores"][0] > line["scores"][1] for line in lines if "id" not in line]
        tenth, quarter = (sum(flips[: len(flips) // share]) for share in (10, 4))
        chance = stats.hypergeom.sf(tenth - 1, len(flips), sum(flips), len(flips) // 10)
        figures = len(flips), sum(flips), f"{sum(right) / len(right):.3f}", tenth, f"{chance:.2g}"
        print(name, *figures, quarter, sep=" | ")


if __name__ == "__main__":
    main()
