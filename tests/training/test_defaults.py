"""What is chosen for a user who names no mesh and no share of memory."""

import dataclasses
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jaxrm
from jaxrm.inference.engine import InferenceEngine
from jaxrm.parallel import runtime
from jaxrm.parallel.programs import compiler_options
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape, devices_in_host
from jaxrm.planning import training as memory
from jaxrm.planning.memory import generating_mesh, scoring_mesh
from jaxrm.training.plan import Plan, training_mesh
from tests import runs

GIB = 1 << 30
BFLOAT16 = jnp.dtype("bfloat16")
SPELLINGS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@pytest.fixture(autouse=True)
def _no_share_is_set(monkeypatch):
    for name in SPELLINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def mistral(tmp_path):
    transformers.MistralConfig(vocab_size=32001).save_pretrained(tmp_path)
    return jaxrm.load_config("vm_mistral").override({"model.name": str(tmp_path)})


def gpu(gib):
    return Hardware("gpu", gib * GIB, capability=9.0)


@pytest.mark.parametrize(
    ("platform", "processes", "slices", "expected"),
    [
        ("cpu", [0, 0, 1, 1], [0, 0, 0, 0], 2),
        ("gpu", [0, 1, 2, 3], [0, 0, 1, 1], 2),
        ("gpu", [0, 1, 2, 3], [0, 0, 0, 0], 4),
        ("gpu", [0, 0, 0, 1], [0, 0, 0, 1], 1),
    ],
    ids=["a process a host", "a process a GPU", "one host", "unequal hosts"],
)
def test_a_host_is_not_always_a_process(platform, processes, slices, expected):
    devices = [
        SimpleNamespace(platform=platform, process_index=process, slice_index=index)
        for process, index in zip(processes, slices, strict=True)
    ]
    assert devices_in_host(devices) == expected


