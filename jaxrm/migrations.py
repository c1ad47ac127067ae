"""How the files of earlier formats are read. Each migration names the formats that need it."""

from typing import Any

CHOICES_CHECKED_SINCE = 3
"""The first format of config whose writers all refused a choice that they did not know."""
_UNKNOWN_CHOICE_MEANT = {
    "tune": "head",
    "adapter_mode": "frozen",
    "schedule": "constant_with_warmup",
    "best_is": "highest",
}


def unknown_choice(name: str, default: Any) -> Any:
    """Return what the writers of formats 1 and 2 took an unknown choice of a setting for."""
    return _UNKNOWN_CHOICE_MEANT.get(name, default)
