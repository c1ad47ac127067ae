"""Qwen2 is Llama with a QKV bias, and Qwen3 is Llama with QK norm. Qwen3 also has an MoE form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.models.spec import DecoderSpec, LayerSpec

MOE_MODULES = {
    "mlp.router": "mlp.gate",
    **{f"mlp.experts.{part}": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
}


def with_moe(config: Any, layers: Sequence[LayerSpec], **features: Any) -> list[LayerSpec]:
    """Return `layers` with an MoE block in place of the MLP wherever the config asks for one."""
    count, step = config.num_experts, config.decoder_sparse_step
    if step < 1:
        raise UserError(f"The model's decoder_sparse_step must be at least 1, not {step}.")
    if count <= 0:
        return list(layers)
    routed = llama.moe(config, count, config.moe_intermediate_size, config.norm_topk_prob)
    sparse = set(range(step - 1, len(layers), step)) - set(config.mlp_only_layers)
    mlp = replace(routed, **features)
    return [replace(layer, mlp=mlp) if i in sparse else layer for i, layer in enumerate(layers)]


def _qwen2(config: Any) -> DecoderSpec:
    return decoder(config, llama.some_windowed(config, llama.layer(config, qkv_bias=True)))


def _qwen3(config: Any) -> DecoderSpec:
    layer = llama.layer(config, config.attention_bias, qk_norm=True)
    return decoder(config, llama.some_windowed(config, layer))


def _qwen3_moe(config: Any) -> DecoderSpec:
    layer = llama.layer(config, config.attention_bias, qk_norm=True)
    return decoder(config, with_moe(config, llama.all_windowed(config, layer)))


def _vl_as_qwen3(text: dict[str, Any]) -> dict[str, Any]:
    """Convert Qwen3-VL's text config to Qwen3's. On text alone, M-RoPE equals plain RoPE."""
    for key in ("rope_parameters", "rope_scaling"):
        if text.get(key):
            text[key] = {k: v for k, v in text[key].items() if not k.startswith("mrope_")}
    if "rope_theta" not in (text.get("rope_parameters") or {}):
        text.setdefault("rope_theta", 500_000.0)  # The one default that differs and has an effect.
    return text


_WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window")
_VL = Multimodal("qwen3_vl", "Qwen3VL", ("visual",), _WINDOW_KEYS, _vl_as_qwen3)
FAMILIES = (
    LLAMA.variant("qwen2", "Qwen2", _qwen2),
    LLAMA.variant("qwen3", "Qwen3", _qwen3, QK_NORMS, multimodal=_VL),
    LLAMA.variant("qwen3_moe", "Qwen3Moe", _qwen3_moe, QK_NORMS | MOE_MODULES),
)
