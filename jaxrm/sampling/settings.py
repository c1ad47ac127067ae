"""These are the sampling parameters that `generate`, `label` and `search` share."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from jaxrm.errors import UserError
from jaxrm.sections import Amount, Count, Whole, checked

SampleCount = Annotated[int, Field(ge=1, le=65_536)]
SERVER_TIMEOUT = 600
"""The default for how many seconds a request to a server is retried."""
MAX_STOP_CHARACTERS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """These parameters say how tokens are sampled. Each is a flag, and a keyword in Python."""

    max_new_tokens: Count = 64
    """The most tokens to add to a prompt."""
    temperature: Amount = 0.0
    """The sampling temperature. 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: Whole = 0
    """Sample only from this many of the likeliest tokens. 0 means no limit."""
    stop: tuple[str, ...] = ()
    """Texts at which a sample ends. They are left out of it."""
    seed: Whole = 0
    """The random seed. Samples don't depend on the batch size or the mesh."""
    batch_size: Count | None = None
    """How many samples are drawn at once over all devices, or how many requests a server gets at
    once. The default is 16 for each device, and 64 in `label` and `search`."""
    columns: str = ""
    """Your own names for the columns, as in question=task,answer=gold. document= ignores that
    column."""
    skip_long_prompts: bool = False
    """Skip a prompt that fills the model's context, instead of stopping with an error."""

    batch_per_device: ClassVar[int] = 16

    def __post_init__(self) -> None:
        self._validate("max_new_tokens", "temperature", "top_p", "top_k", "seed", "batch_size")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        object.__setattr__(self, "stop", tuple(stop))
        if not all(self.stop) or sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise UserError(
                f"A --stop text can't be empty, and together they may have at most "
                f"{MAX_STOP_CHARACTERS} characters."
            )

    def _validate(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, self.checked_value(name, getattr(self, name)))

    @classmethod
    def checked_value(cls, name: str, value: Any) -> Any:
        """Return `value` as the type of the field `name`, and refuse one outside its bounds."""
        if isinstance(value, np.generic):  # pydantic would round a large integer through a float.
            value = value.item()
        try:
            return checked(cls, name, value)
        except ValueError as error:
            raise UserError(f"--{name.replace('_', '-')} {error}.") from None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the parameters from a mapping that has every field, and may have more."""
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})

    def refuse_long_prompt(self, where: str, cause: str) -> None:
        """Refuse a prompt that has left no room for a sample, unless those are to be skipped."""
        if not self.skip_long_prompts:
            raise UserError(
                f"{where}: the prompt is too long: {cause.rstrip('.')}. --skip-long-prompts goes "
                "on without such prompts."
            )

    def total_batch_size(self, devices: int) -> int:
        return self.batch_per_device * devices if self.batch_size is None else self.batch_size

    def key(self, record: int, sample: int, draw: int) -> NDArray[Any]:
        """Return a sample's random key. `draw` counts the record's earlier requests.

        Trailing zeros don't change a `SeedSequence`, so a first request's key depends only on the
        seed, the record and the sample.
        """
        return np.random.SeedSequence([self.seed, record, sample, draw]).generate_state(2)
