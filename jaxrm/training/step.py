"""The two programs of a step: add one micro-batch's gradient, and update the weights.

The loss is the sum over devices of what each computes, so each device holds a part of the
gradient. The parts for `fsdp` are summed as they arise, by the transpose of the weights' gather.
A weight's other replicas, those along `dp` above all, are summed once a step, in `update`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.config.run import OptimConfig
from jaxrm.forest.batch import Batch, TermRows
from jaxrm.forest.packing import Packing
from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.nn.weight import bind, slots_of
from jaxrm.objectives.base import Objective
from jaxrm.parallel.placement import zeros
from jaxrm.parallel.sharding import AXES, DATA_AXES, MeshShape, Slot
from jaxrm.training.optimizer import Arrays, State, apply_update


class Prepared(NamedTuple):
    """A step as the host prepares it ahead of time: this process's rows of each micro-batch."""

    packing: Packing
    batches: list[Batch]


class Report(NamedTuple):
    """Still on the devices, and perhaps not computed yet."""

    sums: list[Arrays]
    """Each micro-batch's share of the step's figures."""
    grad_norm: jax.Array
    loss_scale: jax.Array


class Stepper:
    def __init__(self, forward: ShardedForward, objective: Objective, optim: OptimConfig) -> None:
        self.forward, self.objective, self.optim = forward, objective, optim
        slots = slots_of(forward.network)
        self.slots = {name: slot for name, slot in slots.items() if slot.trainable}
        self.mesh = MeshShape.of(forward.mesh)
        head = forward.network.head
        self.outputs = head.spec.outputs if head else 0

        trainable = {name: slot.spec for name, slot in self.slots.items()}
        frozen = {name: slot.spec for name, slot in slots.items() if not slot.trainable}
        totals = {name: _total_spec(slot) for name, slot in self.slots.items()}
        state: Any = State(trainable, trainable, trainable, P())  # type: ignore[arg-type]
        self.accumulate = forward.compile(
            self._accumulate,
            (totals, trainable, frozen, ROWS, P()),
            (totals, P()),
            donate_argnums=0,
        )
        self.update = forward.compile(
            self._update, (state, totals, P()), (state, totals, P(), P()), donate_argnums=(0, 1)
        )
        # Not a part of `update`, in which XLA would copy the totals to free their buffers early.
        self._clear = forward.compile(
            optax.tree.zeros_like, (totals,), totals, donate_argnums=0, keep_unused=True
        )
        self._totals: Arrays = {}

    def abstract_totals(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The gradient accumulator: each weight's shape behind an axis of its replicas."""

        def abstract(slot: Slot) -> jax.ShapeDtypeStruct:
            replicas = math.prod(map(self.mesh.size, slot.replica_axes))
            sharding = NamedSharding(self.forward.mesh, _total_spec(slot))
            shape = (replicas, *slot.padded_shape(self.mesh))
            return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

        return {name: abstract(slot) for name, slot in self.slots.items()}

    def prepare(self, packing: Packing) -> Prepared:
        """The host's part of a step. It touches no device, so it can run ahead in a thread."""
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
        """The filled accumulator, and each micro-batch's figures."""
        forward, (packing, batches) = self.forward, step
        if needed := packing.needing_scores():
            weights = state.weights | frozen
            scores = {b: forward.compute(weights, forward.send(batches[b])).scores for b in needed}
            batches = self._with_terms(packing, batches, jax.device_get(scores))
        totals = self._totals or zeros(self.abstract_totals())
        self._totals, sums = {}, []
        for batch in batches:
            totals, figures = self.accumulate(
                totals, state.weights, frozen, forward.send(batch), state.counters.loss_scale
            )
            sums.append(figures)
        return totals, sums

    def step(self, state: State, frozen: Arrays, step: Prepared, lr: float) -> tuple[State, Report]:
        """Takes `state`'s buffers over. Returns before the devices have finished."""
        totals, sums = self.gradients(state, frozen, step)
        state, totals, norm, loss_scale = self.update(state, totals, np.float32(lr))
        self._totals = self._clear(totals)
        return state, Report(sums, norm, loss_scale)

    def release(self) -> None:
        """Free the accumulator. The next step makes a new one."""
        self._totals = {}

    def _accumulate(
        self, totals: Arrays, weights: Arrays, frozen: Arrays, batch: Batch, loss_scale: jax.Array
    ) -> tuple[Arrays, Arrays]:
        _, backward, figures = jax.vjp(
            lambda w: self._loss(w | frozen, batch), weights, has_aux=True
        )
        # Adding in place, layer by layer, spares a second copy of the whole gradient.
        refs = {name: jax.new_ref(total[0]) for name, total in totals.items()}
        backward.with_refs(refs)(loss_scale)  # type: ignore[attr-defined]
        totals = {name: jax.freeze(ref)[None] for name, ref in refs.items()}
        return totals, lax.psum(figures, DATA_AXES)

    def _loss(self, weights: Arrays, batch: Batch) -> tuple[jax.Array, Arrays]:
        """This device's share of the loss, and its data shard's share of the figures."""
        network = bind(self.forward.network, weights, self.optim.reduce_dtype == "float32")
        outputs = network(batch, self.forward.execution, self.objective.uses_divergence)
        driving: Arrays = {}
        reported: Arrays = {}
        if batch.terms is not None and outputs.scores is not None:
            terms = batch.terms
            values = self.objective.term_values(_members(outputs.scores, terms), terms.targets)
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
        return loss / self.mesh.tp, self.objective.combine(reported, token_loss)

    def _update(
        self, state: State, totals: Arrays, lr: jax.Array
    ) -> tuple[State, Arrays, jax.Array, jax.Array]:
        """Also returns the summed gradient, which lets the sum happen in place."""
        scale = state.counters.loss_scale
        summed, squares = {}, {}
        for name, slot in self.slots.items():
            axes = tuple(axis for axis in slot.replica_axes if self.mesh.size(axis) > 1)
            summed[name] = lax.psum(totals[name], axes)
            replicas = math.prod(map(self.mesh.size, slot.replica_axes))
            squares[name] = jnp.square(summed[name]).sum() / replicas
        norm = jnp.sqrt(lax.psum(sum(squares.values()), AXES)) / scale
        rates = dict.fromkeys(self.slots, lr)
        for group, share in self.optim.rate_shares().items():
            if names := [name for name, slot in self.slots.items() if slot.group == group]:
                # A step that skips a group doesn't decay it either.
                used = lax.psum(sum(squares[name] for name in names), AXES) > 0
                rates |= dict.fromkeys(names, lr * share * used)
        gradients = {name: total[0] for name, total in summed.items()}
        scales_loss = self.forward.execution.dtype == jnp.float16
        state = apply_update(state, gradients, norm, rates, self.optim, self.slots, scales_loss)
        return state, summed, norm, scale


def _total_spec(slot: Slot) -> P:
    return P(slot.replica_axes, *slot.mesh_axes)


def _members(scores: jax.Array, terms: TermRows) -> jax.Array:
    """The scores that each term takes, from whichever device or micro-batch computed them."""
    everywhere = lax.all_gather(scores, DATA_AXES, tiled=True).reshape(-1, scores.shape[-1])
    inside = everywhere[terms.members.clip(0)]
    return jnp.where(terms.members[..., None] >= 0, inside, terms.outside)
