"""Read and write `config.json` so that `transformers` 4 and 5 load the same model from it."""

import copy
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family

_NOT_IMPLEMENTED = ("configuration_files", "transformers_weights")
"""The keys that redirect `transformers` to other files."""
_OBJECTS = (
    "quantization_config",
    "text_config",
    "rope_parameters",
    "rope_scaling",
    "per_layer_config",
)
"""The keys whose values must be JSON objects or null."""


def refuse_unsupported(raw: dict[str, Any], family: Family, path: Path) -> None:
    """Raise a `UserError` for a setting that `transformers` obeys in any family and jaxrm lacks."""
    for key in _OBJECTS:
        if not isinstance(raw.get(key), dict | None):
            raise UserError(f"{path}: {key} must be an object, not {raw[key]!r}.")
    if not raw.get("is_causal", True):
        raise UserError(
            f"{path} turns is_causal off, so that a token sees those after it. jaxrm's attention "
            "is causal, which is what lets texts share a prefix."
        )
    if keys := [key for key in _NOT_IMPLEMENTED if raw.get(key)]:
        raise UserError(f"{path} sets {keys[0]}, which jaxrm does not implement.")
    for changes in (raw.get("per_layer_config") or {}).values():
        if not isinstance(changes, dict) or changes.keys() - set(family.per_layer_keys):
            raise UserError(
                f"{path} sets per_layer_config to {changes!r} for a layer, which jaxrm does not "
                "implement."
            )
    if raw.get("text_config"):
        refuse_unsupported(raw["text_config"], family, path)


def parse(raw: dict[str, Any], family: Family, path: Path) -> Any:
    """Return the `transformers` config for `raw`. A setting's old and new keys must agree."""
    from transformers import CONFIG_MAPPING

    raw = copy.deepcopy(raw) | {"model_type": family.model_type}
    _agree(path, "dtype", raw.get("dtype"), "torch_dtype", raw.get("torch_dtype"))
    experts, local_experts = raw.get("num_experts"), raw.get("num_local_experts")
    _agree(path, "num_experts", experts, "num_local_experts", local_experts)
    if raw.get("rope_parameters") and family.rope_keys and not family.rope_bases:
        _join_rope_spellings(raw, family, path)
    try:
        config = CONFIG_MAPPING[family.model_type].from_dict(copy.deepcopy(raw))
    except Exception as error:  # Its validators raise many types.
        raise UserError(f"{path} is not a valid {family.model_type} config: {error}") from None
    if family.rope_bases:
        _check_ropes_by_layer_type(raw, config.rope_parameters, family, path)
    return config


def _agree(path: Path, key: str, value: Any, other_key: str, other_value: Any) -> None:
    """Raise a `UserError` if two keys for one setting are both given, with different values."""
    if value is not None and other_value is not None and value != other_value:
        raise UserError(
            f"{path}: {key} is {value!r}, but {other_key} is {other_value!r}. Remove one."
        )


def _agree_on_scaling(path: Path, name: str, rope: dict[str, Any], scaling: dict[str, Any]) -> None:
    for key, value in scaling.items():
        new_key = "rope_type" if key == "type" else key
        _agree(path, f"{name}.{new_key}", rope.get(new_key), f"rope_scaling.{key}", value)


def _join_rope_spellings(raw: dict[str, Any], family: Family, path: Path) -> None:
    """Check that RoPE's old and new keys agree, and merge them into `raw["rope_parameters"]`."""
    rope = raw["rope_parameters"]
    if all(isinstance(value, dict) for value in rope.values()):
        (first, rope), *others = rope.items()
        for name, other in others:
            _agree(path, f"rope_parameters.{first}", rope, f"rope_parameters.{name}", other)
    for key, old_key in family.rope_keys.items():
        _agree(path, f"rope_parameters.{key}", rope.get(key), old_key, raw.get(old_key))
    scaling = raw.pop("rope_scaling", None) or {}
    _agree_on_scaling(path, "rope_parameters", rope, scaling)
    raw["rope_parameters"] = scaling | rope


def _check_ropes_by_layer_type(
    raw: dict[str, Any], parsed: dict[str, Any], family: Family, path: Path
) -> None:
    """Refuse old RoPE keys that `transformers` 4 obeys and 5 would silently ignore."""
    given = raw.get("rope_parameters") or {}
    scaling = raw.get("rope_scaling") or {}
    full = given.get("full_attention") or {}
    _agree_on_scaling(path, "rope_parameters.full_attention", full, scaling)
    dropped = [f"rope_parameters.{key}" for key in given if key not in family.rope_bases]
    if scaling.get("type") not in (None, parsed["full_attention"]["rope_type"]):
        dropped.append("rope_scaling.type")
    if given:  # In an export, a key that two types of layer share is the first one's.
        theta_keys = list(_old_keys(family).items())
    else:
        theta_keys = [(key, kind) for kind, key in family.rope_bases.items()]
    for key, kind in theta_keys:
        if raw.get(key) not in (None, parsed[kind]["rope_theta"]):
            dropped.append(f"{key} for {kind} layers")
    if dropped:
        raise UserError(
            f"{path}: transformers 5 would ignore {dropped[0]}. Give RoPE's settings only in "
            f"rope_parameters, with an object for each of {' and '.join(family.rope_bases)}."
        )


def _old_keys(family: Family) -> dict[str, str]:
    """Map each theta key of `transformers` 4 to the first type of layer that uses it."""
    return {key: kind for kind, key in reversed(list(family.rope_bases.items()))}


def for_transformers_4_and_5(config: Any, family: Family, dtype: str) -> dict[str, Any]:
    """Return `config` as a dict with both versions' keys.

    `transformers` 4 silently ignores `rope_parameters` and `dtype`, so it needs their old names
    too.
    """
    raw = config.to_diff_dict() | {"dtype": dtype, "torch_dtype": dtype}
    raw |= family.legacy_keys(config)
    raw["tie_word_embeddings"] = config.tie_word_embeddings
    if "num_local_experts" in raw:  # Version 4's Qwen3 reads only the other name.
        raw["num_experts"] = raw["num_local_experts"]
    rope = raw.get("rope_parameters")
    if not rope or not family.rope_keys:
        return raw
    if family.rope_bases:
        raw |= {key: rope[kind]["rope_theta"] for key, kind in _old_keys(family).items()}
        rope = rope["full_attention"]
    raw |= {old_key: rope[key] for key, old_key in family.rope_keys.items() if key in rope}
    if rope["rope_type"] != "default":
        raw["rope_scaling"] = scaling = {k: v for k, v in rope.items() if k not in family.rope_keys}
        if rope["rope_type"] == "longrope":  # Version 4's Phi-3 takes only the oldest spelling.
            scaling["type"] = scaling.pop("rope_type")
    return raw
