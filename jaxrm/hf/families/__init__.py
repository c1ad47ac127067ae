"""The supported architectures. A new one is a file here that defines `FAMILY`."""

import importlib
import pkgutil
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family

_modules = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
FAMILIES: dict[str, Family] = {module.FAMILY.model_type: module.FAMILY for module in _modules}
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
