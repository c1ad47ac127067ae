"""The whole command: in this process, in two, and with something broken."""

import json

import pytest
from local_runs.processes import Children, free_port

import jaxrm
from jaxrm.cli.doctor import Options
from tests import runs
from tests.doctor import faults
from tests.manual import outputs, pages

PAGE = pages.ROOT / "docs/gpu.md"


def statuses(out):
    report = json.loads(out)
    assert report["ok"] == all(check["ok"] for check in report["checks"])
    return {check["name"]: check["status"] for check in report["checks"]}


def names(out, status):
    return {name for name, found in statuses(out).items() if found == status}


def doctors(tmp_path, outputs, *hooks):
    """One process for each of `outputs`."""
    count, port = len(outputs), free_port()
    commands = [
        ["doctor", "--json", "--cpu-devices=1", f"--output={output}", f"--hosts.count={count}"]
        + [f"--hosts.coordinator=127.0.0.1:{port}", f"--hosts.index={i}"] * (count > 1)
        for i, output in enumerate(outputs)
    ]
    with Children(commands, tmp_path / "logs", [faults.no_attention, *hooks]) as children:
        return children.wait()


@pytest.mark.slow
def test_a_sound_machine_passes_and_its_output_is_left_as_it_was(tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.json").write_text("mine")
    _, text, shown = pages.block_with(PAGE, "jaxrm doctor --mesh")
    ((_, *argv),) = pages.calls(text.replace("runs/new", str(tmp_path)))
    status, out, err = runs.command(capsys, *argv, "--json")
    assert status == 0, err
    counts = (f"{len(names(out, s))} {s}" for s in ("passed", "failed", "skipped"))
    *lines, total = shown.splitlines()
    assert outputs.missing_lines("\n".join(lines), err) == [] and total == ", ".join(counts)
    assert names(out, "skipped") == {"attention/cudnn", "bandwidth/cp"}
    assert names(out, "passed") == {
        *("versions", "devices", "attention/portable", "attention/pallas", "matmul"),
        "attention/mosaic",
        *("bandwidth/dp", "bandwidth/fsdp", "bandwidth/tp", "output", "train", "resume", "export"),
    }
    assert [line.split()[:2] for line in err.splitlines()] == [
        [found, name] for name, found in statuses(out).items()
    ]
    assert {path.name for path in tmp_path.rglob("*")} == {"checkpoints", "config.json"}
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.slow
def test_faults_in_one_of_two_processes_fail_both_and_stop_nothing(tmp_path):
    outputs = [tmp_path / "new" / "first", tmp_path / "new" / "second"]
    primary, other = doctors(tmp_path, outputs, faults.wrong_products_in_process_1)
    assert (primary.status, other.status) == (1, 1), (primary, other)
    assert names(primary.out, "failed") == {"matmul", "output"} and other.out == ""
    assert names(primary.out, "passed") >= {"bandwidth/dp", "train", "resume", "export"}
    assert primary.err.count("In process 1") == 2 and "shared file system" in primary.err
    assert not (tmp_path / "new").exists()


def test_a_check_that_hangs_is_reported_with_those_before_it(tmp_path):
    (ending,) = doctors(tmp_path, [tmp_path / "new"], faults.hang_in_training)
    assert ending.status == 1 and "no answer" in ending.err, ending
    assert names(ending.out, "failed") == {"train"} and "output" in names(ending.out, "passed")
    assert not (tmp_path / "new").exists()


def test_a_process_that_never_comes_is_reported(tmp_path):
    flags = f"--hosts.coordinator=127.0.0.1:{free_port()} --hosts.count=2 --hosts.index=0"
    command = ["doctor", "--json", "--cpu-devices=1", "--timeout=1", *flags.split()]
    with Children([command], tmp_path, []) as children:
        (ending,) = children.wait()
    assert ending.status == 1 and "from another process" in ending.err, ending
    assert statuses(ending.out) == {"devices": "failed"}


def test_sigterm_leaves_nothing_behind(tmp_path):
    (ending,) = doctors(tmp_path, [tmp_path / "new"], faults.sigterm_in_training)
    assert ending.status == 143 and "writable" in ending.err, ending
    assert not (tmp_path / "new").exists()


def test_a_library_that_cannot_be_imported_fails_only_what_needs_it(tmp_path):
    (ending,) = doctors(tmp_path, [tmp_path], faults.no_flax)
    assert ending.status == 1 and "flax" in ending.err, ending
    assert names(ending.out, "failed") == {"train"}
    assert names(ending.out, "skipped") >= {"resume", "export"}


@pytest.mark.parametrize("flag", ["--mesh=dp=3", "--timeout=0", "--hosts.count=2"])
def test_a_wrong_flag_is_a_mistake_and_not_a_finding(flag, capsys):
    status, out, err = runs.command(capsys, "doctor", "--json", flag)
    assert (status, out) == (2, "") and "jaxrm: error" in err


def test_the_flags_default_as_those_of_train():
    for name in ("mesh", "cpu_devices", "hosts", "output"):
        assert getattr(Options(), name) == getattr(jaxrm.Config(), name)
