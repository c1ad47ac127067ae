"""A run's settings. `--train.batch_size 8` on the command line is `config.train.batch_size`."""

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from jaxrm.data.config import DataConfig
from jaxrm.errors import UserError
from jaxrm.models.config import ModelConfig
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.parallel.hosts import HostsConfig

if TYPE_CHECKING:
    Transformation = Callable[[Any], Any] | None
else:
    Transformation = str | None  # The command line only shows whether a config has one.

IN_MEMORY = "(records in memory)"
MEAN = "mean/"
A_FUNCTION = "(a function)"
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "quadratic",
]


def _require(section: str, config: object, least: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"--{section}.{name} must be at least {least}, not {value}.")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    batch_size: int = 64
    """Records in a step, over all devices. It need not divide by anything."""
    epochs: float = 1
    """Passes over the training data."""
    max_steps: int | None = None
    """The run's length in steps. If set, it takes the place of `epochs`."""
    seed: int = 0
    """Fixes the data order, new weights and dropout."""
    micro_batch_tokens: int | None = None
    """Token slots that a device computes at once. By default, chosen to fit its memory."""
    remat: Literal["auto", "projections", "attention", "full"] = "auto"
    """What a layer keeps for the backward pass. `auto` is the fastest that fits."""
    max_bad_steps: int = 10
    """Stop after this many steps in a row whose gradient is not finite."""
    profile: bool = False
    """Write a profiler trace of three steps to the run folder."""

    def __post_init__(self) -> None:
        _require("train", self, 1, "batch_size", "max_steps", "micro_batch_tokens", "max_bad_steps")
        _require("train", self, 0, "seed")
        if not 0 < self.epochs < math.inf:
            raise UserError(f"--train.epochs must be above 0, not {self.epochs}.")


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    lr: float = 1e-5
    """The peak learning rate."""
    encoder_lr_share: float = 1 / 3
    """The rate of a document encoder, as a share of `lr`."""
    schedule: Schedule = "linear"
    """How the rate changes after the warm-up. `constant` has no warm-up."""
    warmup: float = 0
    """Steps of linear warm-up; a value below 1 is a share of the schedule."""
    schedule_steps: int | None = None
    """The schedule's length. By default, the length that the run had when it first started."""
    cycles: int = 1
    """Cycles of `cosine_with_restarts`."""
    beta1: float = 0.9
    """Decay of the gradient's mean, in AdamW and Lion."""
    beta2: float = 0.999
    """Decay of AdamW's mean square, and of Lion's momentum."""
    eps: float = 1e-8
    """Added to the root of AdamW's mean square."""
    weight_decay: float = 0.0
    """Decoupled, as in PyTorch. Biases and norms are spared."""
    clip: float = 1.0
    """The largest norm of a step's gradient; 0 for no limit."""
    reduce_dtype: Literal["compute", "float32"] = "compute"
    """The type in which gradients are summed over fsdp. In float32 twice as many bytes move."""
    name: Literal["adamw", "adafactor", "lion", "muon"] = "adamw"
    """The optimizer. `muon` takes the layers' matrices, and leaves the rest to AdamW."""
    transformation: Transformation = None
    """In a config file, your own optimizer: a function from the learning rate to an
    `optax.GradientTransformation`. It takes the place of `name`, the betas and the decay."""

    def __post_init__(self) -> None:
        own: Any = self.transformation
        if own not in (None, A_FUNCTION) and not callable(own):
            raise UserError(
                "optim.transformation must be a function of the learning rate, in a config file: "
                "`lambda lr: optax.sgd(lr, momentum=0.9)`."
            )
        if self.name not in (names := typing.get_args(OptimConfig.__annotations__["name"])):
            raise UserError(f"--optim.name must be one of {', '.join(names)}, not {self.name!r}.")
        _require("optim", self, 0, "lr", "encoder_lr_share", "warmup", "weight_decay", "clip")
        _require("optim", self, 1, "schedule_steps", "cycles")
        _require("optim", self, 1e-30, "eps")
        for name in ("beta1", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"--optim.{name} must be in [0, 1), not {getattr(self, name)}.")

    def rate_shares(self) -> dict[str, float]:
        """For each `Slot.group` that has a learning rate of its own, its share of `lr`."""
        return {"encoder": self.encoder_lr_share}


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    every: int | None = None
    """Steps between validations; by default, an epoch. The last step is always validated."""
    best_by: str = "loss"
    """The metric of the first validation set that picks the best model. `mean/accuracy` is the
    mean over all the sets, each counting alike."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """`auto` is lowest for a loss or a perplexity, and highest for anything else."""
    patience: int | None = None
    """End the run after this many validations in a row without a new best."""

    def __post_init__(self) -> None:
        _require("eval", self, 1, "every", "patience")

    def improves(self, value: float, best: float | None) -> bool:
        lowest = self.best_is == "lowest" or (
            self.best_is == "auto" and self.best_by.endswith(("loss", "perplexity"))
        )
        return math.isfinite(value) and (best is None or (value < best if lowest else value > best))


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = None
    """Steps between checkpoints. The best model, the last step and a stop are always saved."""
    every_epochs: int | None = None
    """Epochs between checkpoints."""
    every_minutes: float | None = 30
    """Minutes between checkpoints."""
    keep: int = 2
    """How many of the latest checkpoints are kept, besides the best."""
    blocking: bool = False
    """Wait for each checkpoint to be written, instead of training meanwhile."""

    def __post_init__(self) -> None:
        _require("checkpoint", self, 0, "every", "every_epochs", "every_minutes")
        _require("checkpoint", self, 1, "keep")


@dataclasses.dataclass(frozen=True)
class LogConfig:
    tensorboard: bool = False
    """Also write the metrics to tensorboard/ in the run folder. Needs the extra `tensorboard`."""
    wandb: str = ""
    """Also send them to this Weights & Biases PROJECT or ENTITY/PROJECT. Needs the extra."""


@dataclasses.dataclass(frozen=True)
class Config:
    """Train a model. The same command again resumes, on any mesh."""

    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    log: LogConfig = dataclasses.field(default_factory=LogConfig)
    hosts: HostsConfig = dataclasses.field(default_factory=HostsConfig)
    output: str = "runs/default"
    """The run folder."""
    mesh: str = "auto"
    """Sizes of dp, fsdp and tp, as in dp=2,fsdp=4. One may be -1. `auto` is fsdp within a host and
    dp across hosts, or more fsdp if the state needs it."""
    cpu_devices: int | None = None
    """Emulate this many devices on the CPU, in each process."""

    def override(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with fields replaced, named as on the command line: `{"optim.lr": 1e-6}`."""
        if unknown := sorted(set(changes) - set(self.flatten())):
            raise UserError(f"There is no setting {unknown[0]!r}.")
        return _override(self, changes)

    def flatten(self) -> dict[str, Any]:
        return _flatten(self)

    def to_json(self) -> dict[str, Any]:
        flat = self.flatten()
        sources = ("data.train", "data.valid", "data.test")
        named = {key: IN_MEMORY for key in sources if not isinstance(flat[key], str | None)}
        named |= {"optim.transformation": A_FUNCTION} if self.optim.transformation else {}
        return dataclasses.asdict(self.override(named))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Config":
        return from_json(cls, content)


def from_json(cls: Any, content: Mapping[str, Any]) -> Any:
    """A dataclass from `dataclasses.asdict`'s result. Fields added since take their defaults."""
    types = typing.get_type_hints(cls)
    if unknown := sorted(set(content) - set(types)):
        raise UserError(f"The saved setting {unknown[0]!r} needs a newer jaxrm.")

    def convert(name: str, value: Any) -> Any:
        if dataclasses.is_dataclass(types[name]):
            return from_json(types[name], value)
        return tuple(value) if isinstance(value, list) else value

    return cls(**{name: convert(name, value) for name, value in content.items()})


def _flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name), prefix + field.name
        flat |= _flatten(value, f"{name}.") if dataclasses.is_dataclass(value) else {name: value}
    return flat


def _override(config: Any, changes: Mapping[str, Any], prefix: str = "") -> Any:
    fields = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name), prefix + field.name
        is_section = dataclasses.is_dataclass(value)
        fields[field.name] = (
            _override(value, changes, f"{name}.") if is_section else changes.get(name, value)
        )
    return dataclasses.replace(config, **fields)
