"""Qwen3.5's text model: gated delta nets, with gated attention in one layer of four."""

import dataclasses
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import qwen3
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
)
from jaxrm.nn.norm import NormSpec

_SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)


def layers(config: Any, mlp: MlpSpec | ExpertsSpec) -> list[LayerSpec]:
    """For text, the three sections of its multimodal RoPE have one position, so they are plain."""
    attention = AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        qk_norm=True,
        gated=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    norm = NormSpec(config.rms_norm_eps, scale_offset=1.0)
    rope = rope_of(config, config.head_dim, partial=True)
    kinds = {
        "full_attention": LayerSpec(mixer=attention, mlp=mlp, norm=norm, rope=rope),
        # A delta net turns nothing. With the same RoPE, no layer has to choose between two.
        "linear_attention": LayerSpec(mixer=_delta_net(config), mlp=mlp, norm=norm, rope=rope),
    }
    if unknown := [kind for kind in config.layer_types if kind not in kinds]:
        raise UserError(
            f"The model's layer_types has {unknown[0]!r}. Qwen3.5 has: {', '.join(kinds)}."
        )
    return [kinds[kind] for kind in config.layer_types]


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


def _spec(config: Any) -> DecoderSpec:
    mlp = MlpSpec(width=config.intermediate_size, activation=config.hidden_act, gated=True)
    return decoder(config, layers(config, mlp))


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_5_text",
    class_prefix="Qwen3_5",
    spec=_spec,
    layer_modules={
        **qwen3.FAMILY.layer_modules,
        "delta.qkv": "linear_attn.in_proj_qkv",
        "delta.gate": "linear_attn.in_proj_z",
        "delta.rate": "linear_attn.in_proj_b",
        "delta.step": "linear_attn.in_proj_a",
        "delta.out": "linear_attn.out_proj",
        "delta.norm": "linear_attn.norm",
        "delta.convolution": "linear_attn.conv1d.weight",
        "delta.step_bias": "linear_attn.dt_bias",
        "delta.log_speed": "linear_attn.A_log",
    },
    ignored=rf"{qwen3.FAMILY.ignored}|^mtp\..*",  # A further layer, for speculative decoding.
    multimodal=Multimodal("qwen3_5", ("visual",)),
)
