"""These hybrid families use Gated DeltaNet in most layers, and full attention in the others."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.families import llama, olmo, qwen
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec, DeltaNetSpec, LayerSpec, MlpSpec, MoESpec
from jaxrm.nn.norm import NormSpec

_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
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
_FUSED_DELTA_NET = {
    **dict.fromkeys(("delta.qkv", "delta.gate"), "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(("delta.rate", "delta.step"), "linear_attn.in_proj_ba"),
}
_OLMO_DELTA_NET = {
    **{f"delta.{part}": f"linear_attn.{part}_proj" for part in "qkv"},
    "delta.gate": "linear_attn.g_proj",
    "delta.rate": "linear_attn.b_proj",
    "delta.step": "linear_attn.a_proj",
    "delta.out": "linear_attn.o_proj",
    "delta.norm": "linear_attn.o_norm",
}
_MOE_MODULES = {
    **qwen.MOE_MODULES,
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
    """Return each channel's index in the HF tensor: all queries, then keys, then values."""
    net = layer.mixer
    keys = net.key_heads * net.key_dim
    qkv = np.split(np.arange(net.channels), [keys, 2 * keys])
    return np.hstack([part.reshape(net.key_heads, -1) for part in qkv]).ravel()


def _qwen_layers(config: Any, mlp: MoESpec | None = None) -> list[LayerSpec]:
    """Return the layers of Qwen3.5 or Qwen3-Next. On text alone, M-RoPE equals plain RoPE."""
    bias = config.attention_bias
    full = llama.layer(config, bias, partial_rope=True, mlp=mlp, qk_norm=True, gated=True)
    full = replace(full, norm=NormSpec(config.rms_norm_eps, scale_offset=1.0))
    linear = replace(full, mixer=_delta_net(config), rope=None)
    return llama.by_layer_type(config, full_attention=full, linear_attention=linear)


def _qwen3_5(config: Any) -> DecoderSpec:
    return decoder(config, _qwen_layers(config))


def _qwen3_5_moe(config: Any) -> DecoderSpec:
    routed = llama.moe(config, config.num_experts, config.moe_intermediate_size)
    shared = replace(routed.each, width=config.shared_expert_intermediate_size)
    return decoder(config, _qwen_layers(config, replace(routed, shared=shared)))


def _qwen3_next(config: Any) -> DecoderSpec:
    width = config.shared_expert_intermediate_size
    shared = MlpSpec(width=width, activation=config.hidden_act, gated=True)
    return decoder(config, qwen.with_moe(config, _qwen_layers(config), shared=shared))


def _by_key_head(module: str, layer: Any) -> np.ndarray:
    """Return the rows of `module` in Qwen3-Next's fused tensor, which is grouped by key head."""
    net = layer.mixer
    if module in ("delta.qkv", "delta.gate"):
        first, second = net.channels, net.heads * net.value_dim
    else:
        first = second = net.heads
    by_head = np.arange(first + second).reshape(net.key_heads, -1)
    first_rows, second_rows = np.split(by_head, [first // net.key_heads], axis=1)
    return (first_rows if module in ("delta.qkv", "delta.rate") else second_rows).ravel()


def _olmo_hybrid(config: Any) -> DecoderSpec:
    """Build OLMo Hybrid. Its attention layers have OLMo 2's norms, and the others Llama's."""
    max_beta = 2.0 if config.linear_allow_neg_eigval else 1.0
    net = replace(_delta_net(config), norm=NormSpec(1e-5), separate_qkv=True, max_beta=max_beta)
    full = olmo.layer(config, has_rope=config.rope_parameters.get("rope_theta") is not None)
    linear = replace(full, mixer=net, pre_norms=True, post_norms=False, rope=None)
    return decoder(
        config, llama.by_layer_type(config, full_attention=full, linear_attention=linear)
    )


def _convert_olmo_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename two norms, and join the three parts of each convolution, as in published files."""
    result = {}
    for name, tensor in tensors.items():
        name = name.replace("attention_layer_norm", "input_layernorm")
        result[name.replace("feedforward_layer_norm", "post_attention_layernorm")] = tensor
    suffix = "q_conv1d.weight"
    prefixes = [name.removesuffix(suffix) for name in result if name.endswith(suffix)]
    for prefix in prefixes:
        parts = [f"{prefix}{part}_conv1d.weight" for part in "qkv"]
        if all(part in result for part in parts):
            result[f"{prefix}conv1d.weight"] = Tensor.joined([result.pop(part) for part in parts])
    return result


_QWEN3_5 = LLAMA.variant(
    "qwen3_5_text",
    "Qwen3_5",
    _qwen3_5,
    QK_NORMS | _DELTA_NET,
    rows={"delta.qkv": _by_part, "delta.convolution": _by_part},
    ignored=rf"{LLAMA.ignored}|^mtp\..*",  # A further layer, for speculative decoding.
    multimodal=Multimodal("qwen3_5", "Qwen3_5", ("visual",)),
)
_QWEN3_5_MOE = _QWEN3_5.variant(
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    _qwen3_5_moe,
    _MOE_MODULES,
    multimodal=Multimodal("qwen3_5_moe", "Qwen3_5Moe", ("visual",)),
    lora_on_experts=False,
)
_QWEN3_NEXT = _QWEN3_5.variant(
    "qwen3_next",
    "Qwen3Next",
    _qwen3_next,
    _FUSED_DELTA_NET | _MOE_MODULES,
    rows={module: functools.partial(_by_key_head, module) for module in _FUSED_DELTA_NET}
    | {"delta.convolution": _by_part},
)
_OLMO_HYBRID = LLAMA.variant(
    "olmo_hybrid",
    "OlmoHybrid",
    _olmo_hybrid,
    olmo.NORMS | _DELTA_NET | _OLMO_DELTA_NET,
    rows={"delta.convolution": _by_part},
    convert_tensors=_convert_olmo_tensors,
)
FAMILIES = (_QWEN3_5, _QWEN3_5_MOE, _QWEN3_NEXT, _OLMO_HYBRID)
