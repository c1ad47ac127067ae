"""The supported architectures. Each file here lists related ones in its `FAMILIES`."""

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
    """By the content of a `config.json`. That of a multimodal model is its text model's."""
    kind, families = str(raw.get("model_type")), FAMILIES.values()
    inside = [f for f in families if f.multimodal and f.multimodal.model_type == kind]
    if len(inside) > 1 and isinstance(raw.get("text_config"), dict):  # That says which it is.
        text_kind = raw["text_config"].get("model_type", inside[0].model_type)
        inside = [family for family in inside if family.model_type == text_kind]
        kind = f"{kind} around {text_kind}"
    claiming = [family for family in families if family.claims(raw)]
    named = [family for family in families if family.model_type == kind]
    if found := claiming + inside + named:
        return found[0]
    supported = {*FAMILIES, *(f.multimodal.model_type for f in families if f.multimodal)}
    raise UserError(
        f"{source} has the architecture {kind!r}, which is not supported. "
        f"These are: {', '.join(sorted(supported))}."
    )
