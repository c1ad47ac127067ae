"""This package has the supported architectures. Each file lists related ones in `FAMILIES`."""

import importlib
import pkgutil
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__)
    for family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES
}


def family_of(raw: dict[str, Any], source: str) -> Family:
    """Return the family for the content of a `config.json`, or that of its text model."""
    model_type = str(raw.get("model_type"))
    families = FAMILIES.values()
    text_models = [f for f in families if f.multimodal and f.multimodal.model_type == model_type]
    if len(text_models) > 1 and isinstance(raw.get("text_config"), dict):
        text_type = raw["text_config"].get("model_type", text_models[0].model_type)
        text_models = [family for family in text_models if family.model_type == text_type]
        model_type = f"{model_type} around {text_type}"
    by_config = [family for family in families if family.matches_config(raw)]
    by_type = [family for family in families if family.model_type == model_type]
    if candidates := by_config + text_models + by_type:
        return candidates[0]
    supported = {*FAMILIES, *(f.multimodal.model_type for f in families if f.multimodal)}
    raise UserError(
        f"{source} has the architecture {model_type!r}, which is not supported. "
        f"These are: {', '.join(sorted(supported))}."
    )
