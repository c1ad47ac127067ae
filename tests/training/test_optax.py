"""The update on a mesh against plain Optax, which sees each layer's matrices whole and unpadded."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import jaxrm
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all, whole
from jaxrm.parallel.sharding import ParamSpec
from jaxrm.training import optimizer
from jaxrm.training.step import Stepper
from tests import runs

LR, DECAY, FLOAT32 = 0.01, 0.3, np.dtype("float32")
STACK = {"decays": True, "layers": range(2)}
SLOTS = {
    "embed": ParamSpec((131, 130), ("vocab", "embed"), FLOAT32, decays=True),
    "up": ParamSpec((2, 133, 130), ("layers", "mlp", "embed"), FLOAT32, **STACK),
    "experts": ParamSpec((2, 3, 10, 7), ("layers", "experts", "embed", "mlp"), FLOAT32, **STACK),
    "norm": ParamSpec((2, 130), ("layers", None), FLOAT32, layers=range(2)),
    "head": ParamSpec((1, 130), (None, None), FLOAT32, decays=True),
}
STACKED = {"up": 1, "experts": 2, "norm": 1}


def apart(arrays):
    """A leaf for each layer and expert, as in PyTorch."""
    return {
        (name, *at): np.asarray(arrays[name])[whole(param_spec.shape)][at]
        for name, param_spec in SLOTS.items()
        for at in np.ndindex(param_spec.shape[: STACKED.get(name, 0)])
    }


def decays(tree):
    return {key: key[0] != "norm" for key in tree}


def kinds(tree):
    return {key: "muon" if key[0] in ("up", "experts") else "adamw" for key in tree}


ADAMW = optax.adamw(LR, weight_decay=DECAY, mask=decays)
MUON = optax.contrib.muon(LR, weight_decay=DECAY, consistent_rms=0.2)
REFERENCES = {
    "adamw": ADAMW,
    "adafactor": optax.adafactor(
        LR,
        multiply_by_parameter_scale=False,
        weight_decay_rate=LR * DECAY,
        weight_decay_mask=decays,
    ),
    "lion": optax.lion(LR, 0.9, 0.999, weight_decay=DECAY, mask=decays),
    "muon": optax.partition({"muon": MUON, "adamw": ADAMW}, kinds),
    "own": optax.lamb(LR),
}


def draw(seed):
    """The sizes differ by row and by layer, so that a mean over the wrong entries shows."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=s.shape) * rng.uniform(0.1, 3, (*s.shape[:-1], 1))).astype(FLOAT32)
        for name, s in SLOTS.items()
    }


START, GRADIENTS = draw(0) | {"head": np.zeros((1, 130), FLOAT32)}, [draw(1), draw(2), draw(3)]


@functools.cache
def expected(name):
    rule, weights = REFERENCES[name], apart(START)
    state, update = jax.jit(rule.init)(weights), jax.jit(rule.update)
    for gradients in GRADIENTS:
        updates, state = update(apart(gradients), state, weights)
        weights = {key: weights[key] + np.asarray(updates[key]) for key in weights}
    return weights


@pytest.mark.parametrize(("text", "looped"), [("dp=2,fsdp=3", True), ("dp=2,fsdp=2,tp=2", False)])
@pytest.mark.parametrize("name", REFERENCES)
def test_it_equals_optax_on_padded_meshes(name, text, looped, monkeypatch):
    monkeypatch.setattr(optimizer, "LOOP_BYTES", 0 if looped else 1 << 30)
    choice = {"transformation": optax.lamb} if name == "own" else {"name": name}
    mesh = runtime.start(text, runs.on_mesh(text)["cpu_devices"])
    ours = optimizer.Optimizer(jaxrm.OptimConfig(weight_decay=DECAY, **choice), SLOTS, mesh)

    def placed(arrays):
        return place_all(SLOTS, {key: a.__getitem__ for key, a in arrays.items()}, mesh)

    def step(arrays, gradients):
        for key in SLOTS:
            arrays = arrays | ours.apply(key, arrays, gradients[key], 1.0, LR, True)
        return arrays

    arrays = placed(START)
    arrays |= ours.init(arrays)
    step = jax.jit(step, out_shardings={key: array.sharding for key, array in arrays.items()})
    for gradients in GRADIENTS:
        arrays = step(arrays, placed(gradients))

    found = apart(arrays)
    for key, weight in expected(name).items():
        np.testing.assert_allclose(found[key], weight, rtol=0, atol=3e-6, err_msg=str(key))
    assert np.abs(found["head",]).mean() > LR / 2
    for key, param_spec in (SLOTS | ours.param_specs).items():
        array = np.asarray(arrays[key])
        assert np.count_nonzero(array) == np.count_nonzero(array[whole(param_spec.shape)]), key
    if name != "adafactor":  # Its factors are too small to split.
        assert {shard.replica_id for shard in arrays[_first_moment(ours)].addressable_shards} == {0}


def _first_moment(ours):
    return next(key for key in ours.param_specs if key.startswith("up.") and key.endswith(".mu"))


def test_a_config_s_own_transformation_resumes_by_its_structure(tiny, tmp_path):
    def momentum(lr):
        return optax.sgd(lr, momentum=0.9)

    changes = {"optim.transformation": momentum, "train.max_steps": 4, "model.tune": "head"}
    changes |= {"optim.schedule_steps": 4, "optim.lr": 0.1}
    unbroken = runs.config(tiny(), runs.pairs(7), tmp_path / "unbroken", changes)
    broken = unbroken.override({"output": str(tmp_path / "broken")})
    jaxrm.train(unbroken)
    jaxrm.train(broken.override({"train.max_steps": 2}))
    for other, words in ((optax.adam, r"structure.*head\.kernel\.0\.trace"), (None, "is now None")):
        with pytest.raises(jaxrm.UserError, match=words):
            runs.start(broken.override({"optim.transformation": other}))
    assert jaxrm.train(broken)["resumed_from"] == 2
    losses = runs.metrics(broken.output)
    assert losses == runs.metrics(unbroken.output) and losses[-1] < losses[0]


def test_a_transformation_that_would_give_another_result_is_refused():
    def clipped(lr):
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(lr))

    config = jaxrm.OptimConfig(transformation=clipped)
    with pytest.raises(jaxrm.UserError, match="depends on other weights"):
        optimizer.Optimizer(config, SLOTS, runtime.start("fsdp=1", 1))
    with pytest.raises(jaxrm.UserError, match="function of the learning rate"):
        dataclasses.replace(config, transformation=optax.adam(0.1))


@pytest.mark.parametrize("choice", [{}, {"name": "adafactor"}, {"transformation": optax.lamb}])
def test_the_rate_is_in_no_program_so_a_sweep_compiles_once(choice, tiny, tmp_path):
    changes = {f"optim.{name}": value for name, value in choice.items()} | {"model.tune": "head"}
    job, state, _ = runs.start(runs.config(tiny(), runs.pairs(7), tmp_path, changes))

    def programs(lr):
        optim = dataclasses.replace(job.config.optim, lr=lr, weight_decay=0.1)
        stepper = Stepper(job.forward, job.objective, optim)
        update = stepper.update.lower(state, stepper.abstract_totals(), np.float32(lr))
        return update.as_text(), stepper.optimizer.init.lower(state.weights).as_text()

    assert programs(1e-3) == programs(2e-5)
