"""Read and write `config.json` so that `transformers` 4 and 5 understand the same thing by it."""

import copy
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family

_NOT_IMPLEMENTED = ("configuration_files", "transformers_weights")
"""They redirect to other files."""
_OBJECTS = (
    "quantization_config",
    "text_config",
    "rope_parameters",
    "rope_scaling",
    "per_layer_config",
)


def refuse_other_maths(raw: dict[str, Any], family: Family, path: Path) -> None:
    """What the shared code of `transformers` obeys, whatever the family."""
    for key in _OBJECTS:
        if not isinstance(raw.get(key), dict | None):
            raise UserError(f"{path}: {key} must be an object, not {raw[key]!r}.")
    if not raw.get("is_causal", True):
        raise UserError(
            f"{path} turns is_causal off, so that a token sees those after it. jaxrm's attention "
            "is causal, which is what lets texts share a prefix."
        )
    if found := [key for key in _NOT_IMPLEMENTED if raw.get(key)]:
        raise UserError(f"{path} sets {found[0]}, which jaxrm does not implement.")
    for changes in (raw.get("per_layer_config") or {}).values():
        if not isinstance(changes, dict) or changes.keys() - set(family.per_layer_keys):
            raise UserError(
                f"{path} sets per_layer_config to {changes!r} for a layer, which jaxrm does not "
                "implement."
            )
    if raw.get("text_config"):
        refuse_other_maths(raw["text_config"], family, path)


def parse(raw: dict[str, Any], family: Family, path: Path) -> Any:
    """A `transformers` config. A setting that is spelt both ways must agree with itself."""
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


def _agree(path: Path, first: str, a: Any, second: str, b: Any) -> None:
    if a is not None and b is not None and a != b:
        raise UserError(f"{path}: {first} is {a!r}, but {second} is {b!r}. Remove one.")


def _agree_on_scaling(path: Path, name: str, rope: dict[str, Any], scaling: dict[str, Any]) -> None:
    for key, value in scaling.items():
        new_key = "rope_type" if key == "type" else key
        _agree(path, f"{name}.{new_key}", rope.get(new_key), f"rope_scaling.{key}", value)


def _join_rope_spellings(raw: dict[str, Any], family: Family, path: Path) -> None:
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
    """Version 5 drops some old spellings without a word, where version 4 obeys them."""
    given, scaling = raw.get("rope_parameters") or {}, raw.get("rope_scaling") or {}
    full = given.get("full_attention") or {}
    _agree_on_scaling(path, "rope_parameters.full_attention", full, scaling)
    dropped = [f"rope_parameters.{key}" for key in given if key not in family.rope_bases]
    if scaling.get("type") not in (None, parsed["full_attention"]["rope_type"]):
        dropped.append("rope_scaling.type")
    bases = family.rope_bases.items()
    # In an export, a key that two types of layer share is the first one's.
    for key, kind in _old_keys(family).items() if given else [(k, kind) for kind, k in bases]:
        if raw.get(key) not in (None, parsed[kind]["rope_theta"]):
            dropped.append(f"{key} for {kind} layers")
    if dropped:
        raise UserError(
            f"{path}: transformers 5 would ignore {dropped[0]}. Give RoPE's settings only in "
            f"rope_parameters, with an object for each of {' and '.join(family.rope_bases)}."
        )


def _old_keys(family: Family) -> dict[str, str]:
    return {key: kind for kind, key in reversed(list(family.rope_bases.items()))}


def for_both_majors(config: Any, family: Family, dtype: str) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters` and `dtype` without a word, so both spellings go in."""
    raw = config.to_diff_dict() | {"dtype": dtype, "torch_dtype": dtype}
    raw |= family.older_keys(config)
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
