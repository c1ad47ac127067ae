"""A server compiles while its weights load, and nothing once it is ready. No test is timed."""

import threading

import jax
import pytest

from jaxrm.hf import definition
from jaxrm.planning import sizes
from tests.inference.servers import engine_of, post, serving


@pytest.mark.parametrize("mesh", ["dp=2", "cp=2"])
def test_every_program_compiles_once_and_before_the_server_is_ready(mesh, tiny, monkeypatch):
    compiled, has_program = [], threading.Event()

    def note(event, seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(fun_name)
            if fun_name == "jit(_on_device)":
                has_program.set()

    def place_all(*arguments, place_all=definition.place_all):
        assert has_program.wait(120), "Nothing compiled while the weights waited."
        return place_all(*arguments)

    monkeypatch.setattr(definition, "place_all", place_all)
    monkeypatch.setattr(sizes, "CPU_TOKENS", 384)
    monkeypatch.setattr(sizes, "SERVING", sizes.Ladder((1, 1 / 8), ()))
    model = engine_of(tiny("llama", "sequence"), mesh=mesh, cpu_devices=2, max_length=384)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with serving(model) as client:
            # With `cp`, the longer row has one program for a few read-outs and one for many.
            assert compiled.count("jit(_on_device)") == (3 if mesh == "cp=2" else 2)
            compiled.clear()
            for text in ("a" * 10, "a" * 300):
                post(client, "/pooling", {"input": text})
                post(client, "/score", {"text": text})
            assert compiled == []
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
