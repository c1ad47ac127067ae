"""An Optax transformation, applied to each matrix of each layer, whole and without its padding.

Its state is a flat dict of arrays with specs, like the weights, so it is placed, saved, resharded
and planned as they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

from jaxrm.config.run import OptimConfig, Schedule
from jaxrm.errors import UserError
from jaxrm.parallel.placement import row_major, whole
from jaxrm.parallel.sharding import MeshShape, ParamSpec

Arrays = dict[str, jax.Array]
LOOP_BYTES = 64 << 20
"""A stack with more than this on a device is updated a layer at a time, in place."""
MUON_RMS = 0.2
"""Muon's steps are scaled to the size that AdamW's usually have, so that one rate serves both."""
POLYNOMIAL_END = 1e-7
QUADRATIC_STRETCH = 1.2
"""`quadratic` decays over this many times the run's length, so it ends above zero."""
_TRIAL_STEPS = 512
"""A user's optimizer is tried for so many steps, to get past a warm-up or `optax.MultiSteps`."""
AHEAD = 1024
"""Rates are computed for this many steps at once, since each call waits for the device."""


def learning_rate(
    schedule: Schedule, peak: float, step: int, *, warmup: int, total: int, cycles: int = 1
) -> float:
    """Return the rate of the update that follows `step` finished ones.

    All schedules but `quadratic` are those of `transformers` by the same name.
    """
    floor = min(POLYNOMIAL_END, peak) if schedule == "polynomial" and step >= warmup else 0
    share = _shares(schedule, warmup, total, cycles, step // AHEAD)[step % AHEAD]
    return floor + (peak - floor) * float(share)


@functools.lru_cache(4)
def _shares(schedule: Schedule, warmup: int, total: int, cycles: int, block: int) -> np.ndarray:
    return np.asarray(_schedule(schedule, warmup, total, cycles)(np.arange(AHEAD) + block * AHEAD))


@functools.lru_cache(4)
def _schedule(schedule: Schedule, warmup: int, total: int, cycles: int) -> Callable[..., Any]:
    """Return a program from steps to their shares of the peak rate. It is compiled once a run."""
    length = max(total * (QUADRATIC_STRETCH if schedule == "quadratic" else 1) - warmup, 1)
    cosine = optax.cosine_decay_schedule(1, length)
    decay = {
        "linear": optax.linear_schedule(1, 0, length),
        "polynomial": optax.linear_schedule(1, 0, length),
        "quadratic": optax.polynomial_schedule(1, 0, 2, length),
        "cosine": cosine,
        # Optax's own restarts need cycles of a whole number of steps.
        "cosine_with_restarts": lambda step: cosine(step * cycles % length) * (step < length),
    }.get(schedule, optax.constant_schedule(1))
    if schedule == "constant":
        warmup = 0
    shares = optax.join_schedules([optax.linear_schedule(0, 1, max(warmup, 1)), decay], [warmup])
    return jax.jit(shares)


def transformation(config: OptimConfig, spec: ParamSpec, lr: Any) -> optax.GradientTransformation:
    decay = config.weight_decay * spec.decays
    if callable(config.transformation):
        return config.transformation(lr)
    if config.transformation:
        raise UserError("A saved config lacks its optim.transformation. Pass the config file.")
    if config.name == "adafactor":
        # By default it would never move a weight from zero, and its decay would ignore the rate.
        return optax.adafactor(lr, multiply_by_parameter_scale=False, weight_decay_rate=lr * decay)
    if config.name == "lion":
        return optax.lion(lr, config.beta1, config.beta2, weight_decay=decay)
    if (
        config.name == "muon"
        and spec.stacked
        and spec.decays
        and len(spec.axes) == spec.stacked + 2
    ):
        return optax.contrib.muon(lr, weight_decay=decay, consistent_rms=MUON_RMS)
    return optax.adamw(lr, config.beta1, config.beta2, config.eps, weight_decay=decay)


@functools.lru_cache(1024)
def _state_of(config: OptimConfig, name: str, spec: ParamSpec) -> tuple[dict[str, ParamSpec], Any]:
    """Return the specs of one weight's state, in the order of its leaves, and its structure."""
    n = spec.stacked
    matrix = jax.ShapeDtypeStruct(spec.shape[n:], spec.dtype)
    state = jax.eval_shape(transformation(config, spec, config.lr).init, {name: matrix})
    param_specs = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
        alike = leaf.shape == matrix.shape
        param_specs[".".join([name, *(key for key in keys if key != name)])] = dataclasses.replace(
            spec,
            shape=spec.shape[:n] + leaf.shape,
            axes=spec.axes if alike else spec.axes[:n] + (None,) * leaf.ndim,
            dtype=leaf.dtype,
            over_dp=alike,
        )
    return param_specs, jax.tree.structure(state)


def state_specs(config: OptimConfig, weights: Mapping[str, ParamSpec]) -> dict[str, ParamSpec]:
    return {k: s for name in weights for k, s in _state_of(config, name, weights[name])[0].items()}


class Optimizer:
    """Applies the transformation of a config to sharded, stacked and padded weights."""

    def __init__(self, config: OptimConfig, weights: Mapping[str, ParamSpec], mesh: Mesh) -> None:
        self.config, self.weights, self.mesh = config, weights, MeshShape.of(mesh)
        if callable(config.transformation):
            _check_own(config.transformation, weights)
        self.param_specs = state_specs(config, weights)
        self.shardings = {
            name: spec.abstract(mesh).sharding for name, spec in self.param_specs.items()
        }
        self.init = jax.jit(self._init, out_shardings=self.shardings)

    def _init(self, weights: Arrays) -> Arrays:
        state: dict[str, jax.Array] = {}
        for name, spec in self.weights.items():
            init = _each_matrix(transformation(self.config, spec, self.config.lr).init, spec)
            leaves = jax.tree.leaves(init({name: weights[name][whole(spec.shape)]}))
            state |= dict(zip(_state_of(self.config, name, spec)[0], leaves, strict=True))
        return {
            k: _padded(state[k], spec.padded_shape(self.mesh))
            for k, spec in self.param_specs.items()
        }

    def apply(
        self, name: str, arrays: Arrays, gradient: jax.Array, scale: Any, lr: Any, finite: Any
    ) -> Arrays:
        """Return the weight `name` and its state, after a step of `scale * gradient`."""
        spec = self.weights[name]
        own, structure = _state_of(self.config, name, spec)
        param_specs, rule = [spec, *own.values()], transformation(self.config, spec, lr)

        def move(gradient: jax.Array, weight: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
            state = structure.unflatten(leaves)
            updates, state = rule.update({name: scale * gradient}, state, {name: weight})
            return jax.tree.leaves((optax.apply_updates({name: weight}, updates), state))

        def step(gradient: jax.Array, old: list[jax.Array]) -> list[jax.Array]:
            cut = [
                a[whole(s.shape)]
                for a, s in zip([gradient, *old], [spec, *param_specs], strict=True)
            ]
            new = zip(_each_matrix(move, spec)(*cut), old, strict=True)
            return [jnp.where(finite, _padded(a, b.shape).astype(b.dtype), b) for a, b in new]

        def step_layer(i: jax.Array, stacks: list[jax.Array]) -> list[jax.Array]:
            layer = [lax.dynamic_slice_in_dim(stack, i, 1) for stack in (gradient, *stacks)]
            # Left free, a GPU's compiler transposes a whole stack to suit one layer's gather.
            # Without the barrier, a stack is read while it is written, for which XLA copies it.
            old = lax.optimization_barrier([row_major(one) for one in layer[1:]])
            new = zip(stacks, map(row_major, step(row_major(layer[0]), old)), strict=True)
            return [lax.dynamic_update_slice_in_dim(stack, one, i, 0) for stack, one in new]

        old = [arrays[key] for key in (name, *own)]
        looped = spec.stacked and 4 * np.prod(spec.shard_shape(self.mesh)) > LOOP_BYTES
        new = lax.fori_loop(0, spec.shape[0], step_layer, old) if looped else step(gradient, old)
        return dict(zip((name, *own), new, strict=True))


def _each_matrix(function: Callable[..., Any], spec: ParamSpec) -> Callable[..., Any]:
    for _ in range(spec.stacked):
        function = jax.vmap(function)
    return function


def _padded(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    padding = [(0, n - m, 0) for n, m in zip(shape, array.shape, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), padding)


def _check_own(make: Callable[[Any], Any], param_specs: Mapping[str, ParamSpec]) -> None:
    """Refuse a transformation whose result would change because it gets one weight at a time."""
    rule, rng = make(0.1), np.random.default_rng(0)
    shapes = {name: (2,) * (len(spec.shape) - spec.stacked) for name, spec in param_specs.items()}
    weights = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    gradients = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    sizes = 10 ** rng.uniform(-1, 3, _TRIAL_STEPS).astype("float32")

    def updates_of(*names: str) -> Arrays:
        own = {name: weights[name] for name in names}

        def step(state: Any, size: jax.Array) -> tuple[Any, Arrays]:
            update, state = rule.update({n: size * gradients[n] for n in names}, state, own)
            return state, update

        return lax.scan(step, rule.init(own), sizes)[1]

    def both_ways() -> tuple[Arrays, Arrays]:
        return updates_of(*shapes), {name: updates_of(name)[name] for name in shapes}

    try:
        together, alone = jax.device_get(jax.jit(both_ways)())
    except (TypeError, ValueError) as error:
        raise UserError(
            "The optimizer must work on a dict with one matrix, and take only the gradient, its "
            f"state and the weights. This one fails: {str(error).splitlines()[0]}"
        ) from None
    for name, updates in alone.items():
        if not np.allclose(together[name], updates, rtol=1e-3, atol=1e-3 * np.abs(updates).max()):
            raise UserError(
                f"The optimizer is given one matrix at a time, but its update of {name} depends on "
                "other weights. If it clips the gradient's global norm, use --optim.clip or a "
                "Trainer's `clip` for that."
            )
