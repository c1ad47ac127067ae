"""Hooks that break one thing in a child process. Each takes the process's index."""

import os
import signal
import sys
import threading


def no_flax(index):
    for name in [
        name
        for name in sys.modules
        if name.startswith(("flax", "jaxrm.nn", "jaxrm.models", "jaxrm.hf"))
    ]:
        del sys.modules[name]
    sys.modules["flax"] = None


def wrong_products_in_process_1(index):
    from jaxrm.doctor import machine

    if index == 1:
        timed = machine._timed

        def spoil(action):
            seconds, result = timed(action)
            return seconds, result * 1.1 if result.ndim == 2 else result

        machine._timed = spoil


def _in_place_of_training(action):
    from jaxrm.doctor import trial

    trial.train = lambda config: action()


def hang_in_training(index):
    from jaxrm.doctor import runner

    check = runner.CheckRunner._check

    def impatient_with_training(self, name, *check_and_arguments):
        self._timeout = 0.5 if name == "train" else self._timeout
        return check(self, name, *check_and_arguments)

    runner.CheckRunner._check = impatient_with_training
    _in_place_of_training(threading.Event().wait)


def sigterm_in_training(index):
    _in_place_of_training(lambda: os.kill(os.getpid(), signal.SIGTERM))


def no_attention(index):
    """It is the same in every process, and slow to compile."""
    from jaxrm.doctor import CheckResult, runner

    runner.CheckRunner._attention = lambda *_: CheckResult("skipped", "")
