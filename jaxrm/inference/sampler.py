"""Continue token sequences, greedily or by seeded sampling, on any mesh."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt32

from jaxrm.data.example import Ints
from jaxrm.errors import UserError
from jaxrm.forest.batch import SideInputs
from jaxrm.forest.rows import ROW_MULTIPLE, round_up
from jaxrm.models.context import Context
from jaxrm.models.forward import ROWS, ShardedForward, Weights
from jaxrm.models.network import Network
from jaxrm.nn.weight import bind
from jaxrm.parallel.sharding import DATA_AXES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 64
    """The most tokens to add to a prompt."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens whose probabilities add up to this."""
    seed: int = 0
    """With a prompt's number it fixes the draws, whatever the batch and the mesh."""
    batch_size: int = 16
    """Prompts that are continued at once, over all devices."""

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.batch_size) < 1:
            raise UserError("--max-new-tokens and --batch-size must be at least 1.")
        if not (self.temperature >= 0 and self.seed >= 0 and 0 < self.top_p <= 1):
            raise UserError("--temperature and --seed must be at least 0, and --top-p in (0, 1].")


class Prompt(NamedTuple):
    ids: Ints
    side_input: Ints | None = None
    """Padded to one length for all prompts, as in `Readouts`."""


class _Rows(NamedTuple):
    ids: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]
    keys: UInt32[Array, "rows 2"]
    side_inputs: SideInputs | None


class Sampler:
    def __init__(
        self, forward: ShardedForward, weights: Weights, stops: Collection[int], sampling: Sampling
    ) -> None:
        self._forward, self._weights = forward, weights
        self._stops, self._sampling = sorted(stops), sampling
        self._generate = forward.compile(self._on_device, (forward.specs, ROWS), P())

    def generate(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The new tokens of each prompt, up to and with its first stop token."""
        rows = round_up(min(self._sampling.batch_size, len(prompts)), self._forward.shards)
        order = sorted(range(len(prompts)), key=lambda i: len(prompts[i].ids))
        results: list[list[int]] = [[] for _ in prompts]
        for start in range(0, len(order), rows):
            chosen = order[start : start + rows]
            batch = self._own_rows(prompts, chosen + chosen[-1:] * (rows - len(chosen)))
            tokens = np.asarray(self._generate(self._weights, self._forward.send(batch)))
            for i, row in zip(chosen, tokens, strict=False):
                results[i] = row[row >= 0].tolist()
        return results

    def _own_rows(self, prompts: Sequence[Prompt], chosen: list[int]) -> Any:
        length = round_up(max(len(prompts[i].ids) for i in chosen), ROW_MULTIPLE)
        own = np.reshape(chosen, (self._forward.shards, -1))[self._forward.own_shards].ravel()

        def row(i: int) -> tuple[Any, ...]:
            ids, side = prompts[i]
            key = np.random.SeedSequence([self._sampling.seed, i]).generate_state(2)
            padded = np.pad(ids, (0, length - len(ids)))
            side_inputs = None if side is None else SideInputs(side[None], np.zeros(1, np.int32))
            return padded, np.int32(len(ids)), key, side_inputs

        return _Rows(*jax.tree.map(lambda *parts: np.stack(parts), *map(row, own.tolist())))

    def _on_device(self, weights: Weights, rows: _Rows) -> Int[Array, "all_rows new"]:
        """The prompts are computed once. After that, each turn of the loop computes one token."""
        network: Network = bind(self._forward.network, weights)
        decoder, execution = network.decoder, self._forward.execution
        table = decoder.gathered_table(execution.dtype)
        new, length = self._sampling.max_new_tokens, rows.ids.shape[1]
        slots, ends = jnp.arange(length), rows.lengths[:, None]
        # As in training, a padding slot is a tree of one node.
        places, subtree_end = jnp.where(slots < ends, slots, 0), jnp.maximum(ends, slots + 1)
        hook = network.hook(rows.side_inputs, execution)
        context = Context(execution, places, subtree_end, length + new, hook)
        hidden, entries, _ = decoder(rows.ids, context._replace(texts=jnp.int32(slots < ends)))

        def choose(hidden: Array, turn: Any) -> Array:
            logits = lax.all_gather(table.logits(hidden), "tp", axis=1, tiled=True)[:, : table.size]
            return jax.vmap(functools.partial(pick, self._sampling, turn))(logits, rows.keys)

        def going(tokens: Array, turn: Array) -> Array:
            last = tokens[:, turn - 1]
            return (last >= 0) & ~jnp.isin(last, jnp.array(self._stops, jnp.int32))

        def unfinished(state: tuple[Array, Array, Any]) -> Array:
            turn, tokens, _ = state
            return (turn < new) & (lax.psum(going(tokens, turn).sum(), DATA_AXES) > 0)

        def one_token(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            turn, tokens, entries = state
            last, positions = tokens[:, turn - 1, None], rows.lengths[:, None] + turn - 1
            continuing = context._replace(positions=positions, subtree_end=None)
            hidden, entries, _ = decoder(last, continuing, entries)
            chosen = jnp.where(going(tokens, turn), choose(hidden[:, 0], turn), -1)
            return turn + 1, tokens.at[:, turn].set(chosen), entries

        at_end = hidden[jnp.arange(len(hidden)), rows.lengths - 1]
        tokens = jnp.full((len(hidden), new), -1).at[:, 0].set(choose(at_end, 0))
        _, tokens, _ = lax.while_loop(unfinished, one_token, (jnp.int32(1), tokens, entries))
        return lax.all_gather(tokens, DATA_AXES, tiled=True)


def pick(
    sampling: Sampling, turn: Any, logits: Float[Array, " vocab"], key: UInt32[Array, "2"]
) -> Int[Array, ""]:
    if not sampling.temperature:
        return logits.argmax()
    logits /= sampling.temperature
    if sampling.top_p < 1:
        falling = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(falling)
        kept = jnp.sum(jnp.cumsum(shares) - shares < sampling.top_p)
        logits = jnp.where(logits >= falling[kept - 1], logits, -jnp.inf)
    key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), turn)
    return jax.random.categorical(key, logits)
