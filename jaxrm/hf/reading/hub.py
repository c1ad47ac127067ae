"""Find a model's files, in a folder or on the hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """The folder `name`, or the hub's cached folder with the files that match downloaded."""
    if Path(name).is_dir():
        return Path(name)
    if not name:
        raise UserError("No model is named. Give --model.name a hub id or a folder.")
    if Path(name).is_file():
        raise UserError(
            f"{name} is a file, and a model or an adapter is a folder or a hub id. To train from "
            "a state dict, pass it as --model.warm_start."
        )
    import huggingface_hub.utils

    class LateBar(huggingface_hub.utils.tqdm):
        """Files that are cached already get no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        wanted = list(patterns)
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=wanted, tqdm_class=LateBar)
        )
    except Exception as error:  # Its HTTP client, its cache and its validators each have types.
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not serve it. "
            f"A gated model needs `hf auth login`. The hub client said: {reason}"
        ) from None
