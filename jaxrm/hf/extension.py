"""An extension is a network that trains beside a frozen LM, such as the document encoder."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from flax import nnx

from jaxrm.forest.readouts import SideInput
from jaxrm.hf.reading.folder import METADATA_FILE
from jaxrm.hf.reading.hub import fetch
from jaxrm.json_files import read_versioned
from jaxrm.models.config import ModelConfig
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

_DOCUMENTS = "jaxrm.documents.extension:DocumentExtension"
"""The document encoder's class. It is imported by name, so that other runs never load it."""


class Extension(Protocol):
    """This is what the rest of jaxrm needs from a network that trains beside a frozen LM."""

    name: ClassVar[str]
    """The prefix of its weights' names."""
    bytes_per_token: int
    """The device memory that it needs for each token of the LM."""

    def module(self, training: bool, tp: int) -> nnx.Module:
        """Return a module that maps `SideInputs` and an `Execution` to an `AttentionHook`."""

    def initial_readers(
        self, param_specs: Mapping[str, ParamSpec], seed: int
    ) -> dict[str, Reader]: ...

    def tokenizer(self, longest: int) -> Any:
        """Return the tokenizer of side inputs, after checking that `longest` tokens fit."""

    def stand_in(self, longest: int) -> SideInput:
        """Return a dummy side input of the size that a memory plan should allow for."""

    def export(self, trained: Any, folder: Path, dtype: np.dtype, form: str) -> None: ...

    def evaluate(self, engine: Any, records: Any, **options: Any) -> dict[str, Any]: ...

    def prompts(self, engine: Any, records: Any) -> list[Any]: ...


def extension_of(config: ModelConfig, lm: DecoderSpec) -> Extension | None:
    """Return the extension that `config` asks for, or None."""
    return pkgutil.resolve_name(_DOCUMENTS)(config, lm) if config.encoder else None


def open_extension(name: str, base: str | None) -> Any:
    """Return the trained model in the export `name` if it is an extension's, or else None."""
    path = fetch(name, [METADATA_FILE]) / METADATA_FILE
    metadata = read_versioned(path) if path.exists() else {}
    if "documents" not in metadata:
        return None
    return pkgutil.resolve_name(_DOCUMENTS).open(metadata, name, base)
