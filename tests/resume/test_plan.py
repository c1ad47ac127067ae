"""`jaxrm plan`"""

import collections
import importlib.util
import json
import shlex

import jax
import pytest
import transformers

from jaxrm.parallel import runtime
from jaxrm.parallel.placement import zeros
from jaxrm.parallel.sharding import MeshShape
from jaxrm.training.job import TrainingJob
from jaxrm.training.plan import Plan
from tests import runs
from tests.resume import states

GIB = 1 << 30


@pytest.fixture
def plan(capsys, monkeypatch):
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    return lambda *flags: runs.command(capsys, "plan", *flags)


@pytest.fixture
def mistral(tmp_path):
    """The recipe, with a folder that holds nothing but Mistral-7B's `config.json`."""
    transformers.MistralConfig(vocab_size=32001).save_pretrained(tmp_path)
    return ["--config", "vm_mistral", "--model.name", tmp_path]


def test_mistral_fits_8_devices_of_80_gb(plan, mistral):
    status, out, _ = plan(*mistral, "--devices", 8, "--memory", "80GB", "--json")
    report = json.loads(out)
    sizes, weights = report["bytes"], report["trainable_weights"]
    assert status == 0 and report["fits"] and report["compiled"] is None
    assert sizes["usable"] == pytest.approx(0.9 * 0.9 * 80 * GIB)
    published = 7_241_732_096
    assert weights == published + 2 * 4096 + 32001 + 1  # One more token, and the head.
    tensors = 32 * 9 + 5  # The optimizer keeps a step count for each.
    assert sizes["checkpoint"] == 12 * weights + 4 * tensors
    assert sizes["weights"] == sizes["accumulator"] == pytest.approx(4 * weights / 8, rel=1e-3)
    unrolled = 2 * 32 * 218_103_808  # The layers' gathered weights, which a CPU does not keep.
    assert sizes["compiled_corrected"] - unrolled < sizes["compiled"]
    assert 0.6 < sizes["compiled_corrected"] / sizes["activations"] <= 1


def test_a_mesh_whose_state_alone_is_too_large_is_not_listed(plan, mistral):
    # On dp=8 the state takes 60.7 GiB, and such a card can use 58.3.
    _, out, _ = plan(*mistral, "--devices", 8, "--memory", "72GB", "--no-compile", "--json")
    meshes = [other["mesh"] for other in json.loads(out)["meshes"]]
    assert "dp=2,fsdp=4,tp=1" in meshes and "dp=8,fsdp=1,tp=1" not in meshes


def test_one_device_of_24_gb_is_refused_with_alternatives_that_fit(plan, mistral):
    small = [*mistral, "--devices", 1, "--memory", "24GB", "--no-compile"]
    status, out, err = plan(*small)
    assert status == 2 and "does not fit" in err and "that fit: none" in out
    lines = out.partition("Each of these would fit:\n")[2].splitlines()
    offered = [line.strip().split("  ")[0] for line in lines]
    assert offered[0].startswith("--devices ")
    assert "--model.tune lora --model.quantize nf4" in offered
    status, out, _ = plan(*small, *shlex.split(offered[-1]))
    assert status == 0 and "It fits" in out and "compiled step" not in out


def test_the_verdict_is_printed_before_the_step_is_traced(plan, mistral, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Plan, "lower", interrupted)
    status, out, err = plan(*mistral, "--devices=8", "--memory=80GB", "--data.max_length=262144")
    assert status == 130 and "Compiling the step" in err
    assert "On the mesh dp=1,fsdp=1,cp=8,tp=1" in out and "It fits" in out


