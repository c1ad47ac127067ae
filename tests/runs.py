"""Small records, configs and runs."""

import json
import random

import numpy as np

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.cli.main import main
from jaxrm.hf.reading import moe_tensors
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import whole
from jaxrm.training.job import TrainingJob
from jaxrm.training.resume import load_trainer

WORDS = ["red", "green", "blue", "cat", "dog", "one", "two", "sun", "rain", "up", "down", "x"]


def words(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def pairs(count, seed=0):
    """Pairs of unequal lengths. Several have the same prompt."""
    rng = random.Random(seed)
    prompts = [f"Q{i}: {words(rng, 4, 8)}?" for i in range(count // 2 + 1)]
    return [
        {
            "prompt": rng.choice(prompts),
            "chosen": f" yes {words(rng, 0, 4)}",
            "rejected": f" no {words(rng, 0, 4)}",
        }
        for _ in range(count)
    ]


def values(count, seed=0):
    """Labelled texts, in runs of three of which each starts with the one before."""
    rng, records, text = random.Random(seed), [], ""
    for i in range(count):
        text = (text if i % 3 else f"P{i}: {words(rng, 3, 5)}") + f"\n{words(rng, 1, 3)}"
        records.append({"prompt_answer": text, "label": round(rng.random(), 2)})
    return records


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def config(model, records, output, changes=()):
    """One device and rows of at most 128 slots, unless `changes` says otherwise."""
    is_value = isinstance(records, list) and "label" in records[0]
    settings = {
        "model.name": str(model),
        "data.train": records,
        "data.max_length": 128,
        "objective.name": "regression" if is_value else "bradley_terry",
        "train.batch_size": 7,
        "train.micro_batch_tokens": 128,
        "optim.lr": 1e-3,
        "output": str(output),
        "cpu_devices": 1,
    }
    return jaxrm.Config().override(settings | dict(changes))


def on_mesh(mesh):
    """The settings for a mesh such as `dp=2,fsdp=4`."""
    devices = int(np.prod([int(part.split("=")[1]) for part in mesh.split(",")]))
    return {"mesh": mesh, "cpu_devices": devices}


def metrics(output, key="loss"):
    return [line[key] for line in RunFolder(output).read_metrics() if key in line]


def start(config):
    """A job, its first state and its frozen weights."""
    job = TrainingJob(config, runtime.start(config.mesh, config.cpu_devices))
    trainer, _ = load_trainer(job, RunFolder(config.output))
    return job, trainer.state, trainer.frozen


def first_gradients(config):
    """The job, the first step's figures, and its gradient under our names, unpadded."""
    job, state, frozen = start(config)
    totals, sums = job.stepper.gradients(state, frozen, job.prepare(0))
    gradients = {
        name: np.asarray(totals[name]).sum(0)[whole(slot.shape)]
        for name, slot in job.definition.trainable.items()
    }
    return job, {name: sum(np.float64(s[name]) for s in sums) for name in sums[0]}, gradients


def assert_decoder_gradients(job, gradients, torch_model, atol=1e-5):
    """Each of our trainable decoder weights has the gradient that `torch_model` holds."""
    theirs = dict(torch_model.named_parameters())
    if not job.definition.spec.tied and torch_model.get_output_embeddings() is not None:
        head = torch_model.get_output_embeddings().weight
        theirs[f"{job.definition.base.family.lm_head}.weight"] = head
    links = {
        name: link for name, link in job.definition.weight_mappings.items() if name in gradients
    }
    assert links
    theirs = {n: Tensor.of(p.grad.numpy()) for n, p in theirs.items() if p.grad is not None}
    theirs = moe_tensors.split(
        theirs, job.definition.base.family, job.definition.spec, "the reference"
    )
    joined = {}  # A fused tensor is the sum of its slices.
    for name, link in links.items():
        for their_name, ours in link.hf_tensors(gradients[name].__getitem__):
            joined[their_name] = joined.get(their_name, 0) + ours
    for name, ours in joined.items():
        expected = theirs[name].whole()
        np.testing.assert_allclose(ours, expected, atol=atol, rtol=1e-4, err_msg=name)


def command(capsys, *argv):
    """Run `jaxrm ...` in this process. Returns its exit status, stdout and stderr."""
    capsys.readouterr()
    try:
        main([str(argument) for argument in argv])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()
