"""OLMo 2 and 3 have norms only after the blocks, and a QK norm over all heads together."""

from dataclasses import replace
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec, LayerSpec

NORMS = QK_NORMS | {
    "post_attention_norm": "post_attention_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}


def layer(config: Any, has_rope: bool = True) -> LayerSpec:
    bias = config.attention_bias
    plain = llama.layer(config, bias, has_rope=has_rope, qk_norm=True, qk_norm_spans_heads=True)
    return replace(plain, pre_norms=False, post_norms=True)


def _olmo2(config: Any) -> DecoderSpec:
    return decoder(config, [layer(config)] * config.num_hidden_layers)


def _olmo3(config: Any) -> DecoderSpec:
    """Build OLMo 3, in which only the full-attention layers use RoPE scaling."""
    return decoder(config, llama.some_windowed(config, layer(config)))


_ROPE_BASES = {"full_attention": "rope_theta", "sliding_attention": "rope_theta"}
FAMILIES = (
    LLAMA.variant("olmo2", "Olmo2", _olmo2, NORMS),
    LLAMA.variant("olmo3", "Olmo3", _olmo3, NORMS, rope_bases=_ROPE_BASES),
)
