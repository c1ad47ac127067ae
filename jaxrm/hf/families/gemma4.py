"""Gemma 4. Its small models share keys and embed tokens for each layer; one has experts."""

import re
from dataclasses import replace
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import gemma, llama
from jaxrm.hf.families.llama import LLAMA, QK_NORMS
from jaxrm.hf.family import Stacking, decoder
from jaxrm.hf.multimodal import Multimodal
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import DecoderSpec, LayerSpec, MlpSpec, MoESpec

_EXPERTS = {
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


def _lender(config: Any, number: int) -> int | None:
    """The top layers borrow from the last layer of their type below them all."""
    lending = config.layer_types[: max(config.num_hidden_layers - config.num_kv_shared_layers, 0)]
    if number < len(lending):
        return None
    kind = config.layer_types[number]
    alike = [i for i, other in enumerate(lending) if other == kind]
    if not alike:
        raise UserError(
            f"The model's num_kv_shared_layers leaves layer {number} no {kind} layer to take its "
            "keys from."
        )
    return alike[-1]


def _layer(config: Any, number: int) -> LayerSpec:
    own, kind = config.per_layer_config[number], config.layer_types[number]
    lender, sliding = _lender(config, number), kind == "sliding_attention"
    layer = llama.layer(
        own,
        own.attention_bias,
        own.hidden_activation,
        has_rope=False,
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        keys_as_values=own.attention_k_eq_v and not sliding,
        lender=lender,
    )
    doubled = own.use_double_wide_mlp and lender is not None
    dense = replace(layer.mlp, width=own.intermediate_size * (2 if doubled else 1))
    return replace(
        layer,
        mlp=dense,
        post_norms=True,
        scaled_output=True,
        rope=rope_of(own, own.head_dim, layer_type=kind),
        window=own.sliding_window if sliding else None,
    )


def _layers(config: Any) -> list[LayerSpec]:
    if config.use_bidirectional_attention == "all":  # With `vision`, only images' tokens are.
        raise UserError("The model sets use_bidirectional_attention; jaxrm's attention is causal.")
    llama.check_layer_types(config, ("full_attention", "sliding_attention"))
    return [_layer(config, number) for number in range(config.num_hidden_layers)]


def _decoder(config: Any, layers: list[LayerSpec]) -> DecoderSpec:
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return decoder(config, layers, embed_scale=scale, logit_cap=cap)


def _experts(config: Any, beside: Any) -> MoESpec:
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if not getattr(config, key):
            raise UserError(f"The model sets enable_moe_block, but not {key}.")
    each = MlpSpec(
        width=config.moe_intermediate_size, activation=config.hidden_activation, gated=True
    )
    count, chosen = config.num_experts, config.top_k_experts
    return MoESpec(
        each=each, count=count, chosen=chosen, normalized=True, scaled=True, beside=beside
    )


def _gemma4(config: Any) -> DecoderSpec:
    layers = _layers(config)
    if config.enable_moe_block:
        layers = [replace(one, mlp=_experts(config, beside=one.mlp)) for one in layers]
    if config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise UserError("The model's vocab_size_per_layer_input must equal its vocab_size.")
        block = MlpSpec(
            width=config.hidden_size_per_layer_input, activation=config.hidden_activation
        )
        layers = [replace(one, embedding=block) for one in layers]
    return _decoder(config, layers)


def _unified(config: Any) -> DecoderSpec:
    return _decoder(config, _layers(config))


def _fuse_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join each expert's gate and up projections, which quantizers save as separate tensors."""
    result = {name.replace(".moe.experts.", ".experts."): t for name, t in tensors.items()}
    for name in list(result):
        if found := re.fullmatch(r"(.*\.experts\.\d+)\.gate_proj\.weight", name):
            up, fused = (f"{found[1]}.{part}_proj.weight" for part in ("up", "gate_up"))
            if up in result and result[up].shape == result[name].shape and fused not in result:
                result[fused] = Tensor.joined([result.pop(name), result.pop(up)])
    return result


def _older_keys(config: Any) -> dict[str, Any]:
    """Return the global layers' heads as `transformers` read them before `per_layer_config`."""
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
    older_keys=_older_keys,
    multimodal=Multimodal("gemma4_unified", "Gemma4Unified", _TOWERS),
)
_GEMMA4 = _UNIFIED.variant(
    "gemma4_text",
    "Gemma4",
    _gemma4,
    _EXPERTS | _EMBEDDING,
    modules={**LLAMA.modules, **_LAYER_EMBEDDINGS},
    stacking=Stacking(experts="experts", router=None, always=True),
    respelt=_fuse_experts,
    lora_on_experts=False,
    multimodal=Multimodal("gemma4", "Gemma4", _TOWERS),
)
FAMILIES = (_GEMMA4, _UNIFIED)
