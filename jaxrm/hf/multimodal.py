"""Use a multimodal checkpoint through the text model inside it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

TEXT_ROOT = "model.language_model"
"""The text model's name inside a multimodal class of `transformers` 5."""
TEXT_ROOTS = (f"{TEXT_ROOT}.model", TEXT_ROOT, "language_model.model", "language_model")
"""The text model's names in files from various versions and classes, longer prefixes first."""

_SHARED_KEYS = (
    "architectures",
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "token_classification_bias",
    "tie_word_embeddings",
    "eos_token_id",
    "is_causal",
)
"""The keys of the outer config that apply to the text model too."""
_FOR_OPENRLHF = ("hidden_size", "value_head_prefix")
"""The keys of the outer config from which OpenRLHF builds its value head."""


@dataclasses.dataclass(frozen=True)
class Multimodal:
    """This describes a multimodal architecture that wraps a family's text model."""

    model_type: str
    class_prefix: str
    towers: tuple[str, ...]
    """The modules beside the text model, such as `vision_tower`. No text passes through them."""
    ignored_keys: tuple[str, ...] = ()
    """The keys of the text config that the multimodal classes ignore."""
    convert_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """A function that turns the text config into a config of the family, where they differ."""

    @property
    def tower_pattern(self) -> str:
        """Return a regex that matches the full name of any module or tensor in a tower."""
        return rf"(base_model\.model\.)?(model\.)?({'|'.join(self.towers)})\..*"

    def text_config(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Return the text model's config, with the outer config's keys that apply to it."""
        inner = raw.get("text_config") or {}
        text = {key: value for key, value in inner.items() if key not in self.ignored_keys}
        outer = {key: raw[key] for key in _SHARED_KEYS if raw.get(key) is not None}
        if not text.get("is_causal", True):
            outer.pop("is_causal", None)
        return self.convert_config(text | outer)

    def multimodal_config(self, raw: Mapping[str, Any], text: dict[str, Any]) -> dict[str, Any]:
        """Return the multimodal config `raw` with `text` as its text config."""
        outer = {k: v for k, v in raw.items() if k not in (*_SHARED_KEYS, "auto_map")}
        shared = (*_SHARED_KEYS, *_FOR_OPENRLHF, "dtype", "torch_dtype")
        outer |= {k: text[k] for k in shared if k in text}
        return outer | {"text_config": {k: v for k, v in text.items() if k != "architectures"}}


def as_text_model(name: str, root: str) -> str:
    """Return a tensor's name in a text-only model whose backbone is `root`."""
    name = name.replace("language_model.lm_head.", "lm_head.")
    text_root = next((prefix for prefix in TEXT_ROOTS if name.startswith(f"{prefix}.")), None)
    return root + name.removeprefix(text_root) if text_root else name


def as_multimodal(name: str, root: str) -> str:
    """Return the name in a multimodal model of a text-only model's tensor or module."""
    return TEXT_ROOT + name.removeprefix(root) if name.startswith(f"{root}.") else name
