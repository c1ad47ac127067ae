"""Gemma 2 and 3 have a norm before and after each block, and sliding windows in many layers."""

from dataclasses import replace
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.norm import NormSpec

NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}


def _gemma(config: Any, **attention: Any) -> DecoderSpec:
    if config.use_bidirectional_attention:
        raise UserError("The model sets use_bidirectional_attention; jaxrm's attention is causal.")
    attention["scale"] = config.query_pre_attn_scalar**-0.5
    layer = llama.layer(config, config.attention_bias, config.hidden_activation, **attention)
    norm = NormSpec(config.rms_norm_eps, scale_offset=1.0)
    layers = llama.some_windowed(config, replace(layer, norm=norm, post_norms=True))
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return decoder(config, layers, embed_scale=scale, logit_cap=cap)


def _gemma2(config: Any) -> DecoderSpec:
    return _gemma(config, soft_cap=config.attn_logit_softcapping)


def _gemma3(config: Any) -> DecoderSpec:
    """Build Gemma 3. Its config has `attn_logit_softcapping`, which its attention ignores."""
    return _gemma(config, qk_norm=True)


_GEMMA3 = LLAMA.variant(
    "gemma3_text",
    "Gemma3",
    _gemma3,
    NORMS | QK_NORMS,
    rope_bases={"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    multimodal=Multimodal(
        "gemma3",
        "Gemma3",
        ("vision_tower", "multi_modal_projector"),
        ignored_keys=("final_logit_softcapping",),
    ),
)
FAMILIES = (LLAMA.variant("gemma2", "Gemma2", _gemma2, NORMS), _GEMMA3)
