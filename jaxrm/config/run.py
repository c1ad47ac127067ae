"""A run's settings. `--train.batch_size 8` on the command line is `config.train.batch_size`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxrm import migrations, user_code
from jaxrm.data.config import DataConfig
from jaxrm.errors import UserError
from jaxrm.models.config import ModelConfig
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.parallel.hosts import HostsConfig
from jaxrm.sections import (
    Amount,
    Count,
    Positive,
    Section,
    Share,
    TextOrObject,
    Whole,
    from_json,
)

if TYPE_CHECKING:
    Transformation = Callable[[Any], Any] | None
else:
    Transformation = TextOrObject | None  # The command line only shows whether a config has one.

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


@dataclasses.dataclass(frozen=True)
class TrainConfig(Section):
    """The length of a run, its batch size, and how a step is computed."""

    batch_size: Count = 64
    """Examples in a step, over all devices. An example is a pair, a ranking or one text, so a
    record of five solutions with their outcomes gives five. It need not divide by anything."""
    epochs: Positive = 1
    """Passes over the training data."""
    max_steps: Count | None = None
    """The run's length in steps. If set, it takes the place of `epochs`."""
    seed: Whole = 0
    """Fixes the data order, new weights and dropout, but not the validation split."""
    micro_batch_tokens: Count | None = None
    """Token slots that a device computes at once, or that the devices along cp share. By default,
    chosen to fit its memory."""
    remat: Literal["auto", "projections", "attention", "full"] = "auto"
    """What a layer keeps for the backward pass. `auto` is the fastest that fits."""
    unroll: Literal["auto", "always", "never"] = "auto"
    """Whether each layer is compiled by itself, which takes longer and gives faster steps. `auto`
    does so on a GPU, if that fits and the run is long enough to gain by it."""
    max_bad_steps: Count = 10
    """Stop after this many steps in a row whose gradient is not finite."""
    profile: bool = False
    """Write a profiler trace of three steps to the run folder."""
    allow_changed_data: bool = False
    """Resume although the data, or the --data settings that read it, give other tokens or labels.
    It is not saved, so a later change is refused again."""


@dataclasses.dataclass(frozen=True)
class OptimConfig(Section):
    """The optimizer and its learning-rate schedule."""

    lr: Amount = 1e-5
    """The peak learning rate."""
    encoder_lr_share: Amount = 1 / 3
    """The rate of a document encoder, as a share of `lr`."""
    schedule: Schedule = "linear"
    """How the rate changes after the warm-up. `constant` has no warm-up."""
    warmup: Amount = 0
    """Steps of linear warm-up; a value below 1 is a share of the schedule."""
    schedule_steps: Count | None = None
    """The schedule's length. By default the run's, or the longest it had before a resume."""
    cycles: Count = 1
    """Cycles of `cosine_with_restarts`."""
    beta1: Share = 0.9
    """Decay of the gradient's mean, in AdamW and Lion."""
    beta2: Share = 0.999
    """Decay of AdamW's mean square, and of Lion's momentum."""
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8
    """Added to the root of AdamW's mean square."""
    weight_decay: Amount = 0.0
    """Decoupled, as in PyTorch. Biases and norms are spared."""
    clip: Amount = 1.0
    """The largest norm of a step's gradient; 0 for no limit."""
    reduce_dtype: Literal["compute", "float32"] = "compute"
    """The type in which gradients are summed over fsdp. In float32 twice as many bytes move."""
    name: Literal["adamw", "adafactor", "lion", "muon"] = "adamw"
    """The optimizer. `muon` takes the layers' matrices, and leaves the rest to AdamW."""
    transformation: Transformation = None
    """In a config file, your own optimizer: a function from the learning rate to an
    `optax.GradientTransformation`. It takes the place of `name`, the betas and the decay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        own: Any = self.transformation
        if own not in (None, A_FUNCTION) and not callable(own):
            raise UserError(
                "optim.transformation must be a function of the learning rate, in a config file: "
                "`lambda lr: optax.sgd(lr, momentum=0.9)`."
            )

    @property
    def decays(self) -> bool:
        """Whether the rate falls towards zero at the schedule's end."""
        return self.schedule not in ("constant", "constant_with_warmup")

    def rate_shares(self) -> dict[str, float]:
        """Return the share of `lr` for each `ParamSpec.group` that has a rate of its own."""
        return {"encoder": self.encoder_lr_share}


_ERRORS = ("loss", "perplexity", "ece", "brier")
_UNWANTED = ("ties", "rejected_reward", "clipped_share")


