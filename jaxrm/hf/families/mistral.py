"""Mistral, which is Llama with a sliding window, and its variants."""

from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.families.llama import LLAMA
from jaxrm.hf.family import decoder
from jaxrm.hf.rope import ORIGINAL
from jaxrm.models.spec import DecoderSpec

_EXPERTS = {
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


def _mixtral(config: Any) -> DecoderSpec:
    mlp = llama.experts(config, config.num_local_experts, config.intermediate_size)
    return decoder(config, llama.all_windowed(config, llama.layer(config, mlp=mlp)))


def _phi3(config: Any) -> DecoderSpec:
    """Phi-3 and Phi-4 may turn only part of each head."""
    return decoder(config, llama.all_windowed(config, llama.layer(config, partial_rope=True)))


_PHI_ROPE = {key: key for key in ("rope_theta", "partial_rotary_factor", ORIGINAL)}
FAMILIES = (
    LLAMA.variant("mistral", "Mistral", _mistral),
    LLAMA.variant("ministral", "Ministral", _ministral, claims=_is_ministral),
    LLAMA.variant("mixtral", "Mixtral", _mixtral, _EXPERTS),
    LLAMA.variant("phi3", "Phi3", _phi3, _FUSED, rope_keys=_PHI_ROPE),
)
