"""The script for a GPU, with small programs as its stages, and the benchmarks' own checks."""

import json

import gpu
import gpu_all
import gpu_attention
import numpy as np
import psutil
from gpu_suite import workloads

STARTS_A_CHILD_AND_HANGS = """
import json, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
print(json.dumps({"child": child.pid}))
child.wait()
"""


def test_a_stage_that_hangs_or_fails_keeps_its_figures_and_stops_no_other(tmp_path):
    stages = {
        "hangs": gpu_all.Stage(5, ["-c", STARTS_A_CHILD_AND_HANGS]),
        "fails": gpu_all.Stage(60, ["-c", "raise SystemExit('broken')"]),
        "works": gpu_all.Stage(60, ["-c", "print('{\"rate\": 3}')"]),
        "lacks": gpu_all.Stage(0, ["-c", ""], ("no_such_library",)),
    }
    assert not gpu_all.run(stages, 125, gpu_all.Record(tmp_path))
    lines = list(map(json.loads, (tmp_path / "figures.jsonl").read_text().splitlines()))
    endings = {line["stage"]: line["ending"] for line in lines if "ending" in line}
    assert endings == {
        "hangs": "out of time",
        "fails": "failed",
        "works": "passed",
        "lacks": "skipped",
    }
    assert lines[-1]["reason"] == "no_such_library is not installed"
    assert {"stage": "works", "rate": 3} in lines
    assert "broken" in (tmp_path / "log.txt").read_text()
    left = [p for p in psutil.process_iter(["status"]) if p.pid == lines[0]["child"]]
    assert all(p.info["status"] == psutil.STATUS_ZOMBIE for p in left)


def test_a_peer_with_another_loss_fails_the_comparison():
    ours, work = {"side": "a", "seconds": [1, 2], "first_loss": 0.7}, workloads.WORKLOADS["hh"]
    peer = {"side": "b", "seconds": [3, 6], "first_loss": 0.701}
    found = gpu.described(peer, ours, work)
    assert found["jaxrm_lead"] == 3 and "failed" not in found
    assert "failed" in gpu.described(peer | {"first_loss": 0.75}, ours, work)


def test_a_kernel_with_another_gradient_fails_the_comparison():
    earlier = {"portable": {"side": "portable", "seconds": [6], "sample": [[1, 2], [3, 4]]}}
    kernel = {"side": "pallas", "seconds": [2], "sample": [[1, 2], [3, 4.01]]}
    found = gpu_attention.described(kernel, earlier)
    assert found["kernel_lead_over_portable"] == 3 and "failed" not in found
    assert "failed" in gpu_attention.described(kernel | {"sample": [[1, 2], [3, 5]]}, earlier)


def test_in_the_benchmarks_rows_a_token_sees_as_many_keys_as_its_text_has_so_far():
    index = np.arange(1024)
    for row in workloads.rows(1024).values():
        sees = (index <= index[:, None]) & (index[:, None] < row.subtree_end)
        np.testing.assert_array_equal(sees.sum(1), row.positions + 1)
        assert (row.positions > 0).mean() > 0.9
