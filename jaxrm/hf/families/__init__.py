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
FAMILIES |= {f.multimodal.model_type: f for f in FAMILIES.values() if f.multimodal}


def family_of(raw: dict[str, Any], source: str) -> Family:
    """By the content of a `config.json`."""
    claimant = next((family for family in FAMILIES.values() if family.claims(raw)), None)
    if family := claimant or FAMILIES.get(str(raw.get("model_type"))):
        return family
    raise UserError(
        f"{source} has the architecture {raw.get('model_type')!r}, which is not supported. "
        f"These are: {', '.join(sorted(FAMILIES))}."
    )
