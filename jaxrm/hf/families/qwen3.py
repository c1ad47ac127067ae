"""Qwen3's dense models: Llama with a norm on each head's queries and keys."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    layer = llama.layer(config, config.attention_bias, qk_norm=True)
    return decoder(config, llama.by_layer_type(config, layer))


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen3",
    class_prefix="Qwen3",
    spec=_spec,
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
    },
)
