"""Gemma 3: Gemma 2 with a QK norm in place of the soft cap, and a RoPE for each type of layer."""

import dataclasses
from typing import Any

from jaxrm.hf.families import gemma2, qwen3
from jaxrm.hf.multimodal import Multimodal
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    """Its config has `attn_logit_softcapping`, which its attention does not apply."""
    return gemma2.gemma_like(config, qk_norm=True)


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    model_type="gemma3_text",
    class_prefix="Gemma3",
    spec=_spec,
    layer_modules={**qwen3.FAMILY.layer_modules, **gemma2.FAMILY.layer_modules},
    rope_bases={"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    multimodal=Multimodal(
        "gemma3", ("vision_tower", "multi_modal_projector"), unread=("final_logit_softcapping",)
    ),
)
