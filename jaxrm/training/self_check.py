"""Try the fast attention paths on the devices at hand, before a model depends on them."""

import dataclasses
import logging

import numpy as np
from jax.sharding import Mesh

from jaxrm.errors import UserError
from jaxrm.hf.model import Model
from jaxrm.nn import fused
from jaxrm.nn.attention import AttentionPath
from jaxrm.nn.attention_check import compare_with_portable
from jaxrm.nn.kernel import why_not_kernel
from jaxrm.nn.stack import Execution
from jaxrm.runtime import Hardware
from jaxrm.sharding import MeshShape
from jaxrm.training import fit, hosts

logger = logging.getLogger(__name__)

_NAMES = {"portable": "portable", "cudnn": "fused by cuDNN", "pallas": "the Pallas kernel"}
_FALLING_BACK = "Using the portable path in its place, which is slower."
_TIGHT_CAP = 2.0
"""A real model's soft cap would leave the check's small logits as they are."""


def checked_attention(
    model: Model, mesh: Mesh, hardware: Hardware, dtype: np.dtype, longest: int
) -> Execution:
    """`choose_attention` for texts of up to `longest` tokens, less the paths that fail.

    Only this process's device is tried, so no other process need take part.
    """
    chosen = fit.choose_attention(model, hardware, dtype)
    short = long = _or_portable(chosen.short_rows, model, mesh, dtype)
    if short == "cudnn" and longest <= fused.MAX_ROW_LENGTH:
        logger.info("Attention is fused: cuDNN is exact in bfloat16 on this GPU.")
        # No row will be long, so the kernel is neither tried nor offered.
        return dataclasses.replace(chosen, long_rows="portable")
    if chosen.long_rows != chosen.short_rows:
        long = _or_portable(chosen.long_rows, model, mesh, dtype)
    if short != long:
        message = "Attention is %s in rows of up to %d tokens, and %s in longer ones."
        logger.info(message, _NAMES[short], fused.MAX_ROW_LENGTH, _NAMES[long])
    else:
        reason = _reason(model, hardware, dtype) if short == chosen.short_rows else "a check failed"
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


def _reason(model: Model, hardware: Hardware, dtype: np.dtype) -> str | None:
    spec = model.spec
    if model.config.attention != "auto":
        return "--model.attention asks for it"
    no_cudnn = fused.why_not_fused(hardware, dtype, spec.head_dim, spec.attention_cap)
    return why_not_kernel(hardware, spec.head_dim) or no_cudnn


def _or_portable(path: AttentionPath, model: Model, mesh: Mesh, dtype: np.dtype) -> AttentionPath:
    if path == "portable":
        return path
    spec, tp = model.spec, MeshShape.of(mesh).tp
    comparison = compare_with_portable(
        path,
        mesh.local_devices[0],
        dtype,
        head_dim=spec.head_dim,
        group=spec.heads // max(spec.kv_heads, tp),
        windowed=any(spec.windows),
        soft_cap=None if spec.attention_cap is None else _TIGHT_CAP,
    )
    if comparison.ok:
        return path
    problem = f"The {path} attention path failed its check against the portable one ({comparison})."
    if model.config.attention == path:
        raise UserError(f"{problem} Set --model.attention to auto or portable.")
    logger.warning("%s %s", problem, _FALLING_BACK)
    return "portable"
