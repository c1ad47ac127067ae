"""One checkpoint: where a run stood, and readers for its arrays."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxrm.checkpoints.arrays import STATE_FILE, array_reader
from jaxrm.config.run import Config
from jaxrm.json_files import DamagedFile, read_stamped
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import Slot

GROUPS = ("weights", "mean", "mean_square")
"""The trees of `State`. A checkpoint has a folder for each, with an array for each weight."""


@dataclasses.dataclass
class Progress:
    """With the arrays and the config, all that the rest of a run depends on."""

    step: int
    schedule_steps: int
    fingerprints: dict[str, str]
    """Of each data set, of the frozen weights, and of the model that the run started from."""
    output_names: list[str]
    compute_type: str
    counters: dict[str, float]
    best_step: int | None = None
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    bad_steps: int = 0
    loss_average: float | None = None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    progress: Progress
    slots: dict[str, Slot]
    """The shape and the logical axes of each weight that trains."""
    tp_sizes: list[int]
    """Those that the model allows. With `slots`, resharding needs nothing else of the model."""
    groups: tuple[str, ...] = GROUPS
    dtype: str = "float32"
    """Of the stored weights."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        state = read_stamped(folder / STATE_FILE)
        try:
            slots = {
                name: Slot(tuple(array["shape"]), tuple(array["axes"]), FLOAT32, trainable=True)
                for name, array in state["arrays"].items()
            }
            config, progress = Config.from_json(state["config"]), Progress(**state["progress"])
            groups = tuple(state["groups"])
            return cls(folder, config, progress, slots, state["tp_sizes"], groups, state["dtype"])
        except (AttributeError, KeyError, TypeError) as error:
            raise DamagedFile(f"{folder / STATE_FILE} is damaged: {error!r}.") from None

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.config.to_json(),
            "progress": dataclasses.asdict(self.progress),
            "arrays": {n: {"shape": s.shape, "axes": s.axes} for n, s in self.slots.items()},
            "tp_sizes": self.tp_sizes,
            "groups": self.groups,
            "dtype": self.dtype,
        }

    def readers(self, group: str = "weights") -> dict[str, Reader]:
        """They give float32, also of a checkpoint that was rounded."""
        stored = {n: array_reader(self.folder / group / n, s.shape) for n, s in self.slots.items()}
        return stored if self.dtype == "float32" else {n: _widened(r) for n, r in stored.items()}


def _widened(read: Reader) -> Reader:
    return lambda index: read(index).astype(FLOAT32)


def saved_steps(folder: Path) -> list[int]:
    """The committed checkpoints in a run's `checkpoints/`, oldest first."""
    names = (path.name for path in folder.glob("*"))
    return sorted(int(name) for name in names if name.isdecimal())
