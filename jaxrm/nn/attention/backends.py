"""List the attention backends and what each supports. One is imported only when it is chosen."""

import importlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrm.parallel.runtime import Hardware

BackendName = Literal["cudnn", "pallas", "mosaic", "portable"]
AttentionChoice = Literal["auto", "portable", "pallas", "mosaic"]
"""The backends that a user may ask for."""

_MAX_HEAD_DIM = 256


class Requirements(NamedTuple):
    """These are the features that a layer needs of an attention backend."""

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
    """A backend is one implementation of `tree_attention`."""

    title: str
    """Its name in messages, where it follows "Attention is"."""
    module: str
    """A module of this package, whose `attend` is `tree_attention` without the choice of backend.
    """
    check_support: Callable[[Hardware, np.dtype, Requirements], str]
    """Returns why it doesn't support a layer on that hardware, or "". A CPU interprets kernels."""

    def load(self) -> Callable[..., jax.Array]:
        """Import the backend and return its `attend`."""
        return importlib.import_module(f"{__package__}.{self.module}").attend

    def import_error(self) -> str:
        """Return why the backend can't be imported, or "" if it can."""
        try:
            self.load()
        except ImportError as error:
            return f"JAX {jax.__version__} lacks what {self.title} needs ({error})"
        return ""

    def unsupported_reason(
        self, hardware: Hardware, dtype: np.dtype, requirements: Requirements
    ) -> str:
        """Return why the backend can't compute such a layer here, or "" if it can."""
        return self.check_support(hardware, dtype, requirements) or self.import_error()


def _why_no_cudnn(hardware: Hardware, dtype: np.dtype, requirements: Requirements) -> str:
    if hardware.capability < 8:
        return "cuDNN needs an NVIDIA GPU, Ampere or later"
    if dtype != jnp.bfloat16:
        # In float16 it masks by adding -32,768, and real attention logits are larger than that.
        return f"cuDNN masks exactly only in bfloat16, not in {dtype.name}"
    if requirements.soft_cap:
        return "cuDNN has no soft cap"
    if requirements.sinks:
        # They need a gradient for the log-sum-exp, which `jax.nn` silently stops.
        return "cuDNN has no sinks"
    max_head_dim = 256 if hardware.capability >= 9 else 128
    if requirements.head_dim % 8 or requirements.head_dim > max_head_dim:
        return f"cuDNN needs a head size that is a multiple of 8 up to {max_head_dim}"
    return ""


def _why_no_triton_attention(
    hardware: Hardware, dtype: np.dtype, requirements: Requirements
) -> str:
    if hardware.platform != "cpu" and hardware.capability < 8:
        return "the Pallas kernel needs an NVIDIA GPU, Ampere or later"
    if requirements.head_dim > _MAX_HEAD_DIM:
        return f"the Pallas kernel needs a head size of up to {_MAX_HEAD_DIM}"
    return ""


def why_no_mosaic(hardware: Hardware, kernel: str) -> str:
    """Return why `kernel`, which is written in Mosaic GPU, can't run on `hardware`, or ""."""
    if int(hardware.capability) != 9:
        return f"{kernel} needs a Hopper GPU, such as an H100"
    if jax.__version_info__ < (0, 11, 2):
        return f"{kernel} needs JAX 0.11.2, and so Python 3.12"
    return ""


def _why_no_mosaic_attention(
    hardware: Hardware, dtype: np.dtype, requirements: Requirements
) -> str:
    if hardware.platform != "cpu" and (reason := why_no_mosaic(hardware, "the Mosaic kernel")):
        return reason
    # Float32 is held as three 16-bit terms, and wider blocks of those outgrow shared memory.
    max_head_dim = _MAX_HEAD_DIM // 2 if dtype == jnp.float32 else _MAX_HEAD_DIM
    if requirements.head_dim > max_head_dim:
        return f"the Mosaic kernel needs a head size of up to {max_head_dim} in {dtype.name}"
    return ""


BACKENDS: dict[BackendName, Backend] = {
    "mosaic": Backend("the Mosaic kernel", "mosaic", _why_no_mosaic_attention),
    "pallas": Backend("the Pallas kernel", "triton", _why_no_triton_attention),
    "cudnn": Backend("fused by cuDNN", "cudnn", _why_no_cudnn),
    "portable": Backend("portable", "portable", lambda *_: ""),
}
"""The backends in the order in which `auto` tries them, which is fastest first on an H100."""
