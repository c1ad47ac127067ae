"""A run compiles while its weights load, and nothing once it has started. No test is timed."""

import collections
import functools
import json
import threading

import jax
import pytest
from local_runs.faults import before
from local_runs.inputs import small_run
from local_runs.processes import Topology, train

import jaxrm
from jaxrm.parallel import compiling, placement
from jaxrm.parallel.runtime import Hardware
from jaxrm.training import optimizer, programs
from jaxrm.training.loop import Loop

COMPILED = "/jax/core/compile/backend_compile_duration"
"""JAX reports this also for a program that it finds in the cache on disk."""
STEP_PROGRAMS = ("jit(_accumulate)", "jit(_update)", "jit(_on_device)")


class Compiles:
    """The names of the programs that were compiled before the first step, and from then on."""

    def __init__(self):
        self.early, self.late, self.used = [], [], set()
        self.started, self.has_gradient_program = False, threading.Event()

    def note(self, event, seconds, fun_name="", **_):
        if event == COMPILED:
            (self.late if self.started else self.early).append(fun_name)
            if fun_name == STEP_PROGRAMS[0]:
                self.has_gradient_program.set()

    def watching(self, take_step):
        def watched(loop, step, batch):
            self.used |= {own.shape for own in batch.packing.batches}
            self.shapes, count = loop.job.forward.shapes, len(self.early)
            take_step(loop, step, batch)
            self.late += [name for name in self.early[count:] if name in STEP_PROGRAMS]
            self.started = True

        return watched


@pytest.fixture
def compiles(monkeypatch):
    found = Compiles()
    monkeypatch.setattr(Loop, "_take_step", found.watching(Loop._take_step))
    jax.monitoring.register_event_duration_secs_listener(found.note)
    yield found
    jax.monitoring.unregister_event_duration_listener(found.note)


@pytest.fixture
def settings(tmp_path):
    changes = {"output": tmp_path / "run", "train.max_steps": 5, "cpu_devices": 1}
    return small_run(tmp_path) | changes


def test_a_short_run_compiles_only_what_it_uses_while_weights_load(settings, compiles, monkeypatch):
    def place(*args, place=placement._place):
        assert compiles.has_gradient_program.wait(300), "Nothing compiled while the weights waited."
        return place(*args)

    monkeypatch.setattr(placement, "_place", place)
    monkeypatch.setattr(optimizer, "AHEAD", 2)
    optimizer._shares.cache_clear()
    changes = {
        "train.micro_batch_tokens": 256,
        "train.batch_size": 7,
    }
    try:
        jaxrm.train(jaxrm.Config().override(settings | changes))
    finally:
        optimizer._shares.cache_clear()
    assert compiles.late == []
    assert 1 < len(compiles.used) == compiles.early.count(STEP_PROGRAMS[0]) < len(compiles.shapes)


def test_a_long_run_compiles_every_shape_for_pairs_that_straddle(settings, compiles, monkeypatch):
    """Only the first step is packed in advance, and no pair of its own is too long for a row."""
    monkeypatch.setattr(programs, "SURVEYED_STEPS", 1)
    monkeypatch.setenv(compiling.THREADS_VARIABLE, "0")
    long = {"prompt": " a", "chosen": " b" * 120, "rejected": " c" * 120}
    with open(settings["data.train"], "a") as file:
        print(json.dumps(long), file=file)
    changes = {"train.micro_batch_tokens": 128, "data.max_length": 128, "data.valid": ""}
    jaxrm.train(jaxrm.Config().override(settings | changes))
    assert compiles.late == []
    counts = collections.Counter(compiles.early)
    assert [counts[name] for name in STEP_PROGRAMS] == [2, 1, 2] and len(compiles.shapes) == 2


def test_a_critic_on_an_accelerator_compiles_its_shapes_together(settings, compiles, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda mesh: Hardware("tpu", 1 << 30))
    critic = jaxrm.Critic(
        settings["model.name"], dtype="float32", micro_batch_tokens=128, cpu_devices=1
    )
    rollouts = [
        {"prompt_ids": [3 + i], "response_ids": [4] * 39, "returns": [0.5] * 39} for i in range(3)
    ]
    for count in (3, 1):  # They fill 128 slots, and then 64.
        assert len(critic.values(rollouts[:count])) == count
        assert critic.update(rollouts[:count])["tokens"] > 32 * count
        compiles.started = True
    assert compiles.late == []
    assert [compiles.early.count(name) for name in STEP_PROGRAMS] == [2, 1, 2]


def note_late_compiles(log, index):
    def note(event, seconds, fun_name="", **_):
        if event == COMPILED:
            with log.open("a") as file:
                print(fun_name, file=file)

    @functools.cache
    def begin():
        log.touch()
        jax.monitoring.register_event_duration_secs_listener(note)

    before("jaxrm.training.loop:Loop._after_step", lambda *_: begin())


def test_two_processes_compile_nothing_after_the_first_step_of_dpo(settings, tmp_path):
    dpo = {"objective.name": "dpo", "model.head_dropout": 0, "model.head_init": "zero"}
    log = tmp_path / "late"
    endings = train(
        settings | dpo, Topology("dp=2", 2, 2), functools.partial(note_late_compiles, log)
    )
    assert [ending.status for ending in endings] == [0, 0], endings[0].err
    assert set(log.read_text().split()) <= {"jit(_identity_fn)"}  # Orbax's barrier in a save.


def test_a_failed_compile_is_raised_by_the_waiting_thread():
    def lowered():
        yield jax.jit(lambda x: x @ x).lower(jax.ShapeDtypeStruct((2, 3), "float32"))

    compiler = compiling.BackgroundCompiler()
    compiler.start(lowered())
    with pytest.raises(TypeError, match="dot_general"):
        compiler.wait()
    compiler.close()
