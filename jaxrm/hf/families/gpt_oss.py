"""gpt-oss has attention sinks, and MoE layers with biases and a clamped SwiGLU."""

from typing import Any

import numpy as np

from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA
from jaxrm.hf.family import MoELayout, decoder
from jaxrm.models.spec import Clamp, DecoderSpec, MlpSpec, MoESpec


def _gpt_oss(config: Any) -> DecoderSpec:
    """Build gpt-oss. Its config has `hidden_act`, which its experts ignore."""
    clamp = Clamp(limit=config.swiglu_limit, slope=config.swiglu_alpha)
    width = config.intermediate_size
    mlp = MoESpec(
        each=MlpSpec(width=width, activation="silu", gated=True, bias=True, clamp=clamp),
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        normalized=True,
        router_bias=True,
    )
    layer = llama.layer(config, config.attention_bias, mlp=mlp, sinks=True)
    return decoder(config, llama.some_windowed(config, layer))


def _even_rows(layer: Any) -> np.ndarray:
    return 2 * np.arange(layer.mlp.each.width)


_GPT_OSS = LLAMA.variant(
    "gpt_oss",
    "GptOss",
    _gpt_oss,
    {
        "attention.sinks": "self_attn.sinks",
        "mlp.router": "mlp.router",
        "mlp.experts.gate": "mlp.experts.*.gate_up_proj",
        "mlp.experts.up": "mlp.experts.*.gate_up_proj",
        "mlp.experts.down": "mlp.experts.*.down_proj",
        "mlp.down_bias": "mlp.experts.*.down_proj.bias",
    },
    rows={"mlp.experts.gate": _even_rows, "mlp.experts.up": lambda layer: _even_rows(layer) + 1},
    moe_layout=MoELayout(router="mlp.router", transposed=True, always_stacked=True),
    lora_on_experts=False,
)
FAMILIES = (_GPT_OSS,)
