"""Compare a kernel's results with those of the portable code that it replaces."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
"""The largest relative errors, which are several times what rounding to the type explains.

TF32 in place of float32 exceeds them.
"""

Results = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """This says how far a kernel's results are from the reference, and whether it passed."""

    errors: dict[str, float]
    """The relative error, in the L2 norm, of the values and of each gradient."""
    tolerance: float
    failure: str | None = None
    """Why the kernel fails whatever its errors: it did not run, or gave two different results."""

    @property
    def ok(self) -> bool:
        return not self.failure and all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        return self.failure or f"relative errors: {errors}; the limit is {self.tolerance:.0e}"


def compare(
    kernel: Callable[[], Results], expected: Results, dtype: np.dtype, may_vary: str = ""
) -> Comparison:
    """Run `kernel`, which computes in `dtype`, twice. Both runs must give the same bits.

    A race shows only while the card is full. So the kernel may run on several copies of the
    inputs, one after another along the first axis, and the worst copy counts. `may_vary` names a
    result that is summed in no fixed order.
    """
    tolerance = TOLERANCES[dtype.name]
    try:
        errors, is_repeatable = jax.device_get(_measure(kernel(), kernel(), expected))
    except Exception as error:  # JAX, XLA, Triton and cuDNN each refuse in their own way.
        reason = str(error).strip().partition("\n")[0][:300]
        return Comparison({}, tolerance, f"{type(error).__name__}: {reason}")
    varying = ", ".join(name for name in expected if not is_repeatable[name] and name != may_vary)
    failure = f"two runs on the same inputs differ in {varying}" if varying else None
    return Comparison({name: float(errors[name]) for name in expected}, tolerance, failure)


@jax.jit
def _measure(first: Results, second: Results, expected: Results) -> tuple[Results, Results]:
    """Return each result's relative error, and whether both runs gave it the same bits."""
    errors, is_repeatable = {}, {}
    for name, reference in expected.items():
        copies = first[name].astype(jnp.float32).reshape(-1, reference.size)
        worst = jnp.linalg.norm(copies - reference.ravel(), axis=1).max()
        errors[name] = worst / jnp.linalg.norm(reference.ravel())
        is_repeatable[name] = jnp.array_equal(first[name], second[name], equal_nan=True)
    return errors, is_repeatable
