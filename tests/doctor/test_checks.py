"""Each check fails when what it checks is broken."""

import contextlib

import jax
import pytest
from packaging.markers import Marker
from packaging.requirements import Requirement

from jaxrm.doctor import attention, machine
from jaxrm.errors import RunError
from jaxrm.nn.attention import check
from jaxrm.parallel import runtime


@pytest.mark.parametrize(("python", "oldest"), [("3.11", 8), ("3.12", 10), ("3.13", 10)])
def test_the_bounds_allow_no_flax_that_fails_on_the_newest_jax(python, oldest, monkeypatch):
    """Flax 0.12.8 and 0.12.9 import `hijax.HiPrimitive`, which JAX 0.11.2 lacks."""
    evaluate = Marker.evaluate
    monkeypatch.setattr(
        Marker, "evaluate", lambda m, e: evaluate(m, e | {"python_version": python})
    )
    bounds = [needed.specifier for needed in machine.requirements() if needed.name == "flax"]
    assert min(n for n in range(13) if all(f"0.12.{n}" in bound for bound in bounds)) == oldest


def test_versions_outside_the_bounds_and_missing_packages_are_named(monkeypatch):
    assert {"jax", "flax"} <= {needed.name for needed in machine.requirements()}
    requirements = list(map(Requirement, ["jax<0.4", "numpy>=2", "jaxrm-has-no-such-need"]))
    installed = machine.installed()
    monkeypatch.setattr(machine, "requirements", lambda: requirements)
    result = machine.versions()
    assert result.status == "failed" and "numpy" not in result.summary
    assert f"jax is {installed['jax']}, and jaxrm needs jax<0.4" in result.summary
    assert "jaxrm-has-no-such-need is missing" in result.summary


def test_a_gpu_that_jax_does_not_use_fails_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    mesh = runtime.start("fsdp=1", 1)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    assert machine.devices(mesh).status == "passed"
    jax.config.update("jax_platforms", None)
    try:
        result = machine.devices(mesh)
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert result.status == "failed" and "cuda12" in result.summary


def test_a_path_with_right_values_and_a_wrong_gradient_fails(monkeypatch):
    attend = check.tree_attention

    def no_gradient_for_keys(q, k, *rest, backend, **settings):
        k = k if backend == "portable" else jax.lax.stop_gradient(k)
        return attend(q, k, *rest, backend="portable", **settings)

    monkeypatch.setattr(check, "tree_attention", no_gradient_for_keys)
    uncached = check.compare_with_portable.__wrapped__
    monkeypatch.setattr(attention, "compare_with_portable", uncached)
    result = attention.check(runtime.start("fsdp=1", 1), "pallas")
    (errors,) = result.metrics["errors"].values()
    assert result.status == "failed" and errors["dk"] == 1 and errors["values"] < 1e-5


def test_words_that_change_on_the_way_fail_the_axis(monkeypatch):
    mesh, gather = runtime.start("dp=2,fsdp=3", 6), jax.lax.all_gather
    assert machine.bandwidth(mesh, "fsdp").metrics["devices"] == 3
    monkeypatch.setattr(jax.lax, "all_gather", lambda *a, **k: gather(*a, **k).at[5].add(1))
    with pytest.raises(RunError, match="6 of the words"):
        machine.bandwidth(mesh, "fsdp")


def test_an_output_that_is_a_file_is_refused_and_kept(tmp_path):
    (tmp_path / "file").write_text("mine")
    with contextlib.ExitStack() as cleanup, pytest.raises(RunError, match="Can't write to"):
        machine.shared_folder(tmp_path / "file" / "run", cleanup)
    assert (tmp_path / "file").read_text() == "mine"
