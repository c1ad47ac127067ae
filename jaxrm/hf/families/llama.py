"""Llama and its nearest variants, and the layer from which most other families start."""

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
    """Llama's, with a `bias` on each of attention's projections and other `attention` features."""
    head_dim = _head_dim(config)
    usual = {"scale": head_dim**-0.5, "qkv_bias": bias, "out_bias": bias}
    heads = {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads}
    activation = activation or config.hidden_act
    return LayerSpec(
        mixer=AttentionSpec(head_dim=head_dim, **heads | usual | attention),
        mlp=mlp or MlpSpec(width=config.intermediate_size, activation=activation, gated=True),
        norm=NormSpec(config.rms_norm_eps),
        rope=rope_of(config, head_dim, partial_rope) if has_rope else None,
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def experts(config: Any, count: int, width: int, normalized: bool = True) -> MoESpec:
    each = MlpSpec(width=width, activation=config.hidden_act, gated=True)
    chosen = config.num_experts_per_tok
    return MoESpec(each=each, count=count, chosen=chosen, normalized=normalized)


def check_layer_types(config: Any, kinds: Collection[str]) -> None:
    if unknown := [kind for kind in config.layer_types if kind not in kinds]:
        raise UserError(
            f"The model's layer_types has {unknown[0]!r}. {config.model_type} models have: "
            f"{', '.join(kinds)}."
        )


def by_layer_type(config: Any, **kinds: LayerSpec) -> list[LayerSpec]:
    check_layer_types(config, kinds)
    return [kinds[kind] for kind in config.layer_types]


def some_windowed(config: Any, full: LayerSpec) -> list[LayerSpec]:
    sliding = replace(full, window=config.sliding_window)
    if "sliding_attention" in config.rope_parameters:
        rope = rope_of(config, _head_dim(config), layer_type="sliding_attention")
        sliding = replace(sliding, rope=rope)
    return by_layer_type(config, full_attention=full, sliding_attention=sliding)


def all_windowed(config: Any, full: LayerSpec) -> list[LayerSpec]:
    return [replace(full, window=config.sliding_window)] * config.num_hidden_layers


def _biased_layer(config: Any, **attention: Any) -> LayerSpec:
    plain = layer(config, config.attention_bias, **attention)
    return replace(plain, mlp=replace(plain.mlp, bias=config.mlp_bias))


def _llama(config: Any) -> DecoderSpec:
    return decoder(config, [_biased_layer(config)] * config.num_hidden_layers)


def _smollm3(config: Any) -> DecoderSpec:
    """Some layers have no RoPE. Despite its name, `no_rope_layers` has 1 for the others."""
    both = zip(some_windowed(config, _biased_layer(config)), config.no_rope_layers, strict=False)
    return decoder(config, (one if turns else replace(one, rope=None) for one, turns in both))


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
