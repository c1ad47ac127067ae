"""Open a pretrained BERT or RoBERTa, and map its Hugging Face tensors to jaxrm's weights."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxrm.documents.bert import BertSpec
from jaxrm.errors import UserError
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.reading.tensors import open_model_tensors
from jaxrm.hf.tokenizer import TOKENIZER_FILES, load_tokenizer
from jaxrm.hf.weight_mapping import WeightMapping, check_tensors
from jaxrm.json_files import read_json
from jaxrm.models.spec import ACTIVATIONS
from jaxrm.nn.norm import NormSpec
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
_MODULES = {
    "embed": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_LAYER_MODULES = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_IGNORED = r"^(pooler|cls|lm_head|classifier|qa_outputs)\..*|\.(position_ids|token_type_ids)"


class BertFolder:
    """This is a pretrained encoder's config and tokenizer. Its weights are read on demand."""

    def __init__(self, name: str) -> None:
        from transformers import CONFIG_MAPPING

        self.name = name
        self.folder = fetch(name, ["config.json", *TOKENIZER_FILES])
        raw = read_json(self.folder / "config.json")
        if raw.get("model_type") not in MODEL_TYPES:
            raise UserError(
                f"--model.encoder {name} has the architecture {raw.get('model_type')!r}, which is "
                f"not supported. These are: {', '.join(MODEL_TYPES)}."
            )
        config = CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
        positions = raw.get("position_embedding_type") or "absolute"
        if config.is_decoder or positions != "absolute" or config.hidden_act not in ACTIVATIONS:
            raise UserError(
                f"--model.encoder {name} must have is_decoder false, absolute positions, and one "
                f"of these activations: {', '.join(ACTIVATIONS)}."
            )
        self.spec = BertSpec(
            vocab=config.vocab_size,
            hidden=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            mlp=config.intermediate_size,
            activation=config.hidden_act,
            norm=NormSpec(config.layer_norm_eps, centred=True),
            positions=config.max_position_embeddings,
            first_position=0 if config.model_type == "bert" else config.pad_token_id + 1,
            token_types=config.type_vocab_size,
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.name)

    def check_tp(self, tp: int) -> None:
        if self.spec.heads % tp:
            raise UserError(
                f"tp={tp} can't split the {self.spec.heads} attention heads of {self.name}. "
                "Put the other devices on fsdp or dp."
            )

    def check_tokens(self, longest: int) -> None:
        """Raise a `UserError` unless the encoder can embed `longest` tokens of its tokenizer."""
        spec = self.spec
        max_tokens = spec.positions - spec.first_position
        if longest > max_tokens:
            raise UserError(
                f"{self.name} reads {max_tokens} tokens. Lower --data.max_document_length."
            )
        if len(self.tokenizer) > spec.vocab:
            raise UserError(f"The tokenizer of {self.name} has more than its {spec.vocab} ids.")

    def readers(self, param_specs: Mapping[str, ParamSpec]) -> dict[str, Reader]:
        """Return a reader of the pretrained value of each weight of a `Bert` in `param_specs`."""
        tensors = {_bare(name): tensor for name, tensor in open_model_tensors(self.name).items()}
        mappings = {name: map_encoder_weight(name, spec) for name, spec in param_specs.items()}
        shapes = {name: mapping.hf_shape for mapping in mappings.values() for name in mapping.names}
        check_tensors(shapes, tensors, self.name, _IGNORED)
        return {name: mapping.reader(tensors) for name, mapping in mappings.items()}


def _bare(name: str) -> str:
    """Strip a head model's prefix from a tensor's name, and rename `gamma` and `beta`."""
    name = name.removeprefix("bert.").removeprefix("roberta.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def map_encoder_weight(name: str, param_spec: ParamSpec) -> WeightMapping:
    """Return the mapping from a weight of a `Bert` to its Hugging Face tensors."""
    parts = name.rpartition("encoder.")[2].split(".")
    suffix = "bias" if parts[-1] == "bias" else "weight"
    if param_spec.layers is None:
        return WeightMapping(param_spec, (f"{_MODULES[parts[0]]}.{suffix}",))
    module = _LAYER_MODULES[parts[1]]
    return WeightMapping(
        param_spec, tuple(f"encoder.layer.{i}.{module}.{suffix}" for i in param_spec.layers)
    )
