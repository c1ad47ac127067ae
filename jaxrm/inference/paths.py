"""Choose the attention paths for a model, and try the fast ones before it depends on them."""

import dataclasses
import functools
import logging

import numpy as np
from jax.sharding import Mesh

from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.nn.attention import AttentionPath, cudnn
from jaxrm.nn.attention.check import compare_with_portable
from jaxrm.nn.attention.pallas import why_not_kernel
from jaxrm.nn.stack import Execution
from jaxrm.parallel import hosts
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape

logger = logging.getLogger(__name__)

_NAMES = {"portable": "portable", "cudnn": "fused by cuDNN", "pallas": "the Pallas kernel"}
_FALLING_BACK = "Using the portable path in its place, which is slower."
_TIGHT_CAP = 2.0
"""A real model's soft cap would leave the check's small logits as they are."""


def choose_attention(model: ModelDefinition, hardware: Hardware, dtype: np.dtype) -> Execution:
    """The paths that suit `hardware`. No device is touched, so none has been checked."""
    if (asked := model.config.attention) != "auto":
        return Execution(dtype, asked, asked)
    no_kernel, no_cudnn = _obstacles(model, hardware, dtype)
    rest: AttentionPath = "portable" if no_kernel else "pallas"
    return Execution(dtype, rest if no_cudnn else "cudnn", rest)


def _obstacles(model: ModelDefinition, hardware: Hardware, dtype: np.dtype) -> tuple[str, str]:
    """Why the kernel can't serve, and why cuDNN can't. Empty where it can."""
    kinds = model.spec.attentions
    kernel = (why_not_kernel(hardware, kind.head_dim) for kind in kinds)
    fused = (cudnn.why_not_fused(hardware, dtype, k.head_dim, k.soft_cap) for k in kinds)
    return next(filter(None, kernel), ""), next(filter(None, fused), "")


def checked_attention(
    model: ModelDefinition, mesh: Mesh, hardware: Hardware, dtype: np.dtype, longest: int
) -> Execution:
    """`choose_attention` for texts of up to `longest` tokens, less the paths that fail.

    Only this process's device is tried, so no other process need take part.
    """
    if not model.spec.attentions:
        return Execution(dtype)
    chosen = choose_attention(model, hardware, dtype)
    short = long = _or_portable(chosen.short_rows, model, mesh, dtype)
    if short == "cudnn" and longest <= cudnn.MAX_ROW_LENGTH:
        logger.info("Attention is fused: cuDNN is exact in bfloat16 on this GPU.")
        # No row will be long, so the kernel is neither tried nor offered.
        return dataclasses.replace(chosen, long_rows="portable")
    if chosen.long_rows != chosen.short_rows:
        long = _or_portable(chosen.long_rows, model, mesh, dtype)
    if short != long:
        message = "Attention is %s in rows of up to %d tokens, and %s in longer ones."
        logger.info(message, _NAMES[short], cudnn.MAX_ROW_LENGTH, _NAMES[long])
    else:
        reason = "a check failed" if short != chosen.short_rows else "--model.attention asks for it"
        if short == chosen.short_rows and model.config.attention == "auto":
            reason = next(filter(None, _obstacles(model, hardware, dtype)))
        logger.info("Attention is %s, because %s.", _NAMES[short], reason)
    return dataclasses.replace(chosen, short_rows=short, long_rows=long)


def agreed_attention(own: Execution) -> Execution:
    """Less the paths that failed in another process. Every process calls this."""
    paths = own.short_rows, own.long_rows
    lost = hosts.poll(lambda: [int(path == "portable") for path in paths])()
    short, long = ("portable" if gone else path for path, gone in zip(paths, lost, strict=True))
    if (short, long) != paths:
        logger.warning("Another process has lost a fast attention path. %s", _FALLING_BACK)
    return dataclasses.replace(own, short_rows=short, long_rows=long)


def _or_portable(
    path: AttentionPath, model: ModelDefinition, mesh: Mesh, dtype: np.dtype
) -> AttentionPath:
    if path == "portable":
        return path
    spec, tp = model.spec, MeshShape.of(mesh).tp
    check = functools.partial(compare_with_portable, path, mesh.local_devices[0], dtype)
    windowed = any(layer.window for layer in spec.layers)
    for kind in spec.attentions:
        group, cap = kind.heads // max(kind.kv_heads, tp), kind.soft_cap and _TIGHT_CAP
        comparison = check(head_dim=kind.head_dim, group=group, windowed=windowed, soft_cap=cap)
        if not comparison.ok:
            break
    else:
        return path
    problem = f"The {path} attention path failed its check against the portable one ({comparison})."
    if model.config.attention == path:
        raise UserError(f"{problem} Set --model.attention to auto or portable.")
    logger.warning("%s %s", problem, _FALLING_BACK)
    return "portable"
