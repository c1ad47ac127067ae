"""Compute RoPE frequencies from the `rope_parameters` of a `transformers` config."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.nn.rope import Rope

Parameters = dict[str, Any]
Scaled = tuple[np.ndarray, float]
"""The inverse frequencies after RoPE scaling, and the `attention_factor` of cos and sin."""
ORIGINAL_MAX_POSITIONS = "original_max_position_embeddings"


def rope_of(
    config: Any, head_dim: int, partial: bool = False, layer_type: str = "full_attention"
) -> Rope:
    """Return the RoPE of a type of layer. `partial` allows a `partial_rotary_factor`."""
    context = config.max_position_embeddings
    parameters = _parameters(config, layer_type)
    if "rope_theta" not in parameters:
        raise UserError(f"The model's rope_parameters has no rope_theta for {layer_type} layers.")
    rope_type = parameters["rope_type"]
    if rope_type not in _SCALINGS:
        raise UserError(
            f"The model's RoPE scaling {rope_type!r} is not supported. "
            f"These are: {', '.join(_SCALINGS)}."
        )
    rotary_factor = (
        1.0 if rope_type == "proportional" else parameters.get("partial_rotary_factor", 1.0)
    )
    if rotary_factor != 1 and not partial:
        raise UserError(f"partial_rotary_factor is not supported for {config.model_type} models.")
    if rope_type != "proportional":
        parameters.setdefault("factor", context / parameters.get(ORIGINAL_MAX_POSITIONS, context))

    rotary_dim = int(head_dim * rotary_factor)
    inv_freq = float(parameters["rope_theta"]) ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    frequencies, attention_factor = _SCALINGS[rope_type](inv_freq, parameters)
    return Rope(tuple(frequencies.tolist()), attention_factor)


def context_limit(config: Any) -> dict[str, Any]:
    """Return the fields of a `DecoderSpec` that say how long a text may be."""
    context = config.max_position_embeddings
    limits = []
    for layer_type in set(getattr(config, "layer_types", None) or ["full_attention"]):
        parameters = _parameters(config, layer_type)
        rope_type = parameters.get("rope_type")
        if rope_type == "dynamic":
            limits.append((context, rope_type))
        elif rope_type == "longrope" and parameters["short_factor"] != parameters.get(
            "long_factor"
        ):
            limits.append((parameters[ORIGINAL_MAX_POSITIONS], rope_type))
    if not limits:
        return {"context": context}
    context, rope_type = min(limits)
    reason = (
        f"beyond that, {rope_type} RoPE scaling makes a token's state depend on the length of the "
        "whole text, so texts could not share it"
    )
    if rope_type == "longrope":
        reason += " (unless config.json's short_factor is made a copy of its long_factor)"
    return {"context": context, "context_is_hard": reason}


def _parameters(config: Any, layer_type: str) -> Parameters:
    """Return the RoPE parameters of a type of layer, without those that are None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if layer_type in parameters:  # Then `transformers` does not find YaRN's `truncate`.
        parameters = parameters[layer_type] | {"truncate": None}
    return {key: value for key, value in parameters.items() if value is not None}


def _blend(inv_freq: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Interpolate each frequency towards itself divided by `factor`, by the weight `ramp`."""
    ramp = ramp.clip(0, 1)
    return inv_freq * (1 - ramp) + inv_freq / factor * ramp


def _llama3(inv_freq: np.ndarray, params: Parameters) -> Scaled:
    rotations = params[ORIGINAL_MAX_POSITIONS] * inv_freq / (2 * math.pi)
    low, high = params["low_freq_factor"], params["high_freq_factor"]
    return _blend(inv_freq, params["factor"], (high - rotations) / max(high - low, 1e-9)), 1.0


def _yarn(inv_freq: np.ndarray, params: Parameters) -> Scaled:
    """Apply YaRN, which interpolates the low frequencies and keeps the high ones."""

    def pair_with(rotations: float) -> float:
        """Return the index of the pair that makes so many rotations in the original context."""
        return len(inv_freq) * math.log(
            params[ORIGINAL_MAX_POSITIONS] / (2 * math.pi * rotations), params["rope_theta"]
        )

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(params["factor"], 1))

    first, last = pair_with(params.get("beta_fast") or 32), pair_with(params.get("beta_slow") or 1)
    if params.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(inv_freq) - 1)
    ramp = (np.arange(len(inv_freq)) - first) / (last - first or 1e-3)
    has_mscales = params.get("mscale") and params.get("mscale_all_dim")
    attention_factor = (
        gain(params["mscale"]) / gain(params["mscale_all_dim"]) if has_mscales else gain(1)
    )
    return _blend(inv_freq, params["factor"], ramp), params.get(
        "attention_factor", attention_factor
    )


def _longrope(inv_freq: np.ndarray, params: Parameters) -> Scaled:
    attention_factor = math.sqrt(
        1 + math.log(max(params["factor"], 1), params[ORIGINAL_MAX_POSITIONS])
    )
    return inv_freq / np.array(params["short_factor"]), params.get(
        "attention_factor", attention_factor
    )


def _proportional(inv_freq: np.ndarray, params: Parameters) -> Scaled:
    """Use the frequencies of a full head, but rotate only the pairs with the highest ones."""
    rotated = int(params.get("partial_rotary_factor", 1.0) * len(inv_freq))
    return np.where(np.arange(len(inv_freq)) < rotated, inv_freq / params.get("factor", 1), 0), 1.0


_SCALINGS: dict[str, Callable[[np.ndarray, Parameters], Scaled]] = {
    "default": lambda inv_freq, params: (inv_freq, 1.0),
    "linear": lambda inv_freq, params: (inv_freq / params["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": lambda inv_freq, params: (inv_freq, 1.0),
    "longrope": _longrope,
    "proportional": _proportional,
}
