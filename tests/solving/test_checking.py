"""A user's checker, in processes of its own."""

import subprocess
import sys

import psutil
import pytest

from jaxrm import RunError, UserError
from jaxrm.solving import check_pool
from tests.inference.servers import wait_until
from tests.solving.scripted import label, verdicts

CHECKER = """
import multiprocessing, os, subprocess, time

def double(number):
    return 2 * number

def start_children(folder):
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    forked.start()
    for pid in os.getpid(), forked.pid, subprocess.Popen(["sleep", "600"]).pid:
        open(f"{folder}/{pid}.pid", "w").close()

def check(record, response):
    print("noise")
    if response in ("hang", "crash"):
        start_children(record["folder"])
        time.sleep(600) if response == "hang" else os._exit(1)
    if response in ("fork", "spawn"):
        with multiprocessing.get_context(response).Pool(1) as pool:
            return pool.map(double, [2]) == [4]
    return {"yes": record["mine"] == [1], "no": False, "vague": "True"}[response]
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "mine.py").write_text(CHECKER)
    return f"{tmp_path}/mine.py:check"


def all_have_ended(folder, count):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(path.stem) for path in folder.glob("*.pid")]
    return len(pids) == count and not any(map(runs, pids))


def test_a_checker_that_raises_hangs_or_dies_is_counted_and_named(check, tmp_path, caplog, capfd):
    record = {"question": "Q?", "mine": [1], "folder": str(tmp_path)}
    script = {"": ["hang", "yes", "crash", "raise", "vague", "no"]}
    (line,) = label(script, [record], check, samples=6, check_timeout=2).line
    assert {o["response"]: o["label"] for o in line["outputs"]} == {"yes": True, "no": False}
    for said in ("timed out after 2 s", "process died", "KeyError", "returned 'True'", "4 checks"):
        assert said in caplog.text
    assert capfd.readouterr().out == ""
    wait_until(lambda: all_have_ended(tmp_path, 6))
    with pytest.raises(RunError, match="failed on every solution"):
        verdicts(["raise"], record, check=check)
    with pytest.raises(UserError, match="no function other"):
        verdicts(["yes"], record, check=check.replace(":check", ":other"))


def test_a_checker_may_use_multiprocessing(check):
    assert verdicts(["fork", "spawn"], check=check, check_timeout=120) == [True, True]


def test_a_checkers_processes_end_when_jaxrm_is_killed(check, tmp_path):
    call = [{"folder": str(tmp_path)}, "hang"]
    program = f"from {check_pool.__name__} import *; ProcessPool({check!r}, 600).map([{call}])"
    with subprocess.Popen([sys.executable, "-c", program]) as jaxrm:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 3)
        jaxrm.kill()
    wait_until(lambda: all_have_ended(tmp_path, 3))
