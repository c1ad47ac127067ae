"""Train a document encoder, and evaluate it with the right document, a wrong one and none.

    python benchmarks/documents.py made-up    # the answer stands only in the document
    python benchmarks/documents.py nq         # Natural Questions, in the short form
    python benchmarks/documents.py tokens     # the time of a generated token, by prompt length

Any further argument is a flag of `jaxrm train`.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.sampler import Sampler
from jaxrm.sampling.settings import Sampling

NQ = Path(__file__).resolve().parents[2] / "shared" / "data" / "nq"
MODELS = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "data.form": "short",
}
COLOURS = ("red", "blue", "green", "yellow", "black", "white", "pink", "brown")
THINGS = ("kite", "door", "boat", "scarf", "bicycle", "lamp", "chair", "kettle", "tent", "drum")
PLACES = ("attic", "garden", "shed", "cellar", "kitchen", "hall", "barn", "harbour", "market")


def made_up(count: int, things: tuple[str, ...], seed: int) -> list[dict[str, str]]:
    """The colour is drawn anew for each record, so the question tells nothing."""
    draw = random.Random(seed).choice
    return [
        {
            "question": "What colour?",
            "answer": colour,
            "document": f"The {draw(things)} in the {draw(PLACES)} is {colour}.",
        }
        for colour in (draw(COLOURS) for _ in range(count))
    ]


def train_and_evaluate(task: str, flags: list[str]) -> dict[str, float]:
    if task == "nq":
        train, held_out = str(NQ / "train.jsonl"), str(NQ / "test.jsonl")
        settings = {"train.epochs": 1, "data.max_document_length": 128, "eval.every": 37}
    else:
        train, held_out = made_up(1600, THINGS[:7], 0), made_up(96, THINGS[7:], 1)
        settings = {"train.epochs": 1, "train.batch_size": 16}
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"data.train": train, "data.valid": held_out, "output": folder}
        changes = [f"--{name}={value}" for name, value in MODELS.items()]
        quick = ["--optim.lr=1e-2", "--optim.encoder_lr_share=0.02", "--objective.plain_epochs=0"]
        argv = ["--config", "encoder_llama", *changes, *quick, *flags]
        config = parse_config(argv, "documents.py").override(settings)
        jaxrm.train(config, lambda line, _: print(json.dumps(line), file=sys.stderr))
        return evaluate(InferenceEngine(folder), held_out)


def time_tokens() -> dict[int, float]:
    """Milliseconds for each of the 64 tokens by which one generation is longer than another."""
    engine = InferenceEngine("EleutherAI/pythia-70m")

    def seconds(length: int, new: int) -> float:
        sampling = Sampling(max_new_tokens=new)
        sampler = Sampler(engine, ())
        times = []
        for _ in range(3):
            start = time.perf_counter()
            sampler.sample(
                [Request(Prompt(np.arange(length, dtype=np.int32)), 0, 1, new)], sampling
            )
            times.append(time.perf_counter() - start)
        return min(times)

    return {n: round((seconds(n, 72) - seconds(n, 8)) / 64 * 1e3, 1) for n in (64, 1024)}


if __name__ == "__main__":
    task, *flags = sys.argv[1:] or [""]
    if task not in ("made-up", "nq", "tokens"):
        sys.exit(__doc__)
    print(json.dumps(time_tokens() if task == "tokens" else train_and_evaluate(task, flags)))
