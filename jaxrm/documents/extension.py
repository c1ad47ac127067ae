"""This is the document encoder's interface to the rest of jaxrm, and its initialization."""

import functools
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.documents import evaluation
from jaxrm.documents.bert_files import BertFolder
from jaxrm.documents.export import WEIGHTS_FILE, open_export, write_export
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
"""The assumed passage tokens for each LM token: 256 beside a question and answer of about 20."""


class DocumentExtension:
    """This `Extension` adds a document encoder to a frozen LM."""

    name = "prefixes"
    open = staticmethod(open_export)
    export = staticmethod(write_export)
    evaluate = staticmethod(evaluation.evaluate)
    prompts = staticmethod(evaluation.prompts)

    def __init__(self, config: ModelConfig, lm: DecoderSpec) -> None:
        if lm.has_delta_net:
            raise UserError("--model.encoder needs an LM with attention in every layer.")
        if any(layer.kv_source is not None for layer in lm.layers):
            raise UserError("--model.encoder needs an LM without KV sharing between layers.")
        self.encoder = BertFolder(config.encoder)
        bert = self.encoder.spec
        layers = config.document_layers
        depth = len(lm.layers)
        if not layers or not all(0 <= layer < depth for layer in layers):
            raise UserError(f"--model.document_layers needs layers from 0 to {depth - 1}.")
        self.spec = VectorSpec(
            bert, config.document_vectors, config.learned_vectors, layers, config.use_prefix
        )
        encoder_bytes = bert.layers * 4 * bert.hidden + 16 * (bert.hidden + bert.mlp)
        self.bytes_per_token = DOCUMENT_TOKENS * (encoder_bytes + 8 * lm.hidden)
        self._lm = lm
        self._warm_start = config.warm_start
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
        """Return each weight's initial value: from the warm start, else pretrained, else random."""
        specs = {name: spec for name, spec in param_specs.items() if name.startswith("prefixes.")}
        loaded = self._loaded(specs) if self._warm_start else {}
        readers = {name: _new_weight(name, spec, seed) for name, spec in specs.items()}
        encoder = {name: spec for name, spec in specs.items() if ".encoder." in name}
        if encoder.keys() - loaded.keys():
            readers |= self.encoder.readers(encoder)
        return readers | loaded

    def _loaded(self, param_specs: Mapping[str, ParamSpec]) -> dict[str, Reader]:
        """Return readers for the weights that the warm start has in the right shape."""
        path = Path(self._warm_start)
        if not path.is_file():
            folder = fetch(self._warm_start, [WEIGHTS_FILE])
            path = (folder / "export" if (folder / "export").is_dir() else folder) / WEIGHTS_FILE
        tensors = open_safetensors(path)
        loaded = {
            name: tensor.read
            for name, tensor in tensors.items()
            if name in param_specs and tensor.shape == param_specs[name].shape
        }
        if not loaded:
            raise UserError(f"{path} has no weight with a name and a shape that this model has.")
        missing = param_specs.keys() - loaded.keys()
        unused = tensors.keys() - loaded.keys()
        if not self._reported:
            self._reported = True
            logger.log(
                logging.WARNING if missing or unused else logging.INFO,
                "Loaded from %s: %s. Left as they start: %s. Unknown or of another shape: %s.",
                path,
                _listed(set(loaded), set(param_specs)),
                _listed(missing, set(param_specs)),
                _listed(unused, set(param_specs)),
            )
        return loaded


def _listed(names: set[str], all_names: set[str]) -> str:
    """Join weight names for a message, with one wildcard if all the encoder's are among them."""
    encoder = {name for name in all_names if ".encoder." in name}
    if encoder <= names:
        names = names - encoder | {"prefixes.encoder.*"}
    return ", ".join(sorted(names)) or "nothing"


def _new_weight(name: str, param_spec: ParamSpec, seed: int) -> Reader:
    """Return a reader of a new weight. Gates and biases are zero, and vectors standard normal."""

    @functools.cache
    def array() -> np.ndarray:
        if not param_spec.decays:
            return np.zeros(param_spec.shape)
        deviation = param_spec.shape[-1] ** -0.5 if name.endswith(".kernel") else 1
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return rng.normal(0, deviation, param_spec.shape)

    return lambda index: array()[index]
