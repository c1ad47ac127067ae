"""This defines Llama and its closest variants, and the layer that most other families adapt."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family, decoder
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, MoESpec
from jaxrm.nn.norm import NormSpec

QK_NORMS = {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"}


def layer(
    config: Any,
    bias: bool = False,
    activation: str = "",
    partial_rope: bool = False,
    mlp: MoESpec | None = None,
    has_rope: bool = True,
    **attention: Any,
) -> LayerSpec:
    """Return Llama's layer. `bias` is for attention, and `attention` overrides `AttentionSpec`."""
    head_dim = _head_dim(config)
    defaults = {"scale": head_dim**-0.5, "qkv_bias": bias, "out_bias": bias}
    heads = {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads}
    activation = activation or config.hidden_act
    return LayerSpec(
        mixer=AttentionSpec(head_dim=head_dim, **heads | defaults | attention),
        mlp=mlp or MlpSpec(width=config.intermediate_size, activation=activation, gated=True),
        norm=NormSpec(config.rms_norm_eps),
        rope=rope_of(config, head_dim, partial_rope) if has_rope else None,
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def moe(config: Any, count: int, width: int, normalized: bool = True) -> MoESpec:
    """Return an MoE block of `count` gated MLPs. `normalized` is HF's `norm_topk_prob`."""
    expert = MlpSpec(width=width, activation=config.hidden_act, gated=True)
    top_k = config.num_experts_per_tok
    return MoESpec(each=expert, count=count, chosen=top_k, normalized=normalized)


def check_layer_types(config: Any, kinds: Collection[str]) -> None:
    if unknown := [kind for kind in config.layer_types if kind not in kinds]:
        raise UserError(
            f"The model's layer_types has {unknown[0]!r}. {config.model_type} models have: "
            f"{', '.join(kinds)}."
        )


def by_layer_type(config: Any, **kinds: LayerSpec) -> list[LayerSpec]:
    """Return one of the given layers for each entry of the config's `layer_types`."""
    check_layer_types(config, kinds)
    return [kinds[kind] for kind in config.layer_types]


def some_windowed(config: Any, full: LayerSpec) -> list[LayerSpec]:
    """Return layers like `full`, with a sliding window where `layer_types` asks for one."""
    sliding = replace(full, window=config.sliding_window)
    if "sliding_attention" in config.rope_parameters:
        rope = rope_of(config, _head_dim(config), layer_type="sliding_attention")
        sliding = replace(sliding, rope=rope)
    return by_layer_type(config, full_attention=full, sliding_attention=sliding)


def all_windowed(config: Any, full: LayerSpec) -> list[LayerSpec]:
    """Return layers like `full` that all have the config's sliding window."""
    return [replace(full, window=config.sliding_window)] * config.num_hidden_layers


def _biased_layer(config: Any, **attention: Any) -> LayerSpec:
    plain = layer(config, config.attention_bias, **attention)
    return replace(plain, mlp=replace(plain.mlp, bias=config.mlp_bias))


def _llama(config: Any) -> DecoderSpec:
    return decoder(config, [_biased_layer(config)] * config.num_hidden_layers)


def _smollm3(config: Any) -> DecoderSpec:
    """Build SmolLM3. Despite its name, `no_rope_layers` has 1 for the layers that use RoPE."""
    layers = some_windowed(config, _biased_layer(config))
    pairs = zip(layers, config.no_rope_layers, strict=False)
    return decoder(
        config, (spec if has_rope else replace(spec, rope=None) for spec, has_rope in pairs)
    )


def _granite(config: Any) -> DecoderSpec:
    plain = _biased_layer(config, scale=config.attention_multiplier)
    layers = [replace(plain, residual_scale=config.residual_multiplier)] * config.num_hidden_layers
    if not config.logits_scaling:
        raise UserError("The model's logits_scaling divides its logits, so it can't be 0.")
    embed_scale, logit_scale = config.embedding_multiplier, 1 / config.logits_scaling
    return decoder(config, layers, embed_scale=embed_scale, logit_scale=logit_scale)


LLAMA = Family(
    model_type="llama",
    class_prefix="Llama",
    spec=_llama,
    root="model",
    modules={"embed": "embed_tokens", "layers": "layers", "norm": "norm"},
    layer_modules={
        "attention_norm": "input_layernorm",
        "attention.q": "self_attn.q_proj",
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)
FAMILIES = (
    LLAMA,
    LLAMA.variant("smollm3", "SmolLM3", _smollm3),
    LLAMA.variant("granite", "Granite", _granite),
)
