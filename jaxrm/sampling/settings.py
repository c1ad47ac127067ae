"""How tokens are drawn."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from jaxrm.errors import UserError

MAX_SAMPLES = 65_536
MAX_STOP_CHARACTERS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 64
    """The most tokens to add to a prompt."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens whose probabilities add up to this."""
    top_k: int = 0
    """Sample from so many of the likeliest tokens. 0 is all."""
    stop: tuple[str, ...] = ()
    """Texts that end a sample, and are left out of it."""
    seed: int = 0
    """With a record's number it fixes the draws, whatever the batch and the mesh."""
    batch_size: int | None = None
    """Samples that are drawn at once, over all devices, or requests to a server. By default 16 for
    each device, and 64 in `label` and `search`."""
    columns: str = ""
    """Your names for the columns, as question=task,answer=gold. document= ignores one."""
    skip_long_prompts: bool = False
    """Go on after a prompt that leaves no room for a token in the policy's context."""

    batch_per_device: ClassVar[int] = 16

    def __post_init__(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        object.__setattr__(self, "stop", tuple(stop))
        if min(self.max_new_tokens, self.total_batch_size(devices=1)) < 1:
            raise UserError("--max-new-tokens and --batch-size must be at least 1.")
        if not (self.temperature >= 0 and self.seed >= 0 and 0 < self.top_p <= 1):
            raise UserError("--temperature and --seed must be at least 0, and --top-p in (0, 1].")
        if self.top_k < 0:
            raise UserError(f"--top-k must be at least 0, not {self.top_k}.")
        if not all(self.stop) or sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise UserError(
                f"No --stop may be empty, and all may have {MAX_STOP_CHARACTERS} characters."
            )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From a caller's keyword arguments."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            raise UserError(
                f"There is no option {name}. Did you mean {' or '.join(close or known)}?"
            )
        return cls(**options)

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
        """`draw` counts a record's requests. Zeros at the end change nothing."""
        return np.random.SeedSequence([self.seed, record, sample, draw]).generate_state(2)


def check_count(flag: str, count: int) -> None:
    if not (isinstance(count, int) and 1 <= count <= MAX_SAMPLES):
        raise UserError(f"{flag} must be from 1 to {MAX_SAMPLES:,}, not {count!r}.")
