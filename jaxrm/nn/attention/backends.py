"""The paths of attention, and what each can take. One is imported only when it is chosen."""

import importlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrm.parallel.runtime import Hardware

BackendName = Literal["cudnn", "pallas", "mosaic", "portable"]
AttentionChoice = Literal["auto", "portable", "pallas", "mosaic"]
"""What a user may ask for."""

_WIDEST_IN_KERNELS = 256


class Requirements(NamedTuple):
    """What a layer asks of a path."""

    head_dim: int
    soft_cap: bool = False
    sinks: bool = False

    def __str__(self) -> str:
        features = [f"heads of {self.head_dim}"]
        if self.soft_cap:
            features.append("a soft cap")
        if self.sinks:
            features.append("sinks")
        return " and ".join(features)


class Backend(NamedTuple):
    title: str
    """Follows "Attention is"."""
    module: str
    """In this package. Its `attend` takes the arguments of `tree_attention`, but for `path`."""
    limit: Callable[[Hardware, np.dtype, Requirements], str]
    """Why it can't take a layer on that hardware, or nothing. A CPU interprets the kernels."""

    def load(self) -> Callable[..., jax.Array]:
        return importlib.import_module(f"{__package__}.{self.module}").attend

    def absence(self) -> str:
        """Why it can't be imported, or nothing."""
        try:
            self.load()
        except ImportError as error:
            return f"JAX {jax.__version__} lacks what {self.title} needs ({error})"
        return ""

    def unsupported_reason(
        self, hardware: Hardware, dtype: np.dtype, requirements: Requirements
    ) -> str:
        return self.limit(hardware, dtype, requirements) or self.absence()


def _cudnn_limit(hardware: Hardware, dtype: np.dtype, requirements: Requirements) -> str:
    if hardware.capability < 8:
        return "cuDNN needs an NVIDIA GPU, Ampere or later"
    if dtype != jnp.bfloat16:
        # In float16 it masks by adding -32,768, and real attention logits are larger than that.
        return f"cuDNN masks exactly only in bfloat16, not in {dtype.name}"
    if requirements.soft_cap:
        return "cuDNN has no soft cap"
    if requirements.sinks:
        # They need a gradient for the log-sum-exp, which `jax.nn` stops without a word.
        return "cuDNN has no sinks"
    widest = 256 if hardware.capability >= 9 else 128
    if requirements.head_dim % 8 or requirements.head_dim > widest:
        return f"cuDNN needs a head size that is a multiple of 8 up to {widest}"
    return ""


def _triton_limit(hardware: Hardware, dtype: np.dtype, requirements: Requirements) -> str:
    if hardware.platform != "cpu" and hardware.capability < 8:
        return "the Pallas kernel needs an NVIDIA GPU, Ampere or later"
    if requirements.head_dim > _WIDEST_IN_KERNELS:
        return f"the Pallas kernel needs a head size of up to {_WIDEST_IN_KERNELS}"
    return ""


def why_no_mosaic(hardware: Hardware, kernel: str) -> str:
    """Return why `kernel`, which is written in Mosaic GPU, can't run on `hardware`, or nothing."""
    if int(hardware.capability) != 9:
        return f"{kernel} needs a Hopper GPU, such as an H100"
    if jax.__version_info__ < (0, 11, 2):
        return f"{kernel} needs JAX 0.11.2, and so Python 3.12"
    return ""


def _mosaic_limit(hardware: Hardware, dtype: np.dtype, requirements: Requirements) -> str:
    if hardware.platform != "cpu" and (reason := why_no_mosaic(hardware, "the Mosaic kernel")):
        return reason
    # Float32 is held as three 16-bit terms, and wider blocks of those outgrow shared memory.
    widest = _WIDEST_IN_KERNELS // 2 if dtype == jnp.float32 else _WIDEST_IN_KERNELS
    if requirements.head_dim > widest:
        return f"the Mosaic kernel needs a head size of up to {widest} in {dtype.name}"
    return ""


BACKENDS: dict[BackendName, Backend] = {
    "mosaic": Backend("the Mosaic kernel", "mosaic", _mosaic_limit),
    "pallas": Backend("the Pallas kernel", "triton", _triton_limit),
    "cudnn": Backend("fused by cuDNN", "cudnn", _cudnn_limit),
    "portable": Backend("portable", "portable", lambda *_: ""),
}
"""In the order in which `auto` tries them, which is that of their speed on an H100."""
