"""Compare the experts' grouped GEMM with the portable loop, on a real device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxrm.models.experts import RoutedMlps
from jaxrm.models.spec import MlpSpec
from jaxrm.nn.check import Comparison, Results, compare
from jaxrm.nn.experts import Arrays
from jaxrm.nn.weight import FLOAT32, WeightFactory, bind, param_specs_of
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import MeshShape

_RANK = 8


class Size(NamedTuple):
    hidden: int
    width: int
    loads: tuple[int, ...]
    """The choices of each expert, and then those of none. There are two for each token."""


FULL_CARD = Size(1024, 500, (0, 1, 128, 8191, *range(100, 1900, 30), 200))
"""A weight's gradient has 2,048 tiles, and a result about as many. An H100 has 132 cores."""
SMALL = Size(128, 100, (131, 0, 1, 20, 4))


@functools.cache
def compare_with_loop(device: jax.Device, dtype: np.dtype) -> Comparison:
    """Both passes of the grouped GEMM in `dtype`, with LoRA, against the loop in float32."""
    hidden, width, loads = SMALL if device.platform == "cpu" else FULL_CARD
    ranks = {f"mlp.experts.{name}": _RANK for name in ("up", "down")}
    make = WeightFactory(True, lora_ranks=ranks, lora_trains=True, experts=len(loads) - 1)
    mlps = RoutedMlps(make, MlpSpec(width=width, activation="silu", gated=True, bias=True), hidden)
    param_specs, rng = param_specs_of(mlps), np.random.default_rng(0)

    def random(*shape: int, unit: float = 1) -> np.ndarray:
        """Small integers times a power of two, which every compute type holds exactly."""
        return rng.integers(-127, 128, shape, np.int8) * np.float32(unit / 64)

    weights = {
        name: random(*param_spec.shape, unit=1 / 32) for name, param_spec in param_specs.items()
    }
    frozen = {
        n: np.ones_like(weights.pop(n))
        for n, param_spec in param_specs.items()
        if not param_spec.trainable
    }
    chosen = rng.permutation(np.repeat(np.arange(len(loads)), loads)).reshape(-1, 2)
    x, cotangent = random(2, len(chosen), hidden)
    shares = random(*chosen.shape)
    inputs = jax.device_put((weights, frozen, x, shares, chosen, cotangent), device)

    def runner(way: str, dtype: np.dtype) -> Callable[[], Results]:
        def both_passes(weights: Arrays, frozen: Arrays, *of_tokens: jax.Array) -> Results:
            x, shares, chosen, cotangent = of_tokens

            def mix(weights: Arrays, x: jax.Array, shares: jax.Array) -> jax.Array:
                return getattr(bind(mlps, weights | frozen), way)(x.astype(dtype), chosen, shares)

            y, backward = jax.vjp(mix, weights, x, shares)
            d_weights, dx, d_shares = backward(cotangent.astype(dtype))
            return {"values": y, "dx": dx, "dshares": d_shares, **d_weights}

        compiled = program(both_passes, MeshShape().build([device]), P(), P(), dtype)
        return functools.partial(compiled, *inputs)

    return compare(runner("in_groups", dtype), runner("in_blocks", FLOAT32)(), dtype)
