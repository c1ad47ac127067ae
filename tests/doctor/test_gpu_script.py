"""The script for a GPU, with small programs as its stages, and the benchmarks' own checks."""

import json

import gpu_all
import numpy as np
import psutil
import pytest
from gpu_suite import child, figures, workloads

STARTS_A_CHILD_AND_HANGS = """
import json, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
print(json.dumps({"child": child.pid}))
child.wait()
"""


def test_a_stage_that_hangs_or_fails_keeps_its_figures_and_stops_no_other(tmp_path):
    stages = {
        "hangs": gpu_all.Stage(["-c", STARTS_A_CHILD_AND_HANGS], limit=3),
        "fails": gpu_all.Stage(["-c", "raise SystemExit('broken')"]),
        "works": gpu_all.Stage(["-c", "print('{\"rate\": 3}')"]),
        "lacks": gpu_all.Stage(["-c", ""], ("no_such_library",)),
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


def test_the_limit_for_all_stages_stops_one_and_starts_no_other(tmp_path, capsys):
    waits = gpu_all.Stage(["-c", "import signal; signal.pause()"])
    assert not gpu_all.run({"first": waits, "second": waits}, 0.5, gpu_all.Record(tmp_path))
    assert "== first: out of time; second: not started" in capsys.readouterr().out


def test_a_side_that_breaks_off_is_reported_as_failed(tmp_path):
    work = workloads.Workload("steps", "", str(tmp_path), tiny=True, vocab_size=8)
    (found,) = child.in_child("absent.steps", work)
    assert found["side"] == "absent.steps" and "gpu_suite.absent" in found["failed"]


def test_a_peer_is_compared_with_the_line_of_jaxrm_that_did_the_same():
    ours = {"side": "jaxrm", "what": "a", "seconds": [1, 2, 9], "work": 10, "tokens": 100}
    other = ours | {"what": "b", "seconds": [7]}
    peer = {"side": "peer", "what": "a", "seconds": [3], "work": 5, "tokens": 75, "unit": "pairs"}
    *own, found = figures.compared([ours, other, peer])
    assert not any("jaxrm_lead" in line for line in own)
    assert found["pairs_per_second"] == pytest.approx(5 / 3)
    assert (found["jaxrm_lead"], found["jaxrm_lead_per_token"]) == pytest.approx((3, 2))


@pytest.mark.parametrize(
    ("results", "agrees"),
    [
        ({"loss": 0.701, "scores": [1, -2.02]}, True),
        ({"loss": 0.75, "scores": [1, -2]}, False),
        ({"loss": 0.7, "scores": [-2, 1]}, False),
        ({"loss": 0.7, "scores": [1, np.nan]}, False),
    ],
)
def test_a_peer_with_other_results_fails_the_comparison(results, agrees):
    ours = {"side": "a", "what": "", "seconds": [1], "results": {"loss": 0.7, "scores": [1, -2]}}
    _, found = figures.compared([ours, ours | {"side": "b", "results": results}])
    assert ("failed" not in found) == agrees


def test_in_the_benchmarks_rows_a_token_sees_as_many_keys_as_its_text_has_so_far():
    index = np.arange(1024)
    for row in workloads.rows(1024).values():
        sees = (index <= index[:, None]) & (index[:, None] < row.subtree_end)
        np.testing.assert_array_equal(sees.sum(1), row.positions + 1)
        assert (row.positions > 0).mean() > 0.9
