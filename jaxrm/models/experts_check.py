"""Compare the experts' grouped product with the portable loop, on a real device."""

import functools

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxrm.models.experts import RoutedMlps
from jaxrm.models.spec import MlpSpec
from jaxrm.nn.check import Comparison, compare
from jaxrm.nn.experts import Arrays
from jaxrm.nn.weight import FLOAT32, WeightFactory, bind, slots_of
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import MeshShape

_HIDDEN, _WIDTH, _RANK = 384, 200, 8
_LOADS = (301, 0, 1, 130, 64, 24)
"""The choices of each expert, and then those of none. No group starts where a tile does."""


@functools.cache
def compare_with_loop(device: jax.Device, dtype: np.dtype, trains: bool) -> Comparison:
    """The grouped product in `dtype` against the loop in float32. `trains` as `why_not_grouped`."""
    ranks = {"mlp.experts.up": _RANK}
    make = WeightFactory(trains, lora_ranks=ranks, lora_trains=trains, experts=len(_LOADS) - 1)
    mlps = RoutedMlps(make, MlpSpec(width=_WIDTH, activation="silu", gated=True), _HIDDEN)
    slots, rng = slots_of(mlps), np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape).astype(dtype).astype(FLOAT32)

    weights = {name: random(*slot.shape) / 16 for name, slot in slots.items()}
    trained = {name: weights[name] for name, slot in slots.items() if slot.trainable}
    chosen = rng.permutation(np.repeat(np.arange(len(_LOADS)), _LOADS)).reshape(-1, 2)
    x, cotangent = random(2, len(chosen), _HIDDEN)
    inputs = weights, trained, x, random(*chosen.shape), chosen, cotangent

    def run(way: str, dtype: np.dtype) -> Arrays:
        def both_passes(weights: Arrays, trained: Arrays, *of_tokens: jax.Array) -> Arrays:
            x, shares, chosen, cotangent = of_tokens

            def mix(trained: Arrays, x: jax.Array, shares: jax.Array) -> jax.Array:
                return getattr(bind(mlps, weights | trained), way)(x.astype(dtype), chosen, shares)

            y, backward = jax.vjp(mix, trained, x, shares)
            of_weights, of_x, of_shares = backward(cotangent.astype(dtype))
            return {"values": y, "dx": of_x, "dshares": of_shares, **of_weights}

        return program(both_passes, MeshShape().build([device]), P(), P(), dtype)(*inputs)

    return compare(lambda: run("in_groups", dtype), run("in_blocks", FLOAT32), dtype)
