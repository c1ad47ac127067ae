"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    return decoder(config, llama.by_layer_type(config, llama.layer(config, qkv_bias=True)))


FAMILY = dataclasses.replace(llama.FAMILY, model_type="qwen2", class_prefix="Qwen2", spec=_spec)
