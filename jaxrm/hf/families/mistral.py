"""Mistral is Llama with a sliding window. Ministral, Mixtral and Phi-3 are variants of it."""

from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA
from jaxrm.hf.family import decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.rope import ORIGINAL_MAX_POSITIONS
from jaxrm.models.spec import DecoderSpec, QueryGrowth

_MOE_MODULES = {
    "mlp.router": "block_sparse_moe.gate",
    "mlp.experts.gate": "block_sparse_moe.experts.*.w1",
    "mlp.experts.up": "block_sparse_moe.experts.*.w3",
    "mlp.experts.down": "block_sparse_moe.experts.*.w2",
}
_FUSED = {
    **dict.fromkeys(("attention.q", "attention.k", "attention.v"), "self_attn.qkv_proj"),
    **dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj"),
}


def _mistral(config: Any) -> DecoderSpec:
    return decoder(config, llama.all_windowed(config, llama.layer(config)))


def _ministral(config: Any) -> DecoderSpec:
    return decoder(config, llama.some_windowed(config, llama.layer(config)))


def _is_ministral(raw: Any) -> bool:
    return raw.get("model_type") == "mistral" and "layer_types" in raw


def _ministral3(config: Any) -> DecoderSpec:
    beta, original_context = (
        config.rope_parameters.get(key) for key in ("llama_4_scaling_beta", ORIGINAL_MAX_POSITIONS)
    )
    if beta is None or not original_context:
        raise UserError(
            f"The model's rope_parameters needs llama_4_scaling_beta and {ORIGINAL_MAX_POSITIONS}."
        )
    layer = llama.layer(config, query_growth=QueryGrowth(beta, original_context))
    return decoder(config, llama.all_windowed(config, layer))


def _mixtral(config: Any) -> DecoderSpec:
    mlp = llama.moe(config, config.num_local_experts, config.intermediate_size)
    return decoder(config, llama.all_windowed(config, llama.layer(config, mlp=mlp)))


def _phi3(config: Any) -> DecoderSpec:
    """Build Phi-3 or Phi-4, which may apply RoPE to only part of each head."""
    return decoder(config, llama.all_windowed(config, llama.layer(config, partial_rope=True)))


_MISTRAL3 = Multimodal("mistral3", "Mistral3", ("vision_tower", "multi_modal_projector"))
_PHI_ROPE = {key: key for key in ("rope_theta", "partial_rotary_factor", ORIGINAL_MAX_POSITIONS)}
FAMILIES = (
    LLAMA.variant("mistral", "Mistral", _mistral, multimodal=_MISTRAL3),
    LLAMA.variant("ministral3", "Ministral3", _ministral3, multimodal=_MISTRAL3),
    LLAMA.variant("ministral", "Ministral", _ministral, matches_config=_is_ministral),
    LLAMA.variant("mixtral", "Mixtral", _mixtral, _MOE_MODULES),
    LLAMA.variant("phi3", "Phi3", _phi3, _FUSED, rope_keys=_PHI_ROPE),
)