@dataclasses.dataclass(frozen=True)
class EvalConfig(Section):
    """The settings of validation, and the metric that picks the best model."""

    every: Count | None = None
    """Steps between validations; by default, an epoch. The last step is always validated."""
    best_by: str = "loss"
    """The metric of the first validation set that picks the best model: any that `jaxrm eval`
    prints, such as auc, best_of_4 or calibration/ece. `mean/accuracy` is the mean over all the
    sets, each counting alike."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """`auto` is lowest for a loss or another measure of error, and highest for anything else."""
    patience: Count | None = None
    """End the run after this many validations in a row without a new best."""

    @property
    def metric(self) -> str:
        """The name that `best_by` has in one set."""
        return self.best_by.removeprefix(MEAN)

    def improves(self, value: float, best: float | None) -> bool:
        """Return whether `value` of the metric `best_by` is better than `best`."""
        is_error = re.split("[/._]", self.best_by)[-1] in _ERRORS or self.metric in _UNWANTED
        lowest = self.best_is == "lowest" or (self.best_is == "auto" and is_error)
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        return value < best if lowest else value > best


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Section):
    """The intervals between checkpoints, and the number that are kept."""

    every: Whole | None = None
    """Steps between checkpoints. The best model, the last step and a stop are always saved."""
    every_epochs: Whole | None = None
    """Epochs between checkpoints."""
    every_minutes: Amount | None = 30
    """Minutes between checkpoints."""
    keep: Count = 2
    """How many of the latest checkpoints are kept, besides the best."""
    blocking: bool = False
    """Wait for each checkpoint to be written, instead of training meanwhile."""


@dataclasses.dataclass(frozen=True)
class LogConfig(Section):
    """The loggers that get the metrics, besides `metrics.jsonl`."""

    tensorboard: bool = False
    """Also write the metrics to tensorboard/ in the run folder. Needs the extra `tensorboard`."""
    wandb: str = ""
    """Also send them to this Weights & Biases PROJECT or ENTITY/PROJECT. Needs the extra."""


@dataclasses.dataclass(frozen=True)
class Config(Section):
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
    """Sizes of dp, fsdp, cp and tp, as in dp=2,fsdp=4. One may be -1. `auto` is fsdp within a host
    and dp across hosts, with more fsdp if the state needs it, and cp if the longest text does."""
    cpu_devices: int | None = None
    """Emulate this many devices on the CPU, in each process."""

    # Where the values came from is no setting, so it is neither saved nor compared.
    _overridden: ClassVar[frozenset[str]] = frozenset()
    _recipe: ClassVar["Config | None"] = None

    def override(self, changes: Mapping[str, Any]) -> "Config":
        """Return a copy with some settings replaced, named as flags are: `{"optim.lr": 1e-6}`.

        Another `objective.name` drops this config's options that only the former objective obeys.
        """
        if unknown := sorted(set(changes) - set(self.flatten())):
            raise UserError(f"There is no setting {unknown[0]!r}.")
        objective = self.objective
        name = changes.get("objective.name", objective.name)
        if name != objective.name and objective != ObjectiveConfig(objective.name):
            from jaxrm.objectives.registry import switched  # Most configs need no loss's code.

            objective = switched(objective, name)
        changed = _override(dataclasses.replace(self, objective=objective), changes)
        vars(changed).update(_overridden=self._overridden | set(changes), _recipe=self._recipe)
        return changed

    def as_recipe(self) -> "Config":
        """Return a copy whose values count as a recipe's, and not as the user's own choices."""
        recipe = dataclasses.replace(self)
        vars(recipe).update(_recipe=self)
        return recipe

    def chosen(self, *, by_recipe: bool) -> set[str]:
        """Return the settings that the user has chosen, and `by_recipe` also those of a recipe.

        A flag, a line of a YAML file and `override` choose even a value that is the default.
        """
        usual = (Config() if by_recipe or self._recipe is None else self._recipe).flatten()
        plain = {
            k: v for k, v in self.flatten().items() if isinstance(v, str | int | float | tuple)
        }
        return {name for name, value in plain.items() if value != usual[name]} | self._overridden

    def flatten(self) -> dict[str, Any]:
        """Return every setting under the name of its flag, such as "optim.lr"."""
        return _flatten(self)

    def to_json(self) -> dict[str, Any]:
        """Return the settings as JSON, with a placeholder for each Python object among them."""
        flat = self.flatten()
        sources = ("data.train", "data.valid", "data.test")
        named = {key: IN_MEMORY for key in sources if not isinstance(flat[key], str | None)}
        named |= {
            key: user_code.stored_name(flat[key]) for key in ("objective.name", "data.layout")
        }
        if self.optim.transformation:
            named["optim.transformation"] = A_FUNCTION
        return dataclasses.asdict(_override(self, named))

    @classmethod
    def from_json(cls, content: Mapping[str, Any], version: int = 1) -> "Config":
        """Return a stored config. A loss or a layout that it names as a file can't be loaded."""
        return from_json(cls, migrations.config(content), version)


def _flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name), prefix + field.name
        flat |= _flatten(value, f"{name}.") if isinstance(value, Section) else {name: value}
    return flat


def _override(config: Any, changes: Mapping[str, Any], prefix: str = "") -> Any:
    fields = {}
    for field in dataclasses.fields(config):
        value, name = getattr(config, field.name), prefix + field.name
        if isinstance(value, Section):
            fields[field.name] = _override(value, changes, f"{name}.")
        else:
            fields[field.name] = changes.get(name, value)
    return dataclasses.replace(config, **fields)
