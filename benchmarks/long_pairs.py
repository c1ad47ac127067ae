"""Train a tiny Llama on one pair of long texts, to show how time and memory grow. Linux only.

python benchmarks/long_pairs.py [--lengths 4000 8000 16000]
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import transformers
from cpu_suite.child import measure
from cpu_suite.task import Task
from cpu_suite.workloads import SMOLLM

WORDS = (" the", " of", " and", " to", " in", " is", " that", " it")
"""Words that are one token each."""


def save_tiny_model(folder: Path, context: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_pair(length: int) -> dict[str, str]:
    """Return a pair of texts whose first half is the prompt, with room for the terminator."""
    rng, reply = random.Random(0), length - length // 2 - 1
    sizes = {"prompt": length // 2, "chosen": reply, "rejected": reply}
    return {part: "".join(rng.choices(WORDS, k=size)) for part, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4000, 8000, 16000])
    lengths = parser.parse_args().lengths
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder), max(lengths))
        print("tokens in each text | seconds a step | peak GiB", "--- | --- | ---", sep="\n")
        for length in lengths:
            (path := Path(folder, "pair.jsonl")).write_text(json.dumps(random_pair(length)) + "\n")
            task = Task("train", "hh", folder, str(path), repeats=2, max_length=length)
            result = measure("ours", task)
            seconds = statistics.median(result.seconds)
            print(f"{length:,} | {seconds:.1f} | {result.peak_bytes / 2**30:.2f}", flush=True)


if __name__ == "__main__":
    main()
