"""Run the whole loop on the Game of 24: train a generator, label, train a verifier and search.

python benchmarks/game24.py [--folder runs/game24] [--split dev] [--prepare] [--quick]

The script runs the commands of docs/game24.md, each of which resumes. Nothing trains on the puzzles
of `dev` or `test`. Choose settings on `dev`, in a separate folder. Making the random weights needs
torch.
"""

import argparse
import json
import random
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import game24_rules as rules

from jaxrm.solving.summary import SearchMetrics, describe

HELD_OUT = {"dev": 100, "test": 200}
WALKS = 128_000
TUTORIAL = Path(__file__).parents[1] / "docs" / "game24.md"


def write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def make_data(folder: Path, walks: int, most: int | None) -> None:
    """Write the puzzles and games. Half the games aim at 24, so the generator wins only some."""
    rng, rest = random.Random(0), rules.puzzles()
    rng.shuffle(rest)
    splits = {name: [rest.pop() for _ in range(count)] for name, count in HELD_OUT.items()}
    for name, own in (splits | {"train": rest}).items():
        write(folder / f"{name}.jsonl", ({"question": rules.spelt(p)} for p in own[:most]))
    drawn = ((rng.choice(rest), number % 2 == 0) for number in range(walks))
    write(
        folder / "walks.jsonl",
        ({"question": rules.spelt(p), "response": rules.walk(p, rng, aim)} for p, aim in drawn),
    )


def make_model(folder: Path) -> None:
    """Write a random Llama of 0.9M weights, with one token for each number."""
    import tokenizers
    import torch
    import transformers
    from tokenizers import Regex, decoders

    words = ["<unk>", "</s>", *"\n+-*/=:", *map(str, range(rules.LARGEST + 1))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
    core.decoder = decoders.Replace(Regex(r"^(?=\S)"), " ")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="</s>"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def stages(split: str, quick: bool) -> list[list[str]]:
    """Return the tutorial's commands, so that the page and the benchmark cannot differ."""
    lines = TUTORIAL.read_text().replace("\\\n", "").replace("test.jsonl", f"{split}.jsonl")
    commands = [shlex.split(line) for line in lines.splitlines() if line.startswith("jaxrm ")]
    return [argv + ["--train.max_steps", "2"] * (quick and argv[1] == "train") for argv in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/game24"))
    parser.add_argument("--split", choices=HELD_OUT, default="test")
    parser.add_argument("--prepare", action="store_true", help="only make what the commands read")
    parser.add_argument("--quick", action="store_true", help="only show that every stage runs")
    options = parser.parse_args()
    folder, seconds, began = options.folder, {}, time.perf_counter()
    if not (folder / "random" / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(rules.__file__, folder / "rules.py")
        make_data(folder, *((256, 4) if options.quick else (WALKS, None)))
        make_model(folder / "random")
    if options.prepare:
        return
    seconds["data"] = round(time.perf_counter() - began)
    for argv in stages(options.split, options.quick):
        print(f"$ {shlex.join(argv)}", file=sys.stderr, flush=True)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", *argv], cwd=folder, check=True, stdout=sys.stderr)
        seconds[argv[argv.index("--output") + 1]] = round(time.perf_counter() - began)
    for name in ("greedy", "search", "qlora"):
        lines = (folder / f"{name}.jsonl").read_text().splitlines()
        figures = SearchMetrics()
        figures.add([json.loads(line) for line in lines])
        for row in figures.rows():
            print(f"{name}.jsonl: {describe(row)}")
    print(f"{sum(seconds.values())} seconds: {json.dumps(seconds)}")


if __name__ == "__main__":
    main()
