"""Train a document encoder, and evaluate it with the right document, a wrong one and none.

    python benchmarks/documents.py made-up    # the answer appears only in the document
    python benchmarks/documents.py nq         # Natural Questions, with short answers

The encoder is all-MiniLM-L6-v2, and the LM is SmolLM2-135M-Instruct. Any further argument is a flag
of `jaxrm train`. To choose settings, run `nq --split valid` with a new `--output` for each trial. A
finished run is evaluated, and not trained again.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate

Records = list[dict[str, Any]]

NQ = Path(__file__).resolve().parents[2] / "shared" / "data" / "nq"
VALID = 300
SETTINGS = """--config encoder_llama --model.name HuggingFaceTB/SmolLM2-135M-Instruct
    --model.encoder sentence-transformers/all-MiniLM-L6-v2 --data.form short
    --objective.plain_epochs 0 --train.epochs 1 --train.batch_size 16
"""
TASKS = {
    "made-up": "--optim.lr 1e-2 --optim.encoder_lr_share 0.02",
    "nq": "--optim.lr 3e-2 --optim.encoder_lr_share 0.01 --data.max_document_length 128 "
    f"--model.document_layers {' '.join(map(str, range(16, 30)))}",
}
COLOURS = ("red", "blue", "green", "yellow", "black", "white", "pink", "brown")
THINGS = ("kite", "door", "boat", "scarf", "bicycle", "lamp", "chair", "kettle", "tent", "drum")
PLACES = ("attic", "garden", "shed", "cellar", "kitchen", "hall", "barn", "harbour", "market")


def made_up(count: int, things: tuple[str, ...], seed: int) -> Records:
    """Return records that each give an object a random colour, which the question cannot reveal."""
    draw = random.Random(seed).choice
    return [
        {
            "question": "What colour?",
            "answer": colour,
            "document": f"The {draw(things)} in the {draw(PLACES)} is {colour}.",
        }
        for colour in (draw(COLOURS) for _ in range(count))
    ]


def natural_questions(split: str) -> tuple[Records, Records]:
    """Return the training records and `split`. `valid` is held out from the training file's end."""
    train, test = (
        [json.loads(line) for line in (NQ / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    return train[:-VALID], train[-VALID:] if split == "valid" else test


def with_the_passage_in_the_prompt(config: jaxrm.Config, records: Records) -> dict[str, float]:
    """Return the plain LM's loss in `transformers`, with and without the passage in its prompt."""
    import torch
    import transformers

    lm = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    tokenizer, cutter = map(
        transformers.AutoTokenizer.from_pretrained, (config.model.name, config.model.encoder)
    )

    def cut(passage: str) -> str:
        kept = cutter(passage, truncation=True, max_length=config.data.max_document_length)
        return passage[: kept.token_to_chars(len(kept.input_ids) - 2).end]

    @torch.no_grad()
    def losses(before: str, record: dict[str, Any]) -> Any:
        asked = tokenizer.encode(f"{before}Question: {record['question']}\nAnswer:")
        answer = tokenizer.encode(f" {record['short_answers'][0]}{tokenizer.eos_token}")
        logits = lm(torch.tensor([asked + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")

    plain = torch.cat([losses("", record) for record in records])
    given = torch.cat([losses(cut(record["document"][0]) + "\n", record) for record in records])
    return {"plain_lm/loss": plain.mean().item(), "in_the_prompt/loss": given.mean().item()}


def train_and_evaluate(task: str, split: str, flags: list[str]) -> dict[str, Any]:
    if task == "nq":
        train, held_out = natural_questions(split)
    else:
        train, held_out = made_up(1600, THINGS[:7], 0), made_up(96, THINGS[7:], 1)
    argv = [*SETTINGS.split(), *TASKS[task].split(), f"--output=runs/documents_{task}", *flags]
    config = parse_config(argv, "documents.py").override({"data.train": train})
    began = time.perf_counter()
    summary = jaxrm.train(config, lambda line, _: print(json.dumps(line), file=sys.stderr))
    figures = evaluate(InferenceEngine(summary["export"]), held_out)
    if task == "nq":
        figures |= with_the_passage_in_the_prompt(config, held_out)
    return figures | {"seconds": round(time.perf_counter() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    options, flags = parser.parse_known_args()
    print(json.dumps(train_and_evaluate(options.task, options.split, flags)))


if __name__ == "__main__":
    main()
