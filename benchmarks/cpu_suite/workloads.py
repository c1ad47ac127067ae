"""Choose a few records that cost each side as much per record as the whole data set does."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from cpu_suite import ours
from cpu_suite.task import BATCH_SIZES, Data, Task
from jaxrm.forest.trees import merge
from jaxrm.parallel import runtime
from jaxrm.training.job import TrainingJob

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
FILES: dict[Data, Path] = {"hh": DATA / "hh/train.jsonl", "value": DATA / "value/train_en.json"}
EPOCHS = 20
"""The number of shuffles from which the candidate batches and the means are taken."""
SCORED_PROMPTS: dict[Data, int] = {"hh": 20, "value": 8}

Indices = Sequence[int]


def save_classifier(name: str, folder: Path) -> str:
    """Save a pretrained model with a random head, from which both sides start."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # `transformers` scores the last token that is not padding, so no text may end in that one.
    tokenizer.pad_token = next(
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content != tokenizer.eos_token
    )
    classifier = transformers.AutoModelForSequenceClassification
    settings = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    model = classifier.from_pretrained(name, dtype=torch.float32, **settings)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plan(data: Data, model: str, folder: Path, records: list[dict] | None = None) -> TrainingJob:
    """Return jaxrm's job on the whole data set, or on `records`, without loading weights."""
    task = Task("train", data, model, str(FILES[data]), None, str(folder))
    config = ours.configure(task).override({"data.train": records or task.records})
    return TrainingJob(config, runtime.start("fsdp=1", cpu_devices=1))


class Workloads:
    """This class chooses records to time, and prints how they compare with the data set."""

    def __init__(self, data: Data, model: str, folder: Path) -> None:
        self.data, self.batch_size = data, BATCH_SIZES[data]
        self.records = [json.loads(line) for line in FILES[data].read_text().splitlines()]
        self.job = plan(data, model, folder)
        self.examples = list(self.job.splits.train)
        self.lengths = np.array([[len(text.ids) for text in e.texts] for e in self.examples])

    def typical_batch(self) -> list[dict]:
        """Return one of jaxrm's batches that the peer pads as much as it pads its own."""
        order, rng = self.job.order, np.random.default_rng(0)
        own = [order.indices(step) for step in range(EPOCHS * order.steps_per_epoch)]
        own = [batch for batch in own if len(batch) == self.batch_size]
        shuffled = [rng.permutation(len(self.records))[: self.batch_size] for _ in own]
        costs = {
            "text tokens": [self._text(batch) for batch in own],
            "padded tokens": [self._padded(batch) for batch in own],
            "tree tokens": [self._tree(batch) for batch in own],
        }
        means = {name: np.mean(values) for name, values in costs.items()}
        means["padded tokens"] = np.mean([self._padded(batch) for batch in shuffled])
        return self._nearest("batch", own, costs, means)

    def length_grouped_batch(self) -> list[dict]:
        """Return a typical batch of `transformers`' length-grouped sampler."""
        lengths, size = self.lengths.max(1).tolist(), self.batch_size
        shuffle = functools.partial(
            get_length_grouped_indices, lengths, size, generator=torch.Generator().manual_seed(0)
        )
        epochs = [shuffle() for _ in range(EPOCHS)]
        batches = [e[i : i + size] for e in epochs for i in range(0, len(e) - size + 1, size)]
        costs = {"padded tokens": [self._padded(batch) for batch in batches]}
        means = {name: np.mean(values) for name, values in costs.items()}
        return self._nearest("length-grouped batch", batches, costs, means)

    def scoring_sample(self) -> list[dict]:
        """Return all the records of a few prompts."""
        by_prompt = defaultdict(list)
        for i, record in enumerate(self.records):
            by_prompt[record.get("prompt") or record["prompt_answer"].split("\nSolution:")[0]] += [
                i
            ]
        groups, rng = list(by_prompt.values()), np.random.default_rng(0)
        draws = (rng.permutation(len(groups))[: SCORED_PROMPTS[self.data]] for _ in range(200))
        samples = [[i for group in draw for i in groups[group]] for draw in draws]
        costs = {
            "records": [len(sample) for sample in samples],
            "text tokens": [self._text(sample) for sample in samples],
            "tree tokens": [self._tree(sample) for sample in samples],
        }
        means = {name: np.mean(values) for name, values in costs.items()}
        return self._nearest("scoring sample", samples, costs, means)

    def _text(self, batch: Indices) -> int:
        return int(self.lengths[batch].sum())

    def _padded(self, batch: Indices) -> int:
        return int(self.lengths[batch].max() * self.lengths[batch].size)

    def _tree(self, batch: Indices) -> int:
        return len(merge([text.ids for i in batch for text in self.examples[i].texts]).ids)

    def _nearest(
        self, title: str, candidates: Sequence[Indices], costs: dict[str, list[int]], means: dict
    ) -> list[dict]:
        errors = [np.abs(np.log(np.array(costs[name]) / means[name])) for name in costs]
        best = int(np.max(errors, axis=0).argmin())
        parts = (f"{costs[name][best]:,} {name} (mean {means[name]:,.0f})" for name in costs)
        print(f"The {self.data} {title} has {', '.join(parts)}.")
        return [self.records[i] for i in candidates[best]]
