"""A trained model on a mesh: what the scorer, the evaluation, the report and the server share."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxrm.data.config import DataConfig
from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import prefix_order
from jaxrm.data.prepare import load_examples
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape
from jaxrm.inference import sizes
from jaxrm.inference.lines import Lines, Reduce
from jaxrm.inference.loading import Quantize, open_trained
from jaxrm.inference.memory import scoring_mesh
from jaxrm.inference.paths import agreed_attention, checked_attention
from jaxrm.models.forward import Result, ShardedForward, Weights
from jaxrm.nn.stack import Execution
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all
from jaxrm.parallel.sharding import AUTO, MeshShape

Attention = Literal["auto", "portable", "pallas"] | None

WINDOW = 8192
"""How many examples of a source are sorted together for their common starts, and held at once."""


class InferenceEngine:
    """Making one loads no weights, so that a mistake in the data is reported without a wait."""

    def __init__(
        self,
        model: str | Path,
        *,
        mesh: str = AUTO,
        cpu_devices: int | None = None,
        dtype: str = "auto",
        max_length: int | None = None,
        base: str | None = None,
        quantize: Quantize = None,
        attention: Attention = None,
    ) -> None:
        """`attention` is as `--model.attention`. By default a checkpoint keeps its run's."""
        if attention not in (None, "auto", "portable", "pallas"):
            raise UserError(f"attention should be auto, portable or pallas, not {attention!r}.")
        if dtype not in ("auto", "float32", "bfloat16", "float16"):
            raise UserError(f"dtype should be auto, float32, bfloat16 or float16, not {dtype!r}.")
        self.name, self.mesh = str(model), runtime.start(mesh, cpu_devices)
        self._hardware = runtime.Hardware.of(self.mesh)
        self._dtype = self._hardware.compute_type(dtype)
        self.trained = open_trained(model, max_length, base=base, quantize=quantize)
        self.tokenization = self.trained.tokenization
        self.model = self.trained.model.for_inference(self._dtype, MeshShape.of(self.mesh).tp)
        if attention:
            self.model.config = dataclasses.replace(self.model.config, attention=attention)
        self._executions: dict[int, Execution] = {}
        self._forwards: dict[tuple[Execution, tuple[BatchShape, ...]], ShardedForward] = {}
        self._weights: Weights | None = None
        if mesh == AUTO:
            shape = scoring_mesh(self.model, self.mesh.size, self._hardware, self._dtype)
            self.mesh = shape.build(list(self.mesh.devices.flat))

    @property
    def has_head(self) -> bool:
        return self.model.head is not None

    def require_scores(self) -> None:
        """A language model scores by log-probability only if it was tuned here, on purpose."""
        if self.model.extension:
            raise UserError(f"{self.name} is a document encoder: use `jaxrm generate` or `eval`.")
        if not self.has_head and not self.trained.objective:
            raise UserError(
                f"{self.name} is a causal LM with no head to score with. Train one first."
            )

    def read(self, records: Any, *, scoring: bool, **options: Any) -> ExampleSet:
        """Tokenize records. `options` are fields of `DataConfig`, such as `layout`."""
        kinds = options.pop("kinds", None)
        config = DataConfig(**options)
        examples = load_examples(
            records, self.tokenization, config=config, kinds=kinds, scoring=scoring
        )
        self.model.spec.check_tokens(examples.longest_text, examples.max_id)
        return examples

    def forward(
        self, longest: int, fractions: tuple[float, ...] = sizes.REQUEST_FRACTIONS, usual: int = 0
    ) -> ShardedForward:
        """For texts of up to `longest` tokens. Lengths come in a few classes, compiled once.

        `usual` is the data's `sizes.short_example`, if that is known.
        """
        on_cpu = self._hardware.platform == "cpu"
        most = sizes.most_tokens(self.model, self._hardware)
        row = _row_class(max(longest, most if on_cpu else sizes.SHORTEST_FUSED_ROW))
        if row not in self._executions:
            own = checked_attention(self.model, self.mesh, self._hardware, self._dtype, row)
            self._executions[row] = agreed_attention(own)
        execution = self._executions[row]
        demand = sizes.Demand(row, row, most, usual and min(_row_class(usual), row))
        found = tuple(sizes.shapes_for(execution, max(most, row), demand, fractions, most))
        if (execution, found) not in self._forwards:
            forward = ShardedForward(self.model.network, self.mesh, execution, found)
            self._forwards[execution, found] = forward
        return self._forwards[execution, found]

    def forward_for(self, examples: ExampleSet) -> ShardedForward:
        return self.forward(examples.longest_text, usual=sizes.short_example(examples.tree_sizes))

    @property
    def weights(self) -> Weights:
        if self._weights is None:
            self._weights = place_all(self.model.slots, self.trained.readers, self.mesh)
        return self._weights

    def run(
        self, examples: ExampleSet, readouts: Callable[[Example], Readouts]
    ) -> Iterator[tuple[Readouts, Result]]:
        """Each example's read-outs and results, in the source's order."""
        forward, places = self.forward_for(examples), np.argsort(prefix_order(examples))
        for start in range(0, len(examples), WINDOW):
            order = np.argsort(places[start : start + WINDOW])
            items = [readouts(examples[start + i]) for i in order]
            done = list(zip(items, forward.run(self.weights, items), strict=True))
            yield from (done[i] for i in np.argsort(order))

    def lines(self, *, ids: bool = False, reduce: Reduce = "min") -> Lines:
        self.require_scores()
        return Lines(self.has_head, self.trained.rates_steps, reduce, ids)

    def score(self, examples: ExampleSet, lines: Lines) -> Iterator[dict[str, Any]]:
        """A line for each record, in order, as soon as its window is done."""
        scored = ((item.example, result) for item, result in self.run(examples, lines.readouts))
        for number, record in itertools.groupby(scored, lambda pair: pair[0].record):
            yield lines.of_record(list(record), examples.layout_of(number))


def _row_class(length: int) -> int:
    """The next power of two, or three quarters of it: 1,024, 1,536, 2,048, 3,072 and so on."""
    power = 1 << (length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power
