"""Qwen3.5 with experts in every layer, and a shared expert beside them."""

import dataclasses
from typing import Any

from jaxrm.hf.families import mixtral, qwen3_5_text, qwen3_moe
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    routed = mixtral.experts(config, config.num_experts, config.moe_intermediate_size)
    shared = dataclasses.replace(routed.each, width=config.shared_expert_intermediate_size)
    return decoder(config, qwen3_5_text.layers(config, dataclasses.replace(routed, shared=shared)))


FAMILY = dataclasses.replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_5_moe_text",
    class_prefix="Qwen3_5Moe",
    spec=_spec,
    layer_modules={
        **qwen3_5_text.FAMILY.layer_modules,
        **qwen3_moe.EXPERT_MODULES,
        **{f"mlp.shared.{p}": f"mlp.shared_expert.{p}_proj" for p in ("gate", "up", "down")},
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    multimodal=Multimodal("qwen3_5_moe", ("visual",)),
    lora_on_experts=False,
)
