"""A step of Mistral-7B's shape, lowered and compiled for 8 devices without any of its weights."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import pytest
import transformers

import jaxrm
from jaxrm.models.forward import SPLIT_READS, ShardedForward
from jaxrm.objectives.registry import make_objective
from jaxrm.parallel import runtime
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape
from jaxrm.training.plan import Plan
from jaxrm.training.step import Counters, State, Stepper

GIB = 2**30
H100 = Hardware("gpu", 80 * 10**9, capability=9.0)
HIDDEN, KV, MLP, LAYERS, VOCAB, TOKENS = 4096, 1024, 14336, 32, 32001, 2048
LAYER = [HIDDEN * HIDDEN] * 2 + [HIDDEN * KV] * 2 + [HIDDEN * MLP] * 3


@pytest.fixture
def plan_on(tmp_path):
    transformers.MistralConfig(vocab_size=VOCAB).save_pretrained(tmp_path)
    changes = {"model.name": str(tmp_path), "train.micro_batch_tokens": TOKENS}
    config = jaxrm.load_config("vm_mistral").override(changes | {"train.remat": "full"})

    def plan_on(text):
        mesh = runtime.start(text, 8)
        return Plan.make(config, MeshShape.of(mesh), H100), mesh

    return plan_on


def lower_update(plan, mesh):
    forward = ShardedForward(plan.definition.network, mesh, plan.execution, [plan.shape])
    stepper = Stepper(forward, make_objective(plan.config.objective), plan.config.optim)
    weights = {
        name: param_spec.abstract(mesh) for name, param_spec in plan.definition.trainable.items()
    }
    moments = {
        name: param_spec.abstract(mesh)
        for name, param_spec in stepper.optimizer.param_specs.items()
    }
    state = State(weights, moments, Counters(jnp.int32(0), jnp.float32(1), jnp.int32(0)))
    return stepper.update.lower(state, stepper.abstract_totals(), jnp.float32(0))


def collectives(lowered, mesh):
    """How often each (operation, axes, type, elements of its larger side) stands in the program."""
    found = collections.Counter()
    names = "all_gather|all_reduce|reduce_scatter|all_to_all|collective_permute"
    signature = r"\(tensor<(\w+)>\) -> tensor<(\w+)>"
    pattern = rf'stablehlo\.({names})".*?replica_groups = dense<(.*?)>.*? : {signature}'
    text = lowered.as_text()
    matches = re.findall(pattern, text, re.DOTALL)
    assert len(matches) == len(re.findall(rf"stablehlo\.({names})", text))
    for operation, groups, *types in matches:
        first_group = [int(i) for i in re.findall(r"\d+", groups.split("]")[0])]
        places = jnp.unravel_index(jnp.array(first_group), mesh.devices.shape)
        axes = "+".join(axis for axis, p in zip(mesh.axis_names, places, strict=True) if p.any())
        elements = max(math.prod(map(int, kind.split("x")[:-1])) for kind in types)
        if axes:
            found[operation, axes, types[0].split("x")[-1], elements] += 1
    return found


def test_it_needs_under_40_gib_a_device(plan_on):
    plan, mesh = plan_on("dp=2,fsdp=4")
    held = sum(array.nbytes for array in jax.live_arrays())
    accumulate, update = (
        program.compile().memory_analysis()
        for program in (plan.lower(mesh), lower_update(plan, mesh))
    )
    assert sum(array.nbytes for array in jax.live_arrays()) - held < GIB
    assert update.argument_size_in_bytes == pytest.approx((8 / 4 + 8 / 8) * 7.24e9, rel=0.01)
    temporaries = max(accumulate.temp_size_in_bytes, update.temp_size_in_bytes)
    print(update.argument_size_in_bytes / GIB, temporaries / GIB)
    assert update.argument_size_in_bytes + temporaries < 40 * GIB


@pytest.mark.parametrize("text", ["dp=2,fsdp=4", "fsdp=2,tp=4", "fsdp=2,cp=4"])
def test_only_what_the_layout_needs_moves(text, plan_on):
    plan, mesh = plan_on(text)
    fsdp, cp, tp = (mesh.shape[axis] for axis in ("fsdp", "cp", "tp"))
    of_weights = "fsdp+cp" if cp > 1 else "fsdp"
    found = collectives(plan.lower(mesh), mesh)
    large = {key: count for key, count in found.items() if key[3] > 8 * TOKENS}

    expected = collections.Counter()
    for elements in LAYER:  # One layer's matrices, in bfloat16, inside the loops over layers.
        expected["all_gather", of_weights, "bf16", elements // tp] += 2
        expected["reduce_scatter", of_weights, "bf16", elements // tp] += 1
    states = TOKENS // cp * HIDDEN
    expected["all_to_all", of_weights, "bf16", states] = 2  # Embeddings, and their cotangents.
    if tp > 1:  # Two a layer in each pass, one in the recomputation, two for the embeddings.
        expected["all_reduce", "tp", "bf16", states] = 2 + 2 + 1 + 2
    if cp > 1:  # Queries and results, keys and values: in both passes and in the recomputation.
        expected["all_to_all", "cp", "bf16", states] = 2 * 3
        expected["all_to_all", "cp", "bf16", TOKENS // cp * KV] = 2 * 3
        reads = plan.shape.rows * SPLIT_READS
        expected["reduce_scatter", "cp", "f32", reads * HIDDEN] = 1
        expected["all_gather", "cp", "f32", reads * HIDDEN] = 1
        scores = {key[3] for key in found if key[:3] == ("all_gather", "fsdp", "f32")}
        assert scores == {fsdp * reads}
    assert large == expected

    update = collectives(lower_update(plan, mesh), mesh)
    assert {operation for operation, *_ in update} == {"all_reduce"}
    moved = sum(elements * count for (*_, elements), count in update.items())
    shard = (LAYERS * sum(LAYER) + 2 * VOCAB * HIDDEN) / (fsdp * cp * tp)
    assert moved == pytest.approx(shard, rel=1e-3) if mesh.shape["dp"] > 1 else moved < shard / 1000
