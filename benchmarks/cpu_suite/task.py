"""Define a side's task and its answer, both of which pass between processes as JSON."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

Data = Literal["hh", "value"]

RECIPES: dict[Data, str] = {"hh": "rm_llama", "value": "vm_mistral"}
BATCH_SIZES: dict[Data, int] = {"hh": 8, "value": 24}
LEARNING_RATE = 1e-6


@dataclasses.dataclass(frozen=True)
class Task:
    action: Literal["train", "score"]
    data: Data
    model: str
    records: str
    repeats: int | None
    """The number of timed passes. None trains for one epoch and saves the model."""
    folder: str = ""
    """An empty folder for the side's files and caches."""
    max_length: int = 2048
    """The most tokens in a text. No text of either data set is longer."""
    share: bool = True
    """Whether jaxrm groups the examples that share a prefix."""
    micro_batch: int | None = None
    """The records in one forward pass of the peer. By default, the whole batch."""
    checkpointing: bool = False
    """Whether the peer uses gradient checkpointing."""

    def read(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.records).read_text().splitlines()]


@dataclasses.dataclass(frozen=True)
class Answer:
    seconds: list[float]
    """The time of each timed pass."""
    values: list[float]
    """Each step's loss, or each text's score."""
    passes: int
    """The number of passes, including the warm-up."""
    ended: float = dataclasses.field(default_factory=time.time)
    """The time at which the last pass ended."""


def serve(train: Callable[[Task], Answer], score: Callable[[Task], Answer]) -> None:
    """Do the task on the command line, and leave the answer in its folder."""
    task = Task(**json.loads(sys.argv[1]))
    answer = (train if task.action == "train" else score)(task)
    Path(task.folder, "answer.json").write_text(json.dumps(dataclasses.asdict(answer)))


def time_passes(one_pass: Callable[[], list[float]], task: Task, warm_up: bool) -> Answer:
    seconds = []
    for _ in range((task.repeats or 1) + warm_up):
        start = time.perf_counter()
        values = one_pass()
        seconds.append(time.perf_counter() - start)
    return Answer(seconds[warm_up:], values, len(seconds))
