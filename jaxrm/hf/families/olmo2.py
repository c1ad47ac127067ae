"""OLMo 2: norms after the blocks only, and a QK norm over all heads together."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama, qwen3
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec, LayerSpec


def layer(config: Any) -> LayerSpec:
    plain = llama.layer(config, config.attention_bias, qk_norm=True, qk_norm_spans_heads=True)
    return dataclasses.replace(plain, pre_norms=False, post_norms=True)


def _spec(config: Any) -> DecoderSpec:
    return decoder(config, [layer(config)] * config.num_hidden_layers)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="olmo2",
    class_prefix="Olmo2",
    spec=_spec,
    layer_modules={
        **{ours: theirs for ours, theirs in qwen3.FAMILY.layer_modules.items() if "." in ours},
        "post_attention_norm": "post_attention_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    },
)
