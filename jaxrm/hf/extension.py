"""Weights that train beside a frozen LM. All that is particular to them stays in their package."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from flax import nnx

from jaxrm.forest.readouts import SideInput
from jaxrm.hf.reading.folder import NOTES_FILE
from jaxrm.hf.reading.hub import fetch
from jaxrm.json_files import read_stamped
from jaxrm.models.config import ModelConfig
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

_DOCUMENTS = "jaxrm.documents.extension:DocumentExtension"
"""Found by name, like a family or a loss, so that a run without it never imports it."""


class Extension(Protocol):
    name: ClassVar[str]
    """Its weights' names start with this."""
    bytes_per_token: int
    """What it needs on a device for each token of the LM."""

    def module(self, training: bool, tp: int) -> nnx.Module:
        """Called with a batch's `SideInputs` and the `Execution`, it gives an `AttentionHook`."""

    def initial_readers(
        self, param_specs: Mapping[str, ParamSpec], seed: int
    ) -> dict[str, Reader]: ...

    def tokenizer(self, longest: int) -> Any:
        """For side inputs of up to `longest` tokens."""

    def stand_in(self, longest: int) -> SideInput:
        """A side input of the size that a plan should allow for."""

    def export(self, trained: Any, folder: Path, dtype: np.dtype, form: str) -> None: ...

    def evaluate(self, engine: Any, records: Any, **options: Any) -> dict[str, Any]: ...

    def prompts(self, engine: Any, records: Any) -> list[Any]: ...


def extension_of(config: ModelConfig, lm: DecoderSpec) -> Extension | None:
    return pkgutil.resolve_name(_DOCUMENTS)(config, lm) if config.encoder else None


def open_extension(name: str, base: str | None) -> Any:
    """The trained model in the export `name`; None if that is not an extension's."""
    path = fetch(name, [NOTES_FILE]) / NOTES_FILE
    notes = read_stamped(path) if path.exists() else {}
    is_one = "documents" in notes
    return pkgutil.resolve_name(_DOCUMENTS).open(notes, name, base) if is_one else None
