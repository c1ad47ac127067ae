"""Measure steps: their lines of metrics, and a trace of a few for XProf or Perfetto."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrm.forest.packing import Packing
from jaxrm.training.job import TrainingJob
from jaxrm.training.step import Report

PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}
"""Dense 16-bit rates from the vendor's data sheets. For other devices the rate is measured."""
SKIPPED_STEPS = 5
"""The steps before a trace, from the start or the resume, in which the run settles."""
TRACED_STEPS = 3


class Meter:
    """Turns steps' reports into lines of metrics, in a thread, so that the loop need not wait."""

    def __init__(self, job: TrainingJob) -> None:
        self._flops_per_token = job.definition.flops_per_token
        self._metrics = job.stepper.metrics
        self._peak = _peak_flops(job)
        self._steps_per_epoch = job.order.steps_per_epoch
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="metrics")
        self._pending: collections.deque[concurrent.futures.Future] = collections.deque()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def submit(self, step: int, lr: float, packing: Packing, report: Report) -> None:
        self._pending.append(self._thread.submit(self._line, step, lr, packing, report))

    def lines(self, leaving: int) -> Iterator[dict[str, Any]]:
        """Yield the oldest lines, until only `leaving` steps are still on their way."""
        while len(self._pending) > leaving:
            yield self._pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _line(self, step: int, lr: float, packing: Packing, report: Report) -> dict[str, Any]:
        metrics = self._metrics(report)
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        return {
            "step": step,
            **metrics,
            "lr": lr,
            "epoch": round(step / self._steps_per_epoch, 6),
            "records": len(packing.items),
            "tokens": packing.tokens,
            "tokens_saved": packing.text_tokens - packing.tokens,
            "row_fill": packing.tokens / packing.slots,
            "micro_batches": len(packing.batches),
            "seconds": seconds,
            "tokens_per_second": packing.tokens / seconds,
            "utilization": packing.tokens * self._flops_per_token / seconds / self._peak,
        }


def _peak_flops(job: TrainingJob) -> float:
    """Return the mesh's peak FLOPs a second, for the MFU. Emulated devices share their cores."""
    device = job.mesh.local_devices[0]
    on_cpu = device.platform == "cpu"
    count = jax.process_count() if on_cpu else job.mesh.size
    listed = [rate for kind, rate in PEAK_TFLOPS.items() if kind in device.device_kind]
    if listed and job.dtype != jnp.float32:
        return count * listed[0] * 1e12
    size, dtype = (1024, jnp.float32) if on_cpu else (4096, job.dtype)
    square = jnp.ones((size, size), dtype, device=device)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jnp.matmul(square, square, precision="highest").block_until_ready()
        times.append(time.perf_counter() - start)
    return count * 2 * size**3 / min(times)


def traced(steps: range, folder: Path, settle: Callable[[], object]) -> Generator[int, None, None]:
    """Yield `steps`, with the profiler on while the caller takes a few, or until it is closed.

    `settle` waits for the devices, so that the trace holds those steps whole and no others.
    """
    first = max(min(SKIPPED_STEPS, len(steps) - TRACED_STEPS), 0)
    yield from steps[:first]
    if steps:
        settle()
        with jax.profiler.trace(folder):
            yield from steps[first : first + TRACED_STEPS]
            settle()
    yield from steps[first + TRACED_STEPS :]
