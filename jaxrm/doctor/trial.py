"""These checks make a tiny run on the real mesh, which trains, saves, resumes and exports."""

import shutil
import signal
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.run import Config
from jaxrm.doctor import CheckResult, inputs
from jaxrm.inference.scorer import Scorer
from jaxrm.parallel import hosts
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape
from jaxrm.training.run import train

STEPS, SAVED_STEP = 6, 3
VOCAB = 64


class Trial:
    """This is the tiny run. Call `train` first, since `resume` and `export` use its files."""

    def __init__(self, folder: Path, mesh: Mesh, cpu_devices: int | None) -> None:
        self._shape = MeshShape.of(mesh)
        self._run = RunFolder(folder / "run")
        self._dtype = Hardware.of(mesh).compute_type("auto")
        self._tolerance = 1e-5 if self._dtype == np.float32 else 5e-3
        self._pairs = _pairs(max(8, self._shape.data_shards))
        settings = {
            "model.name": str(folder / "model"),
            "data.train": self._pairs,
            "data.test": self._pairs,
            "data.cache_dir": str(folder / "cache"),
            "objective.name": "bradley_terry",
            "train.batch_size": len(self._pairs),
            "train.max_steps": STEPS,
            "train.micro_batch_tokens": 128,
            "optim.lr": 1e-3,
            "checkpoint.every": SAVED_STEP,
            "hosts.count": 1,  # The others, if there are any, have been joined already.
            "output": str(self._run.path),
            "mesh": str(self._shape),
            "cpu_devices": cpu_devices,
        }
        self._config = Config().override(settings)

    def train(self) -> CheckResult:
        """Check that the loss falls, as it must when every step has the same pairs."""
        sizes = {
            "vocab_size": VOCAB,
            "hidden_size": 32 * self._shape.tp,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2 * self._shape.shard_devices,
            "num_key_value_heads": self._shape.tp,
            "head_dim": 64,
        }
        model = Path(self._config.model.name)
        hosts.on_primary(lambda: inputs.save_model(model, sizes, np.dtype(np.float32)))
        self._summary, self._losses = self._train()
        first, last = self._losses[0], self._losses[-1]
        return CheckResult(
            "passed" if last < 0.9 * first else "failed",
            f"{STEPS} steps in {self._dtype.name} took the loss from {first:.3f} to {last:.3f}",
            {"losses": self._losses},
        )

    def resume(self) -> CheckResult:
        """Check that the run repeats its last steps when its last checkpoint is removed."""
        hosts.on_primary(lambda: shutil.rmtree(self._run.checkpoints / str(STEPS)))
        self._summary, losses = self._train()
        start = self._summary["resumed_from"] or 0
        difference = float(np.abs(np.subtract(losses, self._losses)).max())
        return CheckResult(
            "passed" if start == SAVED_STEP and difference <= self._tolerance else "failed",
            f"from step {start}, the losses differ from the unbroken run's by {difference:.1e}",
            {"resumed_from": start, "difference": difference, "tolerance": self._tolerance},
        )

    def export(self) -> CheckResult:
        """Check that the exported files give the loss that the weights on the devices gave."""
        scorer = Scorer(
            self._run.export, mesh=self._config.mesh, cpu_devices=self._config.cpu_devices
        )
        margins = [x["chosen_score"] - x["rejected_score"] for x in scorer.score(self._pairs)]
        loss = np.logaddexp(0, -np.array(margins)).mean()
        difference = float(abs(loss - self._summary["test/loss"]))
        return CheckResult(
            "passed" if difference <= self._tolerance else "failed",
            f"loaded again, its loss differs from the trained model's by {difference:.1e}",
            {"difference": difference, "tolerance": self._tolerance},
        )

    def _train(self) -> tuple[dict[str, Any], list[float]]:
        summary = train(self._config)
        if not summary["finished"]:  # The run took a signal that was meant for the doctor.
            signal.raise_signal(summary["signal"])
        lines = hosts.together(self._run.read_metrics)
        return summary, [np.nan if x["loss"] is None else x["loss"] for x in lines if "loss" in x]


def _pairs(count: int) -> list[dict[str, str]]:
    """Return pairs whose chosen replies are made of low ids, and rejected ones of high ids."""
    rng = np.random.default_rng(0)
    first = len(inputs.SPECIAL)
    ranges = {"prompt": (first, VOCAB), "chosen": (first, 8), "rejected": (VOCAB - 5, VOCAB)}
    return [
        {part: inputs.text(rng.integers(*ids, rng.integers(2, 6))) for part, ids in ranges.items()}
        for _ in range(count)
    ]
