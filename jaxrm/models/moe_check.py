"""Compare the MoE's grouped GEMM with the portable loop, on a real device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxrm.models.moe import RoutedMlps
from jaxrm.models.spec import MlpSpec
from jaxrm.nn.check import Comparison, Results, compare
from jaxrm.nn.moe import Arrays
from jaxrm.nn.weight import FLOAT32, WeightFactory, bind, param_specs_of
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import MeshShape

_RANK = 8


class Size(NamedTuple):
    """This is the size of the MoE that is checked."""

    hidden: int
    width: int
    loads: tuple[int, ...]
    """The number of choices of each expert, and then of none. Each token has two choices."""


FULL_CARD = Size(1024, 500, (0, 1, 128, 8191, *range(100, 1900, 30), 200))
"""A size that fills an H100's 132 SMs: a weight's gradient or a result has about 2,048 tiles."""
SMALL = Size(128, 100, (131, 0, 1, 20, 4))


@functools.cache
def compare_with_loop(device: jax.Device, dtype: np.dtype) -> Comparison:
    """Compare both passes of the grouped GEMM in `dtype`, with LoRA, to the loop in float32."""
    hidden, width, loads = SMALL if device.platform == "cpu" else FULL_CARD
    ranks = {f"mlp.experts.{name}": _RANK for name in ("up", "down")}
    make = WeightFactory(True, lora_ranks=ranks, lora_trains=True, experts=len(loads) - 1)
    mlps = RoutedMlps(make, MlpSpec(width=width, activation="silu", gated=True, bias=True), hidden)
    specs = param_specs_of(mlps)
    rng = np.random.default_rng(0)

    def random(*shape: int, unit: float = 1) -> np.ndarray:
        """Draw small integers times a power of two, which every compute type holds exactly."""
        return rng.integers(-127, 128, shape, np.int8) * np.float32(unit / 64)

    weights = {name: random(*spec.shape, unit=1 / 32) for name, spec in specs.items()}
    frozen_names = [name for name, spec in specs.items() if not spec.trainable]
    frozen = {name: np.ones_like(weights.pop(name)) for name in frozen_names}
    chosen = rng.permutation(np.repeat(np.arange(len(loads)), loads)).reshape(-1, 2)
    x, cotangent = random(2, len(chosen), hidden)
    gates = random(*chosen.shape)
    inputs = jax.device_put((weights, frozen, x, gates, chosen, cotangent), device)

    def runner(method: str, dtype: np.dtype) -> Callable[[], Results]:
        def both_passes(weights: Arrays, frozen: Arrays, *per_token: jax.Array) -> Results:
            x, gates, chosen, cotangent = per_token

            def mix(weights: Arrays, x: jax.Array, gates: jax.Array) -> jax.Array:
                return getattr(bind(mlps, weights | frozen), method)(x.astype(dtype), chosen, gates)

            y, backward = jax.vjp(mix, weights, x, gates)
            d_weights, dx, d_gates = backward(cotangent.astype(dtype))
            return {"values": y, "dx": dx, "dgates": d_gates, **d_weights}

        compiled = program(both_passes, MeshShape().build([device]), P(), P(), dtype)
        return functools.partial(compiled, *inputs)

    return compare(runner("by_grouped_gemm", dtype), runner("by_loop", FLOAT32)(), dtype)
