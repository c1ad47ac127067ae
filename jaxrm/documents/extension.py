"""How the rest of jaxrm reaches the document encoder, and where its weights start from."""

import functools
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.documents import evaluation, export
from jaxrm.documents.bert_files import BertFolder
from jaxrm.documents.export import WEIGHTS_FILE
from jaxrm.documents.vectors import DocumentNetwork, VectorSpec
from jaxrm.errors import UserError
from jaxrm.forest.readouts import SideInput
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.reading.tensors import open_safetensors
from jaxrm.models.config import ModelConfig
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.weight import WeightFactory
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

logger = logging.getLogger(__name__)

DOCUMENT_TOKENS = 12
"""For each token of the LM: passages of 256 tokens beside questions and answers of about 20."""


class DocumentExtension:
    name = "prefixes"
    open, export = staticmethod(export.open_export), staticmethod(export.write_export)
    evaluate, prompts = staticmethod(evaluation.evaluate), staticmethod(evaluation.prompts)

    def __init__(self, config: ModelConfig, lm: DecoderSpec) -> None:
        if lm.has_delta_net:
            raise UserError("--model.encoder needs an LM with attention in every layer.")
        if any(layer.lender is not None for layer in lm.layers):
            raise UserError("--model.encoder needs an LM whose every layer makes its own keys.")
        self.encoder = BertFolder(config.encoder)
        layers, depth, bert = config.document_layers, len(lm.layers), self.encoder.spec
        if not layers or not all(0 <= layer < depth for layer in layers):
            raise UserError(f"--model.document_layers needs layers from 0 to {depth - 1}.")
        sizes = config.document_vectors, config.learned_vectors
        self.spec = VectorSpec(bert, *sizes, layers, config.use_prefix)
        states = bert.layers * 4 * bert.hidden + 16 * (bert.hidden + bert.mlp)
        self.bytes_per_token = DOCUMENT_TOKENS * (states + 8 * lm.hidden)
        self._lm, self._warm_start = lm, config.warm_start
        self._reported = False

    def module(self, training: bool, tp: int) -> DocumentNetwork:
        self.encoder.check_tp(tp)
        return DocumentNetwork(
            WeightFactory(training), self.spec, len(self._lm.layers), self._lm.hidden
        )

    def tokenizer(self, longest: int) -> Any:
        self.encoder.check_tokens(longest)
        return self.encoder.tokenizer

    def stand_in(self, longest: int) -> SideInput:
        return SideInput(np.zeros(longest, np.int32), max(longest // DOCUMENT_TOKENS, 1))

    def initial_readers(self, param_specs: Mapping[str, ParamSpec], seed: int) -> dict[str, Reader]:
        """From the warm start if it has the weight; else pretrained, or new from `seed`."""
        own = {
            name: param_spec
            for name, param_spec in param_specs.items()
            if name.startswith("prefixes.")
        }
        loaded = self._loaded(own) if self._warm_start else {}
        readers = {name: _new_weight(name, param_spec, seed) for name, param_spec in own.items()}
        encoder = {name: param_spec for name, param_spec in own.items() if ".encoder." in name}
        if encoder.keys() - loaded.keys():
            readers |= self.encoder.readers(encoder)
        return readers | loaded

    def _loaded(self, param_specs: Mapping[str, ParamSpec]) -> dict[str, Reader]:
        path = Path(self._warm_start)
        if not path.is_file():
            folder = fetch(self._warm_start, [WEIGHTS_FILE])
            path = (folder / "export" if (folder / "export").is_dir() else folder) / WEIGHTS_FILE
        tensors = open_safetensors(path)
        fits = {
            n: t.read
            for n, t in tensors.items()
            if n in param_specs and t.shape == param_specs[n].shape
        }
        if not fits:
            raise UserError(f"{path} has no weight with a name and a shape that this model has.")
        left, unused = param_specs.keys() - fits.keys(), tensors.keys() - fits.keys()
        if not self._reported:
            self._reported = True
            logger.log(
                logging.WARNING if left or unused else logging.INFO,
                "Loaded from %s: %s. Left as they start: %s. Unknown or of another shape: %s.",
                *(path, *(_listed(set(names), set(param_specs)) for names in (fits, left, unused))),
            )
        return fits


def _listed(names: set[str], every: set[str]) -> str:
    encoder = {name for name in every if ".encoder." in name}
    if encoder <= names:
        names = names - encoder | {"prefixes.encoder.*"}
    return ", ".join(sorted(names)) or "nothing"


def _new_weight(name: str, param_spec: ParamSpec, seed: int) -> Reader:
    """Gates and biases start at zero. Vectors are standard normal, like the states of a norm."""

    @functools.cache
    def array() -> np.ndarray:
        if not param_spec.decays:
            return np.zeros(param_spec.shape)
        deviation = param_spec.shape[-1] ** -0.5 if name.endswith(".kernel") else 1
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return rng.normal(0, deviation, param_spec.shape)

    return lambda index: array()[index]
