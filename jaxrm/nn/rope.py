"""Apply rotary position embeddings (RoPE). `jaxrm.hf.rope` derives them from a config."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Rotation(NamedTuple):
    """A rotation holds RoPE's cosines and sines for the tokens of a batch."""

    cos: Float[Array, "rows length 1 pairs"]
    sin: Float[Array, "rows length 1 pairs"]

    def __call__(
        self, x: Float[Array, "rows length heads head_dim"]
    ) -> Float[Array, "rows length heads head_dim"]:
        """Rotate features i and i + pairs together. Features past 2 * pairs are left alone."""
        pairs = self.cos.shape[-1]
        a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        rotated = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Rope:
    """This describes a layer's RoPE: its inverse frequencies, and a factor such as YaRN's."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def at(self, positions: Int[Array, "rows length"]) -> Rotation:
        angles = positions[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)
