"""A multimodal checkpoint, which is used through the text model inside it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

TEXT_ROOT = "model.language_model"
"""The text model's name inside a multimodal class of `transformers` 5."""
TEXT_ROOTS = (f"{TEXT_ROOT}.model", TEXT_ROOT, "language_model.model", "language_model")
"""Its names in files, as versions and classes have saved it. None starts a later one."""

_OF_THE_WHOLE = (
    *("architectures", "id2label", "label2id", "num_labels", "problem_type"),
    *("token_classification_bias", "tie_word_embeddings", "eos_token_id", "is_causal"),
)
_FOR_OPENRLHF = ("hidden_size", "value_head_prefix")
"""It makes its head from these keys of the outer config."""


@dataclasses.dataclass(frozen=True)
class Multimodal:
    model_type: str
    class_prefix: str
    towers: tuple[str, ...]
    """The modules beside the text model, such as `vision_tower`. No text passes through them."""
    unread: tuple[str, ...] = ()
    """Keys of the text config that only the classes for text alone obey."""
    converted: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Makes the text config one of the family's, if it is not."""

    @property
    def tower_pattern(self) -> str:
        """Matches the whole name of anything in a tower."""
        return rf"(base_model\.model\.)?(model\.)?({'|'.join(self.towers)})\..*"

    def text_config(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """With what the outer config says of the model as a whole."""
        text = {k: v for k, v in (raw.get("text_config") or {}).items() if k not in self.unread}
        outer = {key: raw[key] for key in _OF_THE_WHOLE if raw.get(key) is not None}
        if not text.get("is_causal", True):
            outer.pop("is_causal", None)
        return self.converted(text | outer)

    def whole_config(self, raw: Mapping[str, Any], text: dict[str, Any]) -> dict[str, Any]:
        """`raw` around another text config."""
        outer = {k: v for k, v in raw.items() if k not in (*_OF_THE_WHOLE, "auto_map")}
        shared = (*_OF_THE_WHOLE, *_FOR_OPENRLHF, "dtype", "torch_dtype")
        outer |= {k: text[k] for k in shared if k in text}
        return outer | {"text_config": {k: v for k, v in text.items() if k != "architectures"}}


def as_text_model(name: str, root: str) -> str:
    """What a tensor is called in a model for text alone, whose backbone is `root`."""
    name = name.replace("language_model.lm_head.", "lm_head.")
    inside = next((old for old in TEXT_ROOTS if name.startswith(f"{old}.")), None)
    return root + name.removeprefix(inside) if inside else name


def as_multimodal(name: str, root: str) -> str:
    return TEXT_ROOT + name.removeprefix(root) if name.startswith(f"{root}.") else name
