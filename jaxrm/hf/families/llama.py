"""Llama 1 to 3, and models that borrow its class, such as SmolLM2."""

import dataclasses
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family, decoder
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from jaxrm.nn.norm import NormSpec


def layer(
    config: Any,
    bias: bool = False,
    activation: str = "",
    partial_rope: bool = False,
    **attention: Any,
) -> LayerSpec:
    """Llama's, with a `bias` on each of attention's projections and other `attention` features."""
    head_dim = _head_dim(config)
    usual = {"scale": head_dim**-0.5, "qkv_bias": bias, "out_bias": bias}
    heads = {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads}
    return LayerSpec(
        mixer=AttentionSpec(head_dim=head_dim, **heads | usual | attention),
        mlp=MlpSpec(
            width=config.intermediate_size, activation=activation or config.hidden_act, gated=True
        ),
        norm=NormSpec(config.rms_norm_eps),
        rope=rope_of(config, head_dim, partial_rope),
    )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def biased_layer(config: Any) -> LayerSpec:
    plain = layer(config, config.attention_bias)
    return dataclasses.replace(plain, mlp=dataclasses.replace(plain.mlp, bias=config.mlp_bias))


def by_layer_type(config: Any, full: LayerSpec) -> list[LayerSpec]:
    if other := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise UserError(
            f"The model's layer_types has {min(other)!r}, which {config.model_type} models lack."
        )
    sliding = dataclasses.replace(full, window=config.sliding_window)
    if "sliding_attention" in config.rope_parameters:
        rope = rope_of(config, _head_dim(config), layer_type="sliding_attention")
        sliding = dataclasses.replace(sliding, rope=rope)
    return [sliding if kind == "sliding_attention" else full for kind in config.layer_types]


def _spec(config: Any) -> DecoderSpec:
    return decoder(config, [biased_layer(config)] * config.num_hidden_layers)


FAMILY = Family(
    model_type="llama",
    class_prefix="Llama",
    spec=_spec,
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
