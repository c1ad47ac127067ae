"""Run a network over a mesh, without gradients."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.data.example import NO_INTS, Floats, Ints
from jaxrm.data.prefixes import common_length
from jaxrm.forest.batch import Batch
from jaxrm.forest.packing import Packing, read_capacities
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape
from jaxrm.models.network import Network, Outputs
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import bind, param_specs_of
from jaxrm.parallel.placement import abstract_all
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import BATCH_AXES, TOKEN_AXES, MeshShape, own_data_shards

Weights = Mapping[str, jax.Array]
ROWS = P(BATCH_AXES)
"""How a batch's arrays are split. They are small, so each device that shares a row has it all."""
_BATCHES_AT_ONCE = 16
_MOST_COPIES = 64
"""The host holds each of a judge's texts whole, so a shared token counts once in so many copies."""
SPLIT_READS = 256
"""The shortest list of reads in a row that devices share. Every device gets all their scores."""
UNROLLED_READS = 1024
"""The shortest list of reads for unrolled layers, whose last MLP is computed only at the reads."""


@dataclasses.dataclass(frozen=True)
class Result:
    """An example's results. Each list has an entry for each text, or is empty if not asked for."""

    scores: list[Floats]
    """Each text's scores, with the shape [reads, outputs]."""
    token_losses: list[Floats]
    predictions: list[Ints]


class ShardedForward:
    """A network's forward pass, compiled for a mesh and for the shapes of its micro-batches."""

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        execution: Execution,
        shapes: Sequence[BatchShape],
        share: bool = True,
    ) -> None:
        self.network, self.mesh, self.execution = network, mesh, execution
        self.shapes, self.share = shapes, share
        shape = MeshShape.of(mesh)
        shape.check_cp(network.decoder.spec.tp_sizes)
        self.shards, self.fewest_reads = shape.data_shards, UNROLLED_READS * execution.unrolled
        if shape.size(*TOKEN_AXES) > 1:
            self.fewest_reads = SPLIT_READS
        self.specs = {
            name: param_spec.partition_spec for name, param_spec in param_specs_of(network).items()
        }
        self.compute = self.compile(self._on_device, (self.specs, ROWS), P(), forward_only=True)
        """The program from weights and a batch to its `Outputs`, whole in every process."""

    @functools.cached_property
    def own_shards(self) -> list[int]:
        return own_data_shards(self.mesh)

    def compile(self, body: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
        return program(body, self.mesh, inputs, outputs, self.execution.dtype, **options)

    def _on_device(self, weights: Weights, batch: Batch) -> Outputs:
        scanned = dataclasses.replace(self.execution, unrolled=False)  # It has nothing to stack.
        outputs = bind(self.network, weights)(batch, scanned)._replace(expert_load=None)
        return jax.tree.map(lambda a: lax.all_gather(a, BATCH_AXES, tiled=True), outputs)

    def pack(self, items: Sequence[Readouts]) -> Packing:
        return Packing(items, self.shapes, self.shards, self.share, self.fewest_reads)

    def every_kind_of_packing(self, sample: Readouts) -> Iterator[Packing]:
        """Yield a packing for each program that `compute` may need for texts like `sample`."""
        for shape in self.shapes:
            items = [sample]
            if sample.reads:
                rooms = read_capacities(shape.length, self.fewest_reads)
                items = [dataclasses.replace(sample, reads=(np.zeros(n, np.int32),)) for n in rooms]
            for item in items:
                yield Packing([item], [shape], self.shards, fewest_reads=self.fewest_reads)

    def abstract(self, rows: Batch) -> Batch:
        """Return the shapes and types that `send` would give, from one data shard's rows.

        The result is hashable. Batches for which it is equal run the same compiled program.
        """
        sharding = NamedSharding(self.mesh, ROWS)

        def over_mesh(own: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (len(own) * self.shards, *own.shape[1:])
            return jax.ShapeDtypeStruct(shape, own.dtype, sharding=sharding)

        return jax.tree.map(over_mesh, rows)

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """Lower `compute` for an `abstract` batch. Once that is compiled, calls reuse it."""
        return self.compute.lower(abstract_all(param_specs_of(self.network), self.mesh), batch)

    def send(self, rows: Any) -> Any:
        """Return a tree of this process's rows as arrays over the whole mesh."""
        sharding = NamedSharding(self.mesh, ROWS)

        def send_one(local: np.ndarray) -> jax.Array:
            shape = (len(local) // len(self.own_shards) * self.shards, *local.shape[1:])
            return jax.make_array_from_process_local_data(sharding, local, shape)

        return jax.tree.map(send_one, rows)

    def launch(self, weights: Weights, rows: Batch) -> Any:
        """Send this process's rows and start to compute them. Their `Outputs` are not awaited."""
        return self.compute(weights, self.send(rows))

    def packings(self, items: Iterable[Readouts]) -> Iterator[Packing]:
        """Pack `items` as `run` does, several micro-batches at a time."""
        limit = _BATCHES_AT_ONCE * self.shapes[0].tokens * self.shards
        # A causal LM predicts the tokens of some records, and answers the questions of others.
        alike = itertools.groupby(items, lambda item: item.options is None)
        return (self.pack(chunk) for _, group in alike for chunk in _chunks(group, limit))

    def run(self, weights: Weights, items: Iterable[Readouts]) -> Iterator[Result]:
        """Yield the results in the order of `items`. Only nearby items share tokens."""
        for packing in self.packings(items):
            pending = [
                self.launch(weights, packing.fill(b, self.own_shards))
                for b in range(len(packing.batches))
            ]
            outputs = jax.device_get(pending)
            yield from (_result(packing, i, outputs) for i in range(len(packing.items)))


def _chunks(items: Iterable[Readouts], limit: int) -> Iterator[list[Readouts]]:
    """Group items by about `limit` tokens. A judge's prompt stays with all its responses."""
    chunk: list[Readouts] = []
    tokens, previous = 0, NO_INTS
    for item in items:
        stays = item.options and chunk and item.example.prompt_key == chunk[-1].example.prompt_key
        if tokens >= (2 * limit if stays else limit):
            yield chunk
            chunk, tokens = [], 0
        chunk.append(item)
        for ids in (text.ids for text in item.texts):
            shared = common_length(previous, ids) if item.options else 0
            tokens += len(ids) - shared + shared // _MOST_COPIES
            previous = ids
    if chunk:
        yield chunk


def _result(packing: Packing, i: int, outputs: Sequence[Any]) -> Result:
    result = Result([], [], [])
    options = packing.items[i].options
    for text in range(len(packing.items[i].texts)):
        place = packing.places[i, text]
        scores, losses, predictions, *_ = outputs[place.batch]
        width = len(options[text]) if options else None
        # Copies, so that a kept result does not keep its whole micro-batch.
        if scores is not None:
            result.scores.append(scores[place.row, place.reads, :width].copy())
        if losses is not None:
            result.token_losses.append(losses[place.row, place.targets].copy())
            result.predictions.append(predictions[place.row, place.targets].copy())
    return result
