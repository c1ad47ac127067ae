"""Gemma 4's small models have KV sharing and per-layer embeddings, and one model is an MoE."""

import re
from dataclasses import replace
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import gemma, llama
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import MoELayout, decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import DecoderSpec, LayerSpec, MlpSpec, MoESpec

_MOE_MODULES = {
    "mlp.router": "router.proj",
    "mlp.expert_scales": "router.per_expert_scale",
    "mlp.experts.gate": "experts.*.gate_up_proj",
    "mlp.experts.up": "experts.*.gate_up_proj",
    "mlp.experts.down": "experts.*.down_proj",
    **{f"beside.dense.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "beside.router_norm.scale": "router.scale",
    "beside.experts_norm": "pre_feedforward_layernorm_2",
    "beside.post_dense_norm": "post_feedforward_layernorm_1",
    "beside.post_experts_norm": "post_feedforward_layernorm_2",
}
_EMBEDDING = {
    "embedding.gate": "per_layer_input_gate",
    "embedding.down": "per_layer_projection",
    "embedding.norm": "post_per_layer_input_norm",
}
_LAYER_EMBEDDINGS = {
    "layer_embeddings.table": "embed_tokens_per_layer",
    "layer_embeddings.projection": "per_layer_model_projection",
    "layer_embeddings.norm": "per_layer_projection_norm",
}


def _kv_source_layer(config: Any, number: int) -> int | None:
    """Return the layer whose keys and values layer `number` reuses, or None if it has its own.

    The last `num_kv_shared_layers` layers each reuse the last layer of their type below them all.
    """
    unshared_types = config.layer_types[
        : max(config.num_hidden_layers - config.num_kv_shared_layers, 0)
    ]
    if number < len(unshared_types):
        return None
    kind = config.layer_types[number]
    same_type = [i for i, other in enumerate(unshared_types) if other == kind]
    if not same_type:
        raise UserError(
            f"The model's num_kv_shared_layers leaves layer {number} no {kind} layer to take its "
            "keys from."
        )
    return same_type[-1]


def _layer(config: Any, number: int) -> LayerSpec:
    """Return the layer at index `number`, with a dense MLP."""
    layer_config = config.per_layer_config[number]
    layer_type = config.layer_types[number]
    kv_source = _kv_source_layer(config, number)
    sliding = layer_type == "sliding_attention"
    layer = llama.layer(
        layer_config,
        layer_config.attention_bias,
        layer_config.hidden_activation,
        has_rope=False,
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        keys_as_values=layer_config.attention_k_eq_v and not sliding,
        kv_source=kv_source,
    )
    doubled = layer_config.use_double_wide_mlp and kv_source is not None
    dense = replace(layer.mlp, width=layer_config.intermediate_size * (2 if doubled else 1))
    return replace(
        layer,
        mlp=dense,
        post_norms=True,
        scaled_output=True,
        rope=rope_of(layer_config, layer_config.head_dim, layer_type=layer_type),
        window=layer_config.sliding_window if sliding else None,
    )


def _layers(config: Any) -> list[LayerSpec]:
    if config.use_bidirectional_attention == "all":  # `vision` affects only image tokens.
        raise UserError("The model sets use_bidirectional_attention; jaxrm's attention is causal.")
    llama.check_layer_types(config, ("full_attention", "sliding_attention"))
    return [_layer(config, number) for number in range(config.num_hidden_layers)]


def _decoder(config: Any, layers: list[LayerSpec]) -> DecoderSpec:
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return decoder(config, layers, embed_scale=scale, logit_cap=cap)


def _moe(config: Any, beside: Any) -> MoESpec:
    """Return the MoE block, which runs in parallel with the dense MLP `beside`."""
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if not getattr(config, key):
            raise UserError(f"The model sets enable_moe_block, but not {key}.")
    expert = MlpSpec(
        width=config.moe_intermediate_size, activation=config.hidden_activation, gated=True
    )
    count, top_k = config.num_experts, config.top_k_experts
    return MoESpec(
        each=expert, count=count, chosen=top_k, normalized=True, scaled=True, beside=beside
    )


def _gemma4(config: Any) -> DecoderSpec:
    layers = _layers(config)
    if config.enable_moe_block:
        layers = [replace(layer, mlp=_moe(config, beside=layer.mlp)) for layer in layers]
    if config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise UserError("The model's vocab_size_per_layer_input must equal its vocab_size.")
        block = MlpSpec(
            width=config.hidden_size_per_layer_input, activation=config.hidden_activation
        )
        layers = [replace(layer, embedding=block) for layer in layers]
    return _decoder(config, layers)


def _unified(config: Any) -> DecoderSpec:
    return _decoder(config, _layers(config))


def _fuse_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join each expert's gate and up projections, which quantizers save as separate tensors."""
    result = {name.replace(".moe.experts.", ".experts."): t for name, t in tensors.items()}
    for name in list(result):
        if match := re.fullmatch(r"(.*\.experts\.\d+)\.gate_proj\.weight", name):
            up, fused = (f"{match[1]}.{part}_proj.weight" for part in ("up", "gate_up"))
            if up in result and result[up].shape == result[name].shape and fused not in result:
                result[fused] = Tensor.joined([result.pop(name), result.pop(up)])
    return result


def _legacy_keys(config: Any) -> dict[str, Any]:
    """Return the global layers' head sizes under the keys from before `per_layer_config`."""
    last = config.per_layer_config[config.num_hidden_layers - 1]  # It is always a global one.
    return {
        "global_head_dim": last.head_dim,
        "num_global_key_value_heads": last.num_key_value_heads,
    }


_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_UNIFIED = LLAMA.variant(
    "gemma4_unified_text",
    "Gemma4Unified",
    _unified,
    gemma.NORMS | QK_NORMS | {"output_scale": "layer_scalar"},
    rope_keys={},
    per_layer_keys=("head_dim", "num_key_value_heads"),
    legacy_keys=_legacy_keys,
    multimodal=Multimodal("gemma4_unified", "Gemma4Unified", _TOWERS),
)
_GEMMA4 = _UNIFIED.variant(
    "gemma4_text",
    "Gemma4",
    _gemma4,
    _MOE_MODULES | _EMBEDDING,
    modules={**LLAMA.modules, **_LAYER_EMBEDDINGS},
    moe_layout=MoELayout(experts="experts", router=None, always_stacked=True),
    convert_tensors=_fuse_experts,
    lora_on_experts=False,
    multimodal=Multimodal("gemma4", "Gemma4", _TOWERS),
)
FAMILIES = (_GEMMA4, _UNIFIED)