@pytest.mark.parametrize(("gib", "fsdp"), [(72, 8), (16, 8), (11, 16), (9, 32), (1, 32)])
def test_fsdp_leaves_the_host_only_if_the_state_needs_it(gib, fsdp, mistral):
    four_hosts = MeshShape(dp=4, fsdp=8)
    assert training_mesh(mistral, four_hosts, gpu(gib)) == MeshShape(32 // fsdp, fsdp)
    named = mistral.override({"mesh": "dp=4,fsdp=-1"})
    assert training_mesh(named, four_hosts, gpu(gib)) == four_hosts


def test_cp_is_chosen_when_the_longest_text_needs_it_and_only_then(mistral):
    config, two_hosts = mistral.override({"data.max_length": 400_000}), MeshShape(dp=2, fsdp=8)
    limits = (900, 50_000, 90_000, config.data.max_length)
    configs = [config.override({"data.max_length": limit}) for limit in limits]
    chosen = [training_mesh(each, two_hosts, gpu(72)) for each in configs]
    assert chosen == [two_hosts, two_hosts, MeshShape(2, 4, cp=2), MeshShape(2, 1, cp=8)]

    def advised(longest):
        plan = Plan.make(config.override({"data.max_length": longest}), MeshShape(fsdp=8), gpu(72))
        return {(other.mesh.cp, other.mesh.tp) for other in plan.meshes_that_fit(8)}

    assert {cp for cp, _ in advised(50_000)} == {1}
    assert advised(400_000) == {(8, 1)}
    model = Plan.make(mistral, MeshShape(fsdp=8), gpu(72)).definition.for_inference(BFLOAT16, tp=1)
    scoring = [scoring_mesh(model, 8, gpu(60), BFLOAT16, n) for n in (100_000, 250_000)]
    assert scoring == [MeshShape(dp=8), MeshShape(dp=4, cp=2)]


@pytest.mark.parametrize(("gib", "fsdp"), [(60, 1), (18, 2), (1, 8)])
def test_scoring_replicates_a_model_that_fits(gib, fsdp, mistral):
    model = Plan.make(mistral, MeshShape(fsdp=8), gpu(72)).definition.for_inference(BFLOAT16, tp=1)
    assert scoring_mesh(model, 8, gpu(gib), BFLOAT16) == MeshShape(8 // fsdp, fsdp)
    assert generating_mesh(model, 8, gpu(gib), BFLOAT16) == MeshShape(8 // fsdp, tp=fsdp)
    assert generating_mesh(model, 64, gpu(0.1), BFLOAT16) == MeshShape(fsdp=2, tp=32)


def test_training_takes_most_of_a_card_and_leaves_the_environment_as_it_was(mistral, monkeypatch):
    def start(*_):
        raise InterruptedError(runtime.memory_share(runtime.JAX_SHARE))

    monkeypatch.setattr(runtime, "start", start)
    with pytest.raises(InterruptedError, match=r"^0\.9$"):
        jaxrm.train(mistral)
    assert not any(map(os.getenv, SPELLINGS))


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_users_share_stands(name, monkeypatch):
    monkeypatch.setenv(name, ".5")
    with runtime.taking_most_memory():
        assert {n: os.environ[n] for n in SPELLINGS if n in os.environ} == {name: ".5"}
    monkeypatch.setenv(name, "half")
    with pytest.raises(jaxrm.UserError, match=name):
        runtime.memory_share(0.9)


@pytest.mark.parametrize(("answer", "gib"), [("echo 81920; echo 40960", 40), ("exit 9", 16)])
def test_a_device_without_memory_statistics(answer, gib, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    device = SimpleNamespace(
        platform="gpu",
        client=SimpleNamespace(platform_version="cuda 12090"),
        compute_capability="9.0",
        memory_stats=lambda: None,
    )
    runtime._unreported_memory.cache_clear()
    found = Hardware.of(SimpleNamespace(local_devices=[device]))
    runtime._unreported_memory.cache_clear()
    assert found == Hardware("gpu", int(0.75 * gib * GIB), 9.0)


@pytest.mark.parametrize(("version", "row"), [((0, 11, 0), 4096), ((0, 11, 1), 0)])
def test_the_estimate_counts_the_gradient_of_cudnns_mask(version, row, mistral, monkeypatch):
    plan = Plan.make(mistral, MeshShape(fsdp=8), gpu(72))
    monkeypatch.setattr(jax, "__version_info__", version)
    cudnn, kernel = (
        memory.footprint(
            plan.definition, plan.mesh, execution, 8192, plan.optimizer_state
        ).activations
        for execution in (dataclasses.replace(plan.execution, attention="cudnn"), plan.execution)
    )
    assert cudnn - kernel == 2 * 8192 * row


GPUS = SimpleNamespace(devices=np.array([SimpleNamespace(platform="gpu")]), shape={"fsdp": 4})


def test_this_jax_knows_the_options_for_gpus():
    """XLA renames its options, and refuses one that it doesn't know on any device."""
    options = compiler_options(GPUS)
    assert "optimization_level" in options
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1


def test_the_users_compiler_option_stands(monkeypatch):
    name = "xla_gpu_all_gather_combine_threshold_bytes"
    assert name in compiler_options(GPUS)
    monkeypatch.setenv("XLA_FLAGS", f"--{name}=256")
    assert name not in compiler_options(GPUS)


@pytest.mark.parametrize(("mesh", "expected"), [("auto", (2, 1)), ("fsdp=-1", (1, 2))])
def test_a_scorer_replicates_unless_told_otherwise(mesh, expected, tiny):
    engine = InferenceEngine(tiny("llama", "sequence"), mesh=mesh, cpu_devices=2)
    assert MeshShape.of(engine.mesh) == MeshShape(*expected)


def test_a_batch_counts_examples_of_which_a_record_may_have_several(tiny, tmp_path):
    outputs = [{"response": f"It is {i}.", "label": i == 2} for i in range(5)]
    records = [{"input": f"Question {i}?", "outputs": outputs} for i in range(4)]
    changes = {"objective.name": "verifier", "train.batch_size": 4}
    job = runs.TrainingJob(
        runs.config(tiny(), records, tmp_path, changes), runs.runtime.start("dp=1", 1)
    )
    assert [len(job.items(step)) for step in range(job.steps)] == [4] * 5


@pytest.mark.parametrize(("other", "tasks_in_an_id"), [("retail", 2), ("airline", 1)])
def test_two_files_with_equal_task_ids_train_and_validate_as_their_own_tasks(
    other, tasks_in_an_id, tiny, tmp_path
):
    for file, domain in (("a", "airline"), ("b", other)):
        asked = [{"role": "user", "content": f"{domain} {task}"} for task in range(3)]
        reply = {"role": "assistant", "content": f"try {file}"}
        records = [
            {"task_id": task, "reward": trial, "messages": [asked[task], reply]}
            for task in range(3)
            for trial in range(2)
        ]
        runs.write_jsonl(tmp_path / f"{file}.jsonl", records)
    changes = {"objective.name": "verifier", "data.valid_fraction": 0.3, "train.max_steps": 1}
    config = runs.config(
        tiny(), f"{tmp_path}/a.jsonl,{tmp_path}/b.jsonl", tmp_path / "run", changes
    )
    summary, sets = jaxrm.train(config), runs.start(config)[0].sets
    tasks = [set(sets[name].column("prompt_key")) for name in ("train", "valid")]
    assert [len(keys) for keys in tasks] == [2 * tasks_in_an_id, tasks_in_an_id]
    assert "valid/best_of_2" in summary and ("valid/best_of_4" in summary) == (other == "airline")
