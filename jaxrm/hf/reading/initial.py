"""Open the files that a model starts from: a pretrained model, an adapter and a state dict."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.adapters.peft import Adapter, LoraWeights
from jaxrm.hf.reading.folder import METADATA_FILE, ModelFolder, has_weights
from jaxrm.hf.reading.heads import StoredHead
from jaxrm.hf.reading.remote_code import refuse_unknown_head
from jaxrm.hf.reading.state_dicts import VALUE_HEAD, StateDict
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.weight_mapping import WeightMapping, check_tensors, map_decoder_weights
from jaxrm.json_files import read_versioned
from jaxrm.models.config import ModelConfig
from jaxrm.models.decoder import Decoder
from jaxrm.nn.weight import WeightFactory, param_specs_of
from jaxrm.storage.copies import copy_of


class InitialWeights:
    """This finds a model's initial backbone, head and LoRA weights among its files."""

    def __init__(self, base: ModelFolder, config: ModelConfig) -> None:
        self.base = base
        family = base.family
        self.projections = {
            module: mapping.fused_shape
            for name, mapping in dense_mappings(base, frozen_layers=0, with_logits=False).items()
            if name.endswith(".kernel")
            for module in mapping.modules
        }
        """The (outputs, inputs) of every projection, by its Hugging Face name."""
        if config.adapter and base.is_adapter:
            raise UserError(
                f"--model.name {base.name} is an adapter, so --model.adapter can't add another. "
                "Merge the first: jaxrm export ADAPTER --format merged --output FOLDER."
            )
        adapter = base.name if base.is_adapter else config.adapter
        self.adapter = Adapter(adapter, family, base.spec, self.projections) if adapter else None
        warm_start = config.warm_start
        self.state_dict = StateDict(copy_of(warm_start), family) if warm_start else None

    @property
    def factors(self) -> Mapping[str, LoraWeights]:
        """Return the adapter's LoRA weights by HF module, or nothing if there is no adapter."""
        return self.adapter.factors if self.adapter else {}

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """Return the metadata in the `jaxrm.json` of these weights, if jaxrm exported them."""
        if self.head_file:
            return {}
        if self.adapter and (path := self.adapter.folder / METADATA_FILE).exists():
            return read_versioned(path)
        return self.base.metadata

    @property
    def replaces_backbone(self) -> bool:
        """Return whether the backbone comes from the state dict, and not the base model."""
        return self.state_dict is not None and self.state_dict.has_backbone

    @functools.cached_property
    def head_file(self) -> StateDict | None:
        """Return the state dict that supplies the head, if one does.

        That is the one that the user named, or else one in the folder of a model that has no head.
        """
        if self.state_dict or (self.adapter and self.adapter.head):
            return self.state_dict
        folders = [self.adapter.folder] if self.adapter else []
        if self.base.task == "causal":
            folders.append(self.base.folder)
        for folder in folders:
            if state_dict := StateDict.beside(folder, self.base.family):
                return state_dict
        return None

    @functools.cached_property
    def head(self) -> StoredHead | None:
        """Return the head that the files hold, or None for a plain language model."""
        base = self.base
        if self.head_file:
            return self.head_file.head
        if self.adapter and self.adapter.head:
            return self.adapter.head
        if base.remote_code:
            return base.remote_code.head(base.weights, lambda: base.tensors)
        if base.task == "causal":
            if not self._value_head_inside:
                refuse_unknown_head(base.raw_config, base.weights)
            return self._value_head_inside
        names = {"head.kernel": f"{self._classifier}.weight"}
        if self._classifier_has_bias:
            names["head.bias"] = f"{self._classifier}.bias"
        labels = tuple(str(label) for _, label in sorted(base.config.id2label.items()))
        per_token = base.task == "token"
        return StoredHead(base.weights, names, lambda: base.tensors, labels, per_token=per_token)

    @functools.cached_property
    def _value_head_inside(self) -> StoredHead | None:
        """Return the value head that older TRL saved among the LM's tensors, if there is one.

        Only local files are checked, so that a hub model is not downloaded just for this.
        """
        base = self.base
        if has_weights(Path(base.weights)) and base.tensors.keys() & VALUE_HEAD.head.values():
            return StoredHead.among(base.tensors, VALUE_HEAD.head, base.weights)
        return None

    @property
    def _classifier(self) -> str:
        return self.base.family.token_head if self.base.task == "token" else "score"

    @property
    def _classifier_has_bias(self) -> bool:
        """Return whether the classifier has a bias, as some sequence classifiers' files do."""
        if self.base.task == "token":
            return getattr(self.base.config, "token_classification_bias", True)
        return "score.bias" in self.base.tensor_names()

    def backbone(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """Return the backbone's tensors, checked against `shapes`, with no adapter merged in."""
        base, family = self.base, self.base.family
        lm_head = f"{family.lm_head}.weight"
        if self.state_dict and self.replaces_backbone:
            tensors = self.state_dict.backbone(shapes)
            if lm_head in shapes and lm_head not in tensors:
                tensors[lm_head] = self.lm_head(shapes[lm_head])
            return tensors
        ignored = [family.unused(base.spec), f"^{re.escape(lm_head)}"]
        if base.remote_code:
            ignored += [f"^{re.escape(name)}" for name in base.remote_code.names.values()]
        elif base.task != "causal":
            ignored.append(rf"^{self._classifier}\.(weight|bias)")
        elif self._value_head_inside:
            ignored += [f"^{re.escape(name)}" for name in VALUE_HEAD.head.values()]
        check_tensors(shapes, base.tensors, base.weights, "|".join(ignored))
        return base.tensors

    def lm_head(self, shape: tuple[int, ...]) -> Tensor:
        name = f"{self.base.family.lm_head}.weight"
        check_tensors({name: shape}, self.base.tensors, self.base.weights, ignored="")
        return self.base.tensors[name]

    def check_tie(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise a `UserError` if the embeddings and the LM head are tied, but differ."""
        family = self.base.family
        embed = f"{family.root}.{family.modules['embed']}"
        lm_head = family.lm_head
        embedding = tensors[f"{embed}.weight"]
        output = tensors.get(f"{lm_head}.weight")
        if output is None:
            return
        if not np.allclose(embedding.sample(), output.sample(), rtol=1e-2, atol=1e-6):
            raise UserError(
                f"{self.base.weights} sets tie_word_embeddings, but {lm_head}.weight differs from "
                f"{embed}.weight. Set it to false in config.json."
            )


def dense_mappings(
    base: ModelFolder, frozen_layers: int, with_logits: bool
) -> dict[str, WeightMapping]:
    """Return the weight mappings of the decoder as it is without quantization and LoRA."""
    make = WeightFactory(trainable=False)
    decoder = Decoder(make, base.spec, tp=1, frozen_layers=frozen_layers, with_logits=with_logits)
    param_specs = {f"decoder.{name}": spec for name, spec in param_specs_of(decoder).items()}
    return map_decoder_weights(base.family, base.spec, param_specs)
