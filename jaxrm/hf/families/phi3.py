"""Phi-3 and Phi-4: Mistral with fused tensors, and rotation of part of each head."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.hf.rope import ORIGINAL
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    layer = llama.layer(config, partial_rope=True)
    windowed = dataclasses.replace(layer, window=config.sliding_window)
    return decoder(config, [windowed] * config.num_hidden_layers)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="phi3",
    class_prefix="Phi3",
    spec=_spec,
    layer_modules={
        **llama.FAMILY.layer_modules,
        **dict.fromkeys(("attention.q", "attention.k", "attention.v"), "self_attn.qkv_proj"),
        **dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj"),
    },
    rope_keys={key: key for key in ("rope_theta", "partial_rotary_factor", ORIGINAL)},
)
