"""Turn steps' reports into lines of metrics, in a thread that waits so that the loop need not."""

import collections
import concurrent.futures
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


class Meter:
    def __init__(self, job: TrainingJob) -> None:
        self._flops_per_token = job.model.flops_per_token
        self._derive = job.objective.derive
        self._peak = _peak_flops(job)
        self._steps_per_epoch = job.order.steps_per_epoch
        self._scales_loss = job.dtype == jnp.float16
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="metrics")
        self._pending: collections.deque[concurrent.futures.Future] = collections.deque()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def submit(self, step: int, lr: float, packing: Packing, report: Report) -> None:
        self._pending.append(self._thread.submit(self._line, step, lr, packing, report))

    def lines(self, leaving: int) -> Iterator[dict[str, Any]]:
        """The oldest lines, until only `leaving` steps are still on their way."""
        while len(self._pending) > leaving:
            yield self._pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _line(self, step: int, lr: float, packing: Packing, report: Report) -> dict[str, Any]:
        sums, grad_norm, loss_scale = jax.device_get(report)
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        loads = [batch.pop("expert_load") for batch in sums if "expert_load" in batch]
        figures = self._derive({n: sum(float(batch[n]) for batch in sums) for n in sums[0]})
        return {
            "step": step,
            "loss": figures.pop("loss"),
            **figures,
            **(_load_figures(np.sum(loads, axis=0)) if loads else {}),
            "grad_norm": float(grad_norm),
            **({"loss_scale": float(loss_scale)} if self._scales_loss else {}),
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


def _load_figures(load: np.ndarray) -> dict[str, float]:
    """From the tokens that chose each expert of each layer. An even load is 1."""
    busiest = load.max(1) / load.mean(1)
    return {
        "expert_load": float(busiest.mean()),
        "expert_load_max": float(busiest.max()),
        "experts_idle": float((load == 0).mean()),
    }


def _peak_flops(job: TrainingJob) -> float:
    """Of the whole mesh. Emulated devices share their process's cores."""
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
