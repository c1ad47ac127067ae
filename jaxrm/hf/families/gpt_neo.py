"""GPT-Neo: GPT-2 with local layers and unscaled attention."""

import dataclasses
from typing import Any

from jaxrm.hf.families import gpt2
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    windows = (config.window_size if kind == "local" else None for kind in config.attention_layers)
    return gpt2.gpt2_like(config, config.intermediate_size, windows, scale=1.0)


FAMILY = dataclasses.replace(
    gpt2.FAMILY,
    model_type="gpt_neo",
    class_prefix="GPTNeo",
    spec=_spec,
    layer_modules={
        "attention_norm": "ln_1",
        "attention.q": "attn.attention.q_proj",
        "attention.k": "attn.attention.k_proj",
        "attention.v": "attn.attention.v_proj",
        "attention.out": "attn.attention.out_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    conv1d=False,
    ignored=r"attn\.attention\.(bias|masked_bias)",
)
