"""From a config's `rope_parameters` to rotary frequencies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.nn.rope import Rope

Parameters = dict[str, Any]
Scaled = tuple[np.ndarray, float]
ORIGINAL = "original_max_position_embeddings"


def rope_of(
    config: Any, head_dim: int, partial: bool = False, layer_type: str = "full_attention"
) -> Rope:
    context = config.max_position_embeddings
    parameters = _parameters(config, layer_type)
    if "rope_theta" not in parameters:
        raise UserError(f"The model's rope_parameters has no rope_theta for {layer_type} layers.")
    kind = parameters["rope_type"]
    if kind not in _SCALINGS:
        raise UserError(
            f"The model's RoPE scaling {kind!r} is not supported. "
            f"These are: {', '.join(_SCALINGS)}."
        )
    share = 1.0 if kind == "proportional" else parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        raise UserError(f"partial_rotary_factor is not supported for {config.model_type} models.")
    if kind != "proportional":
        parameters.setdefault("factor", context / parameters.get(ORIGINAL, context))

    size = int(head_dim * share)
    plain = float(parameters["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    frequencies, magnitude = _SCALINGS[kind](plain, parameters)
    return Rope(tuple(frequencies.tolist()), magnitude)


def context_of(config: Any) -> dict[str, Any]:
    """The fields of a `DecoderSpec` that say how long a text may be."""
    context, limits = config.max_position_embeddings, []
    for layer_type in set(getattr(config, "layer_types", None) or ["full_attention"]):
        parameters = _parameters(config, layer_type)
        kind = parameters.get("rope_type")
        if kind == "dynamic":
            limits.append((context, kind))
        elif kind == "longrope" and parameters["short_factor"] != parameters.get("long_factor"):
            limits.append((parameters[ORIGINAL], kind))
    if not limits:
        return {"context": context}
    context, kind = min(limits)
    reason = (
        f"beyond that, {kind} RoPE scaling makes a token's state depend on the length of the whole "
        "text, so texts could not share it"
    )
    if kind == "longrope":
        reason += " (unless config.json's short_factor is made a copy of its long_factor)"
    return {"context": context, "context_is_hard": reason}


def _parameters(config: Any, layer_type: str) -> Parameters:
    parameters = getattr(config, "rope_parameters", None) or {}
    if layer_type in parameters:  # Then `transformers` does not find YaRN's `truncate`.
        parameters = parameters[layer_type] | {"truncate": None}
    return {key: value for key, value in parameters.items() if value is not None}


def _blend(plain: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Divide each frequency by `factor`, to the degree `slowed`."""
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed) + plain / factor * slowed


def _llama3(plain: np.ndarray, p: Parameters) -> Scaled:
    turns = p[ORIGINAL] * plain / (2 * math.pi)
    low, high = p["low_freq_factor"], p["high_freq_factor"]
    return _blend(plain, p["factor"], (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(plain: np.ndarray, p: Parameters) -> Scaled:
    def pair_with(turns: float) -> float:
        """The index of the pair that turns so often within the original context."""
        return len(plain) * math.log(p[ORIGINAL] / (2 * math.pi * turns), p["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(p["factor"], 1))

    first, last = pair_with(p.get("beta_fast") or 32), pair_with(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    ramp = (np.arange(len(plain)) - first) / (last - first or 1e-3)
    both = p.get("mscale") and p.get("mscale_all_dim")
    magnitude = gain(p["mscale"]) / gain(p["mscale_all_dim"]) if both else gain(1)
    return _blend(plain, p["factor"], ramp), p.get("attention_factor", magnitude)


def _longrope(plain: np.ndarray, p: Parameters) -> Scaled:
    magnitude = math.sqrt(1 + math.log(max(p["factor"], 1), p[ORIGINAL]))
    return plain / np.array(p["short_factor"]), p.get("attention_factor", magnitude)


def _proportional(plain: np.ndarray, p: Parameters) -> Scaled:
    """The pairs are those of a whole head, but only the fastest turn."""
    turning = int(p.get("partial_rotary_factor", 1.0) * len(plain))
    return np.where(np.arange(len(plain)) < turning, plain / p.get("factor", 1), 0), 1.0


_SCALINGS: dict[str, Callable[[np.ndarray, Parameters], Scaled]] = {
    "default": lambda plain, p: (plain, 1.0),
    "linear": lambda plain, p: (plain / p["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": lambda plain, p: (plain, 1.0),
    "longrope": _longrope,
    "proportional": _proportional,
}
