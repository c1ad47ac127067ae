"""Gemma 2: soft caps, alternating windows, and a norm on each side of each block."""

import dataclasses
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.norm import NormSpec


def gemma_like(config: Any, **attention: Any) -> DecoderSpec:
    if config.use_bidirectional_attention:
        raise UserError("The model sets use_bidirectional_attention; jaxrm's attention is causal.")
    layer = llama.layer(
        config,
        config.attention_bias,
        config.hidden_activation,
        scale=config.query_pre_attn_scalar**-0.5,
        **attention,
    )
    norm = NormSpec(config.rms_norm_eps, scale_offset=1.0)
    layers = llama.by_layer_type(config, dataclasses.replace(layer, norm=norm, post_norms=True))
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return decoder(config, layers, embed_scale=scale, logit_cap=cap)


def _spec(config: Any) -> DecoderSpec:
    return gemma_like(config, soft_cap=config.attn_logit_softcapping)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="gemma2",
    class_prefix="Gemma2",
    spec=_spec,
    layer_modules={
        **llama.FAMILY.layer_modules,
        "post_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    },
)
