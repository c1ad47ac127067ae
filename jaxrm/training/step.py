"""The two programs of a step: add one micro-batch's gradient, and update the weights.

The loss is the sum over devices of what each computes, so each device holds a part of the
gradient. The parts for `fsdp` are summed as they arise, by the transpose of the weights' gather.
A weight's other replicas, those along `dp` above all, are summed once a step, in `update`.
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.config.run import OptimConfig
from jaxrm.forest.batch import Batch, TermRows
from jaxrm.forest.packing import Packing
from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.nn.repeats import taken_at
from jaxrm.nn.weight import bind, param_specs_of
from jaxrm.objectives.base import Objective
from jaxrm.parallel.placement import abstract_all, zeros
from jaxrm.parallel.programs import IN_PLACE, compiler_options
from jaxrm.parallel.sharding import AXES, BATCH_AXES, WEIGHT_AXES, MeshShape, ParamSpec
from jaxrm.training.optimizer import Arrays, Optimizer

INITIAL_LOSS_SCALE = 2.0**14
GROWTH_INTERVAL = 2000
"""The loss scale doubles after this many finite steps, and halves at each that is not."""


class Counters(NamedTuple):
    """The scalars that a step keeps on the devices: its count, and float16's loss scale."""

    updates: jax.Array
    loss_scale: jax.Array
    finite_streak: jax.Array

    @staticmethod
    def initial(dtype: np.dtype) -> dict[str, float]:
        scale = INITIAL_LOSS_SCALE if dtype == jnp.float16 else 1.0
        return {"updates": 0, "loss_scale": scale, "finite_streak": 0}

    @classmethod
    def placed(cls, counts: dict[str, float], mesh: Mesh) -> "Counters":
        def replicate(name: str) -> jax.Array:
            value = np.array(counts[name], "float32" if name == "loss_scale" else "int32")
            return jax.make_array_from_callback((), NamedSharding(mesh, P()), lambda _: value)

        return cls(*map(replicate, cls._fields))

    def advanced(self, finite: jax.Array, scales_loss: bool) -> "Counters":
        streak, scale = jnp.where(finite, self.finite_streak + 1, 0), self.loss_scale
        if scales_loss:
            grown = jnp.where(streak % GROWTH_INTERVAL == 0, scale * 2, scale)
            scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
        return Counters(self.updates + finite, scale, streak)


class State(NamedTuple):
    """All the arrays that a step changes."""

    weights: Arrays
    """The weights that train."""
    optimizer: Arrays
    counters: Counters


class Prepared(NamedTuple):
    """A step as the host prepares it ahead of time: this process's rows of each micro-batch."""

    packing: Packing
    batches: list[Batch]


class Report(NamedTuple):
    """A step's metrics, which are still on the devices, and perhaps not computed yet."""

    sums: list[Arrays]
    """Each micro-batch's share of the step's metrics."""
    grad_norm: jax.Array
    loss_scale: jax.Array


