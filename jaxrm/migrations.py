"""Convert what earlier formats stored into what today's code reads. Everything here is plain JSON.

Each migration names the formats that need it. A few differences can't be converted beforehand, and
are read where they arise:

- The arrays of checkpoints 1 and 2 have other codecs and checksums (`checkpoints/arrays.py`).
- A model of tokenization revision 1 keeps its rules (`TokenizationSettings.is_first_revision`).
- A model without a `ScoreSpec` gets its objective's (`objectives/stored.py`).
- A journal's lines that older answer rules judged are solved again (`solving/checker.py`).
"""

import re
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

ADAM_FOLDERS_OF_FORMAT_1 = {"mu": "mean", "nu": "mean_square"}
"""The folder in which a checkpoint of format 1 holds each moment of Optax's AdamW."""
CHOICES_CHECKED_SINCE = 3
"""The first format of checkpoint whose writers all refused a choice that they did not know."""


def checkpoint_state(state: Json, version: int) -> Json:
    """Return a `state.json` of format 1 with its arrays in groups, under Optax's names."""
    if version > 1:
        return state
    weights, optimizer = {}, {}
    for name, array in state["arrays"].items():
        shape, axes = array["shape"], array["axes"]
        layers = axes.count("layers")
        weights[name] = shape, axes, "float32", False
        optimizer[f"{name}.0.count"] = shape[:layers], axes[:layers], "int32", False
        for moment in ADAM_FOLDERS_OF_FORMAT_1:
            optimizer[f"{name}.0.{moment}"] = shape, axes, "float32", True
    groups = {"weights": weights} | ({"optimizer": optimizer} if "mean" in state["groups"] else {})
    return state | {"groups": groups, "checksums": {}}


def unknown_choice(name: str, default: Any) -> Any:
    """Return what the writers of checkpoints 1 and 2 took an unknown choice of a setting for."""
    meant = {
        "tune": "head",
        "adapter_mode": "frozen",
        "schedule": "constant_with_warmup",
        "best_is": "highest",
    }
    return meant.get(name, default)


def config(saved: Mapping[str, Any]) -> Json:
    """Return a config of checkpoints 1 to 3 with the seed of its split, and a literal prompt."""
    data, model, result = saved.get("data", {}), saved.get("model", {}), dict(saved)
    if "split_seed" in data:
        return result
    if data.get("valid") is None and data.get("valid_fraction"):
        result["data"] = data | {"split_seed": saved.get("train", {}).get("seed", 0)}
    if model.get("verdict_prompt"):
        result["model"] = model | {"verdict_prompt": literal_prompt(model["verdict_prompt"])}
    return result


def score_spec(saved: Mapping[str, Any]) -> Json:
    """Return a `ScoreSpec` from before prompts named columns, with its question as literal."""
    if "is_judge" in saved:
        return dict(saved)
    return {**saved, "question": literal_prompt(saved.get("question", ""))}


def literal_prompt(text: str) -> str:
    """Return the prompt of a verdict that names no column, and asks exactly `text`."""
    open_braces = 0

    def doubled(match: re.Match[str]) -> str:
        nonlocal open_braces
        if match[0] == "}" and not open_braces:
            return "}"
        open_braces += 1 if match[0] == "{" else -1
        return 2 * match[0]

    return re.sub("[{}]", doubled, text)


def tokenization(saved: Mapping[str, Any]) -> Json:
    """Return the settings of checkpoints 1 to 3, and of their exports, with those added since."""
    return {"replies": "templated", "revision": 1, "allow_omissions": True} | dict(saved)


def exported_step(summary: Mapping[str, Any]) -> int:
    """Return the step that a finished run exported. Summaries beside checkpoint 1 lack it."""
    return summary.get("exported_step") or summary.get("best_step") or summary["step"]


def journal_header(saved: Json) -> Json:
    """Return a journal's header with the settings that were added since it was begun."""
    added: dict[str, Any] = {"policy's --matmul": "default", "verifier's --matmul": "default"}
    added |= {"verifier's --pairwise": False, "verifier's --temperature": None}
    return {"only_right": False} | added | saved
