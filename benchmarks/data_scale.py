"""Times data preparation on generated pairs. Linux only.

python benchmarks/data_scale.py --pairs 100000 1000000
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from jaxrm.data.config import DataConfig
from jaxrm.data.order import Order
from jaxrm.data.prepare import load_splits
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings

VOCABULARY = """the of and to in is that it for on with as by at from this which or an be are was
not but model reward answer question step number value first second because therefore total each"""
WORDS = VOCABULARY.split()
BATCH_SIZE = 256


def write_pairs(path: Path, count: int) -> None:
    """Each prompt has about two pairs, which stand far apart in the file."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt = random.Random(rng.randrange(count // 2)).choices(WORDS, k=24)
            chosen, rejected = (rng.choices(WORDS, k=rng.randint(8, 24)) for _ in range(2))
            parts = {"prompt": [*prompt, ""], "chosen": chosen, "rejected": rejected}
            print(json.dumps({name: " ".join(words) for name, words in parts.items()}), file=file)


class PeakMemory(threading.Thread):
    """The most resident memory that is not mapped from a file."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0
        self.start()

    def run(self) -> None:
        process = psutil.Process()
        while True:
            memory = process.memory_info()
            self.bytes = max(self.bytes, memory.rss - memory.shared)
            time.sleep(0.02)


def start(config: DataConfig, tokenizer: str, epoch: int) -> dict[str, float]:
    """What a run does before it trains on a step in the middle of this epoch."""
    import transformers

    tokenization = Tokenization(
        transformers.AutoTokenizer.from_pretrained(tokenizer),
        TokenizationSettings.from_config(config),
    )
    peak = PeakMemory()
    began, cpu_began = time.perf_counter(), time.process_time()
    examples = load_splits(config, tokenization, kinds=["preference"], seed=0).train
    loaded, cpu_loaded = time.perf_counter(), time.process_time()
    order = Order(examples, batch_size=BATCH_SIZE, seed=0, share_prefixes=True, max_group=8)
    step = epoch * order.steps_per_epoch + (order.steps_per_epoch // 2 if epoch else 0)
    batch = [examples[i] for i in order.indices(step)]
    assert len(batch) == BATCH_SIZE
    return {
        "step": step,
        "load_s": round(loaded - began, 2),
        "load_cpu_s": round(cpu_loaded - cpu_began, 2),
        "first_batch_s": round(time.perf_counter() - loaded, 2),
        "peak_gib": round(peak.bytes / 2**30, 2),
        "tree_tokens": int(examples.tree_sizes.sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for count in arguments.pairs:
        with tempfile.TemporaryDirectory() as folder:
            write_pairs(path := Path(folder) / "pairs.jsonl", count)
            config = DataConfig(train=str(path), cache_dir=folder)
            for case, epoch in (("first start", 0), ("second start", 0), ("late resume", 100)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result = process.submit(start, config, arguments.model, epoch).result()
                print(json.dumps({"pairs": count, "case": case, **result}), flush=True)


if __name__ == "__main__":
    main()
