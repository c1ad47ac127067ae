"""Run jaxrm's side of the stage `judge`: from Python, as a command, behind the server, in training.

Every side reads the same records, which are random words of one token each.
"""

import functools
import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optax
import transformers
from local_runs.processes import free_port

import jaxrm
from gpu_suite import workloads
from gpu_suite.figures import Figures, timed
from gpu_suite.ours import command
from gpu_suite.workloads import Workload

RUBRIC = "8 responses, 16 criteria"
SIZES = {
    RUBRIC: (500, 8, 200, 16),
    "one question on a short text": (20, 1, 20, 1),
    "200 questions on a long text": (3000, 1, 500, 200),
}
"""The tokens of the prompt, the number of responses, their tokens, and the number of criteria."""
CRITERION_TOKENS = 25


def _records(work: Workload, tokenizer: Any) -> dict[str, dict[str, Any]]:
    """Return a record of each size. Each criterion has a label for each response."""
    spelt = (tokenizer.decode([token]).strip() for token in range(10, min(len(tokenizer), 5000)))
    words = [w for w in spelt if w.isalnum() and len(tokenizer.tokenize(f" {w}")) == 1]
    rng = np.random.default_rng(0)

    def text(tokens: int) -> str:
        return " ".join(rng.choice(words, work.scaled(tokens)))

    return {
        name: {
            "prompt": text(prompt),
            "responses": [text(response) for _ in range(count)],
            "rubric": [
                {"criterion": text(CRITERION_TOKENS), "label": rng.integers(0, 2, count).tolist()}
                for _ in range(criteria)
            ],
        }
        for name, (prompt, count, response, criteria) in SIZES.items()
    }


def _inputs(work: Workload) -> tuple[dict[str, dict[str, Any]], tuple[str, str], list[int]]:
    """Return the records, the words for no and yes, and their ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    words = ("No", "Yes") if tokenizer.chat_template else ("3", "4")  # A random model has numbers.
    return _records(work, tokenizer), words, tokenizer.convert_tokens_to_ids(list(words))


def in_python(work: Workload) -> Iterator[Figures]:
    """Time `Scorer.score`, from text to probabilities, and leave the token ids for the peers."""
    records, words, labels = _inputs(work)
    scorer, left = jaxrm.Scorer(work.model, verdict_tokens=words), {}
    for name, record in records.items():
        (line,) = scorer.score([record], ids=True)
        left[name] = line["input_ids"]
        seconds = timed(functools.partial(scorer.score, [record]), repeats=2, warm_ups=0)
        first = {"probabilities": line["criteria"][0][: workloads.CHECKED_QUESTIONS]}
        yield _figures("jaxrm", name, record, seconds) | {"results": first}
    targets = [criterion["label"][0] for criterion in records[RUBRIC]["rubric"]]
    work.leave({"texts": left, "labels": labels, "trained": left[RUBRIC][0], "targets": targets})


def _figures(side: str, what: str, record: dict[str, Any], seconds: list[float]) -> Figures:
    questions = len(record["responses"]) * len(record["rubric"])
    return {"side": side, "what": what, "seconds": seconds, "work": questions, "unit": "questions"}


def as_command(work: Workload) -> Iterator[Figures]:
    """Time all of `jaxrm score`, with the programs that `in_python` has left in the cache."""
    records, words, _ = _inputs(work)
    path = Path(work.scratch, "record.jsonl")
    for name, record in records.items():
        path.write_text(json.dumps(record))
        argv = [
            sys.executable,
            "-m",
            "jaxrm",
            "score",
            work.model,
            path,
            "--verdict-tokens",
            *words,
        ]
        run = functools.partial(subprocess.run, argv, check=True, capture_output=True)
        yield _figures("jaxrm score", name, record, timed(run, repeats=1, warm_ups=0))


def served(work: Workload) -> Iterator[Figures]:
    records, words, _ = _inputs(work)
    port = free_port()

    def ask(path: str, body: Any = None) -> int:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        if (status := connection.getresponse().status) != 200 and body:
            raise RuntimeError(f"The server answered {status}.")
        return status

    with command(work, "serve", work.model, f"--port={port}", "--verdict-tokens", *words) as wait:
        wait(lambda: ask("/health") == 200)
        for name, record in records.items():
            seconds = timed(functools.partial(ask, "/score", record), repeats=1, warm_ups=0)
            yield _figures("jaxrm serve", name, record, seconds)


def training(work: Workload) -> Iterator[Figures]:
    """Time a step with LoRA on the rubric's record. The peer checks its first response's loss."""
    records, words, _ = _inputs(work)
    record = records[RUBRIC]
    model = jaxrm.load_model(work.model, tune="lora", verdict_tokens=words)
    trainer = jaxrm.Trainer(model, "judge", optax.adamw(workloads.LR), data={"max_length": 4096})
    rubric = [criterion | {"label": criterion["label"][:1]} for criterion in record["rubric"]]
    first = record | {"responses": record["responses"][:1], "rubric": rubric}
    results = {"loss": trainer.evaluate([first])["loss"]}
    tokens = trainer.step([record])["tokens"]
    seconds = timed(functools.partial(trainer.step, [record]), repeats=1, warm_ups=0)
    yield _figures("jaxrm", "a step", record, seconds) | {"results": results, "computed": tokens}
