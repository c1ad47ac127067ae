"""Mixtral: Mistral with experts in every layer."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec, ExpertsSpec, MlpSpec


def experts(config: Any, count: int, width: int, normalized: bool = True) -> ExpertsSpec:
    each = MlpSpec(width=width, activation=config.hidden_act, gated=True)
    chosen = config.num_experts_per_tok
    return ExpertsSpec(each=each, count=count, chosen=chosen, normalized=normalized)


def _spec(config: Any) -> DecoderSpec:
    mlp = experts(config, config.num_local_experts, config.intermediate_size)
    layer = dataclasses.replace(llama.layer(config), mlp=mlp, window=config.sliding_window)
    return decoder(config, [layer] * config.num_hidden_layers)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="mixtral",
    class_prefix="Mixtral",
    spec=_spec,
    layer_modules={
        **llama.FAMILY.layer_modules,
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.gate": "block_sparse_moe.experts.*.w1",
        "mlp.experts.up": "block_sparse_moe.experts.*.w3",
        "mlp.experts.down": "block_sparse_moe.experts.*.w2",
    },
)
