"""Families with gated delta nets in most layers, and attention in the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.families import llama, qwen
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.models.spec import DecoderSpec, DeltaNetSpec, ExpertsSpec, LayerSpec
from jaxrm.nn.norm import NormSpec

_SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
_DELTA_NET = {
    "delta.qkv": "linear_attn.in_proj_qkv",
    "delta.gate": "linear_attn.in_proj_z",
    "delta.rate": "linear_attn.in_proj_b",
    "delta.step": "linear_attn.in_proj_a",
    "delta.out": "linear_attn.out_proj",
    "delta.norm": "linear_attn.norm",
    "delta.convolution": "linear_attn.conv1d.weight",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.log_speed": "linear_attn.A_log",
}
_EXPERTS = {
    **qwen.EXPERTS,
    **{f"mlp.shared.{part}": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "mlp.shared_gate": "mlp.shared_expert_gate",
}


def _delta_net(config: Any) -> DeltaNetSpec:
    for key in _SIZES:
        if getattr(config, key) < 1:
            raise UserError(f"The model's {key} must be at least 1, not {getattr(config, key)}.")
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    if heads % key_heads:
        raise UserError(
            f"The model's linear_num_value_heads ({heads}) must be a multiple of its "
            f"linear_num_key_heads ({key_heads})."
        )
    return DeltaNetSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        activation=config.hidden_act,
        norm=NormSpec(config.rms_norm_eps),
    )


def _by_part(layer: Any) -> np.ndarray:
    """Their channels are all the queries, then the keys, then the values."""
    net = layer.mixer
    keys = net.key_heads * net.key_dim
    qkv = np.split(np.arange(net.channels), [keys, 2 * keys])
    return np.hstack([part.reshape(net.key_heads, -1) for part in qkv]).ravel()


def _qwen_layers(config: Any, mlp: ExpertsSpec | None = None) -> list[LayerSpec]:
    """For text, the three sections of a multimodal RoPE have one position, so they are plain."""
    bias = config.attention_bias
    full = llama.layer(config, bias, partial_rope=True, mlp=mlp, qk_norm=True, gated=True)
    full = replace(full, norm=NormSpec(config.rms_norm_eps, scale_offset=1.0))
    # A delta net turns nothing. With the same RoPE, no layer has to choose between two.
    linear = replace(full, mixer=_delta_net(config))
    return llama.by_layer_type(config, full_attention=full, linear_attention=linear)


def _qwen3_5(config: Any) -> DecoderSpec:
    return decoder(config, _qwen_layers(config))


def _qwen3_5_moe(config: Any) -> DecoderSpec:
    routed = llama.experts(config, config.num_experts, config.moe_intermediate_size)
    shared = replace(routed.each, width=config.shared_expert_intermediate_size)
    return decoder(config, _qwen_layers(config, replace(routed, shared=shared)))


_QWEN3_5 = LLAMA.variant(
    "qwen3_5_text",
    "Qwen3_5",
    _qwen3_5,
    QK_NORMS | _DELTA_NET,
    rows={"delta.qkv": _by_part, "delta.convolution": _by_part},
    ignored=rf"{LLAMA.ignored}|^mtp\..*",  # A further layer, for speculative decoding.
    multimodal=Multimodal("qwen3_5", ("visual",)),
)
_QWEN3_5_MOE = _QWEN3_5.variant(
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    _qwen3_5_moe,
    _EXPERTS,
    multimodal=Multimodal("qwen3_5_moe", ("visual",)),
    lora_on_experts=False,
)
FAMILIES = (_QWEN3_5, _QWEN3_5_MOE)