@pytest.mark.parametrize(
    "changes",
    [
        runs.on_mesh("fsdp=3,tp=2"),
        runs.on_mesh("dp=2,tp=4") | {"model.tune": "lora", "model.quantize": "nf4"},
        runs.on_mesh("dp=3,cp=2") | {"optim.name": "muon"},
        runs.on_mesh("dp=2") | {"optim.name": "adafactor"},
    ],
    ids=["padded", "QLoRA", "Muon", "Adafactor"],
)
def test_the_state_sizes_are_the_bytes_really_held(changes, plan, settings, config):
    status, out, err = plan(*states.flags(settings | changes), "--json", "--no-compile")
    assert status == 0, err
    job, state, frozen = runs.start(config.override(changes))
    trees = {
        "weights": (state.weights, frozen),
        "moments": state.optimizer,
        "accumulator": zeros(job.stepper.abstract_totals()),
    }
    for name, tree in trees.items():
        held = collections.Counter()
        for shard in (s for array in jax.tree.leaves(tree) for s in array.addressable_shards):
            held[shard.device] += shard.data.nbytes
        assert list(held.values()) == [json.loads(out)["bytes"][name]] * job.mesh.size, name


def test_the_checkpoint_size_is_what_the_arrays_take_on_disk(plan, settings, unbroken):
    chunks = [path.stat().st_size for path in unbroken.checkpoints.glob("12/*/*/[0-9]*")]
    _, out, _ = plan(*states.flags(settings), "--cpu-devices=1", "--json", "--no-compile")
    assert json.loads(out)["bytes"]["checkpoint"] == sum(chunks)


def test_training_picks_the_micro_batch_that_the_plan_does(config, monkeypatch):
    """On a device so small that memory decides, and not the data."""
    changes = {"train.micro_batch_tokens": None, "train.batch_size": 23}
    config, hardware = config.override(changes), runtime.Hardware("cpu", 250_000)
    roomy = TrainingJob(config, runtime.start("fsdp=1", 1))
    monkeypatch.setattr(runtime.Hardware, "of", lambda mesh: hardware)
    job, plan = TrainingJob(config, roomy.mesh), Plan.make(config, MeshShape(), hardware)
    assert plan.fits and (job.forward.shapes[0], job.forward.execution) == (
        plan.shape,
        plan.execution,
    )
    assert plan.shape.tokens < roomy.forward.shapes[0].tokens


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="a plugin is installed")
def test_a_card_needs_the_cuda_extra(plan, mistral):
    status, out, err = plan(*mistral, "--gpu", "h100", "--devices", 8)
    assert (status, out) == (2, "") and "jaxrm[cuda12]" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--devices 8", "--memory 80GB"),
        ("--devices 8 --memory lots", "not a size"),
        ("--gpu h100 --mesh dp=2,fsdp=-1", "give fsdp a size"),
        ("--gpu h100 --mesh cp=3", "Valid sizes for cp: 1, 2, 4, 8, 16, 32."),
        ("--devices 0 --memory 80GB", "from 1 to 1024"),
        ("--devices 8 --memory 80GB --mesh dp=3", "needs 3 devices"),
    ],
)
def test_a_mistake_is_named(flags, words, plan, mistral):
    status, out, err = plan(*mistral, *flags.split())
    assert (status, out) == (2, "") and words in err


def test_a_long_run_is_unrolled_where_that_fits_and_a_short_one_is_not(plan, mistral):
    def report(*flags, memory="80GB"):
        flags = [*mistral, "--devices", 8, "--memory", memory, "--no-compile", "--json", *flags]
        return json.loads(plan(*flags)[1])

    long, short = report(), report("--train.max_steps", 100)
    assert long["unrolled"] and not short["unrolled"]
    kept = long["bytes"]["activations"] - short["bytes"]["activations"]
    assert kept == pytest.approx(2 * 32 * 218_103_808, rel=1e-3)
    tight, forced = (report("--train.unroll", way, memory="32GB") for way in ("auto", "always"))
    assert tight["fits"] and not tight["unrolled"] and not forced["fits"]
    assert "--train.unroll never" in [other["flags"] for other in forced["alternatives"]]
