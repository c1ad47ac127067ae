"""GPT-NeoX and Pythia: a parallel residual, and rotation of part of each head."""

from typing import Any

from jaxrm.hf.family import Family, decoder
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from jaxrm.nn.norm import NormSpec


def _spec(config: Any) -> DecoderSpec:
    heads, bias = config.num_attention_heads, config.attention_bias
    head_dim = config.hidden_size // heads
    sizes = {"heads": heads, "kv_heads": heads, "head_dim": head_dim, "scale": head_dim**-0.5}
    layer = LayerSpec(
        mixer=AttentionSpec(**sizes, fused_qkv=True, qkv_bias=bias, out_bias=bias),
        mlp=MlpSpec(width=config.intermediate_size, activation=config.hidden_act, bias=True),
        norm=NormSpec(config.layer_norm_eps, centred=True),
        parallel_residual=config.use_parallel_residual,
        rope=rope_of(config, getattr(config, "head_dim", None) or head_dim, partial=True),
    )
    return decoder(config, [layer] * config.num_hidden_layers)


FAMILY = Family(
    model_type="gpt_neox",
    class_prefix="GPTNeoX",
    spec=_spec,
    root="gpt_neox",
    modules={"embed": "embed_in", "layers": "layers", "norm": "final_layer_norm"},
    layer_modules={
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    lm_head="embed_out",
    token_head="classifier",
    ignored=r"attention\.(bias|masked_bias)|rotary_emb\.inv_freq",
    rope_keys={"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    pad_row_is_frozen=False,
)