class Stepper:
    """The compiled programs of a training step, for one model, objective and optimizer."""

    def __init__(self, forward: ShardedForward, objective: Objective, optim: OptimConfig) -> None:
        self.forward, self.objective, self.optim = forward, objective, optim
        param_specs = param_specs_of(forward.network)
        self.param_specs = {name: spec for name, spec in param_specs.items() if spec.trainable}
        self.mesh = MeshShape.of(forward.mesh)
        head = forward.network.head
        self.outputs = head.spec.outputs if head else 1

        trainable = {name: spec.partition_spec for name, spec in self.param_specs.items()}
        frozen = {
            name: spec.partition_spec for name, spec in param_specs.items() if not spec.trainable
        }
        totals = {name: _total_spec(spec) for name, spec in self.param_specs.items()}
        self.accumulate = forward.compile(
            self._accumulate,
            (totals, trainable, frozen, ROWS, P()),
            (totals, P()),
            gpu_options=self._gpu_options(),
            donate_argnums=0,
        )
        self.optimizer = Optimizer(optim, self.param_specs, forward.mesh)
        self._sum = jax.shard_map(
            self._sum_replicas,
            mesh=forward.mesh,
            in_specs=(totals,),
            out_specs=(totals, trainable, P()),
            check_vma=False,
        )
        state = {name: spec.partition_spec for name, spec in self.optimizer.param_specs.items()}
        results = (State(trainable, state, P()), totals, P(), P())  # type: ignore[arg-type]
        self.update = jax.jit(
            self._update,
            out_shardings=jax.tree.map(lambda spec: NamedSharding(forward.mesh, spec), results),
            donate_argnums=(0, 1),
            compiler_options=compiler_options(forward.mesh),
        )
        # Not a part of `update`, in which XLA would copy the totals to free their buffers early.
        self._clear = forward.compile(
            optax.tree.zeros_like, (totals,), totals, donate_argnums=0, keep_unused=True
        )
        self._totals: Arrays = {}

    def _gpu_options(self) -> dict[str, Any]:
        execution = self.forward.execution
        # The plan fills more of a card than XLA expects to have. Left at its own limit, XLA would
        # then overlap no gather, and run kernels again, to save memory that is there.
        options: dict[str, Any] = {
            "xla_gpu_memory_limit_slop_factor": 150,
            "xla_disable_hlo_passes": "rematerialization",
        }
        # XLA overlaps only a few reduce-scatters at a time. In a scan they must end with their
        # layer, so it gets about two. Unrolled, a layer's one travels during the next layer.
        entry = 4 if self.optim.reduce_dtype == "float32" else execution.dtype.itemsize
        layers: collections.Counter[range | None] = collections.Counter()
        for spec in (
            s for s in self.param_specs.values() if s.layers and WEIGHT_AXES in s.mesh_axes
        ):
            layers[spec.layers] += entry * math.prod(spec.shard_shape(self.mesh)[1:])
        most = max(layers.values(), default=0) * (1 if execution.unrolled else 0.6)
        options["xla_gpu_reduce_scatter_combine_threshold_bytes"] = int(most)
        return options | (IN_PLACE if execution.unrolled else {})

    def abstract_totals(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the gradient accumulator's shapes: each weight's, behind an axis of replicas."""

        def abstract(spec: ParamSpec) -> jax.ShapeDtypeStruct:
            replicas = self.mesh.size(*spec.replica_axes)
            sharding = NamedSharding(self.forward.mesh, _total_spec(spec))
            shape = (replicas, *spec.padded_shape(self.mesh))
            return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

        return {name: abstract(spec) for name, spec in self.param_specs.items()}

    def abstract_state(self) -> State:
        """Return the shapes, types and shardings of a `State`."""
        mesh = self.forward.mesh
        scalars = (jnp.int32, jnp.float32, jnp.int32)
        whole = NamedSharding(mesh, P())
        counters: Any = [jax.ShapeDtypeStruct((), dtype, sharding=whole) for dtype in scalars]
        arrays: Any = [
            abstract_all(param_specs, mesh)
            for param_specs in (self.param_specs, self.optimizer.param_specs)
        ]
        return State(arrays[0], arrays[1], Counters(*counters))

    def abstract_batch(self, packing: Packing, b: int) -> Batch:
        """Return the shapes, types and shardings in which `accumulate` gets micro-batch `b`."""
        terms = packing.fill_terms(b, [0], self.outputs, scores=None)
        return self.forward.abstract(packing.blank(b)._replace(terms=terms))

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """Lower `accumulate` for an `abstract_batch`. Once that is compiled, steps reuse it."""
        state, param_specs = self.abstract_state(), param_specs_of(self.forward.network).items()
        frozen = {
            n: spec.abstract(self.forward.mesh) for n, spec in param_specs if not spec.trainable
        }
        return self.accumulate.lower(
            self.abstract_totals(), state.weights, frozen, batch, state.counters.loss_scale
        )

    def update_lowerings(self) -> list[Callable[[], jax.stages.Lowered]]:
        """Return a function that lowers each program of a step that takes no batch."""
        state, totals = self.abstract_state(), self.abstract_totals()
        return [
            lambda: self.update.lower(state, totals, np.float32(0)),
            lambda: self._clear.lower(totals),
        ]

    def prepare(self, packing: Packing) -> Prepared:
        """Do the host's part of a step. It touches no device, so it can run ahead in a thread."""
        batches = [packing.fill(b, self.forward.own_shards) for b in range(len(packing.batches))]
        if packing.needing_scores():
            return Prepared(packing, batches)
        return Prepared(packing, self._with_terms(packing, batches, {}))

    def _with_terms(self, packing: Packing, batches: list[Batch], scores: Any) -> list[Batch]:
        own = self.forward.own_shards
        return [
            batch._replace(terms=packing.fill_terms(b, own, self.outputs, scores))
            for b, batch in enumerate(batches)
        ]

    def gradients(
        self, state: State, frozen: Arrays, step: Prepared
    ) -> tuple[Arrays, list[Arrays]]:
        """Return the filled accumulator, and each micro-batch's metrics."""
        forward = self.forward
        packing, batches = step
        if needed := packing.needing_scores():
            weights = state.weights | frozen
            scores = {b: forward.compute(weights, forward.send(batches[b])).scores for b in needed}
            batches = self._with_terms(packing, batches, jax.device_get(scores))
        totals = self._totals or zeros(self.abstract_totals())
        self._totals, sums = {}, []
        for batch in batches:
            totals, metrics = self.accumulate(
                totals, state.weights, frozen, forward.send(batch), state.counters.loss_scale
            )
            sums.append(metrics)
        return totals, sums

    def step(self, state: State, frozen: Arrays, step: Prepared, lr: float) -> tuple[State, Report]:
        """Start a step, to which `state` is donated. Return before the devices have finished."""
        totals, sums = self.gradients(state, frozen, step)
        state, totals, norm, loss_scale = self.update(state, totals, np.float32(lr))
        self._totals = self._clear(totals)
        return state, Report(sums, norm, loss_scale)

    def metrics(self, report: Report) -> dict[str, float]:
        """Return a step's loss and other metrics, once the devices have computed them."""
        sums, grad_norm, loss_scale = jax.device_get(report)
        loads = [batch.pop("expert_load") for batch in sums if "expert_load" in batch]
        metrics = self.objective.derive({n: sum(float(b[n]) for b in sums) for n in sums[0]})
        metrics = {"loss": metrics["loss"]} | metrics
        if loads:
            metrics |= _load_metrics(np.sum(loads, axis=0))
        metrics["grad_norm"] = float(grad_norm)
        if self.forward.execution.dtype == jnp.float16:
            metrics["loss_scale"] = float(loss_scale)
        return metrics

    def release(self) -> None:
        """Free the accumulator. The next step makes a new one."""
        self._totals = {}

    def _accumulate(
        self, totals: Arrays, weights: Arrays, frozen: Arrays, batch: Batch, loss_scale: jax.Array
    ) -> tuple[Arrays, Arrays]:
        _, backward, metrics = jax.vjp(
            lambda w: self._loss(w | frozen, batch), weights, has_aux=True
        )
        # Adding in place, layer by layer, spares a second copy of the whole gradient.
        refs = {name: jax.new_ref(total[0]) for name, total in totals.items()}
        backward.with_refs(refs)(loss_scale)  # type: ignore[attr-defined]
        totals = {name: jax.freeze(ref)[None] for name, ref in refs.items()}
        return totals, lax.psum(metrics, BATCH_AXES)

    def _loss(self, weights: Arrays, batch: Batch) -> tuple[jax.Array, Arrays]:
        """Return this device's share of the loss, and its data shard's share of the metrics."""
        network = bind(self.forward.network, weights, self.optim.reduce_dtype == "float32")
        outputs = network(batch, self.forward.execution, self.objective.uses_divergence)
        driving: Arrays = {}
        reported: Arrays = {}
        if batch.terms is not None and outputs.scores is not None:
            terms = batch.terms
            # Padding has no weight, but a loss may be NaN there, and so may its gradient.
            is_used, members = terms.weights != 0, _members(outputs.scores, terms)
            members = jnp.where(is_used[..., None, None], members, lax.stop_gradient(members))
            values = self.objective.term_values(members, terms.targets)
            values = {name: jnp.where(is_used, value, 0) for name, value in values.items()}
            driving = {name: jnp.sum(terms.weights * v) for name, v in values.items()}
            reported = {n: jnp.sum(terms.weights * terms.counted * v) for n, v in values.items()}
        token_loss = None
        if batch.targets is not None:
            token_loss = jnp.sum(batch.targets.weights * outputs.token_losses)
            if outputs.divergences is not None:
                driving["kl"] = reported["kl"] = jnp.sum(
                    batch.targets.weights * outputs.divergences
                )
        loss = self.objective.combine(driving, token_loss)["loss"]
        metrics = self.objective.combine(reported, token_loss)
        if outputs.expert_load is not None:
            metrics["expert_load"] = outputs.expert_load
        return loss / self.mesh.shard_devices, metrics

    def _sum_replicas(self, totals: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """Return the gradient as an accumulator and as weights, and its squared norms."""
        summed: Arrays = {}
        squares: Arrays = {}
        for name, spec in self.param_specs.items():
            axes = tuple(axis for axis in spec.replica_axes if self.mesh.size(axis) > 1)
            summed[name] = lax.psum(totals[name], axes)
            square = jnp.square(summed[name]).sum() / self.mesh.size(*axes)
            squares[spec.group] = squares.get(spec.group, 0) + square
        return summed, {name: total[0] for name, total in summed.items()}, lax.psum(squares, AXES)

    def _update(
        self, state: State, totals: Arrays, lr: jax.Array
    ) -> tuple[State, Arrays, jax.Array, jax.Array]:
        """Apply the optimizer, unless the gradient is not finite. Then only the loss scale changes.

        The summed gradient is returned too, which lets the sum happen in place.
        """
        summed, gradients, squares = self._sum(totals)
        scale, clip = state.counters.loss_scale, self.optim.clip
        shares = self.optim.rate_shares()
        norm = jnp.sqrt(sum(squares.values())) / scale
        shrink = (jnp.minimum(clip / (norm + 1e-6), 1) if clip else 1) / scale
        arrays, finite = state.weights | state.optimizer, jnp.isfinite(norm)
        dtype = self.forward.execution.dtype
        with jax.default_matmul_precision("highest" if dtype == np.float32 else "default"):
            for name, spec in self.param_specs.items():
                # A step that skips a group doesn't decay it either.
                share = (
                    shares[spec.group] * (squares[spec.group] > 0) if spec.group in shares else 1
                )
                arrays |= self.optimizer.apply(
                    name, arrays, gradients[name], shrink, lr * share, finite
                )
        weights, optimizer = ({name: arrays[name] for name in tree} for tree in state[:2])
        counters = state.counters.advanced(finite, scales_loss=dtype == jnp.float16)
        return State(weights, optimizer, counters), summed, norm, scale


def _load_metrics(load: np.ndarray) -> dict[str, float]:
    """Return the MoE metrics, from the tokens that chose each expert. An even load is 1."""
    busiest = load.max(1) / load.mean(1)
    return {
        "expert_load": float(busiest.mean()),
        "expert_load_max": float(busiest.max()),
        "experts_idle": float((load == 0).mean()),
    }


def _total_spec(spec: ParamSpec) -> P:
    return P(spec.replica_axes, *spec.mesh_axes)


def _members(scores: jax.Array, terms: TermRows) -> jax.Array:
    """Return the scores that each term takes, whichever device or micro-batch computed them."""
    everywhere = lax.all_gather(scores, BATCH_AXES, tiled=True).reshape(-1, scores.shape[-1])
    inside = taken_at(everywhere[terms.members.clip(0)], terms.members)
    return jnp.where(terms.members[..., None] >= 0, inside, terms.outside)
