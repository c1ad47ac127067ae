"""GPT-2: learned positions, and kernels stored transposed."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.family import Family, decoder
from jaxrm.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from jaxrm.nn.norm import NormSpec


def gpt2_like(
    config: Any, mlp: int | None, windows: Iterable[int | None], **attention: Any
) -> DecoderSpec:
    heads, hidden = config.num_attention_heads, config.hidden_size
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=heads, kv_heads=heads, head_dim=hidden // heads, out_bias=True, **attention
        ),
        mlp=MlpSpec(width=mlp or 4 * hidden, activation=config.activation_function, bias=True),
        norm=NormSpec(config.layer_norm_epsilon, centred=True),
    )
    layers = (dataclasses.replace(layer, window=window) for window in windows)
    reason = "its table of positions has no more rows"
    return decoder(config, layers, learned_positions=True, context_is_hard=reason)


def _spec(config: Any) -> DecoderSpec:
    for setting in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, setting):
            raise UserError(f"The model sets {setting}, which jaxrm does not implement.")
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    windows = [None] * config.n_layer
    return gpt2_like(config, config.n_inner, windows, scale=scale, fused_qkv=True, qkv_bias=True)


FAMILY = Family(
    model_type="gpt2",
    class_prefix="GPT2",
    spec=_spec,
    root="transformer",
    modules={"embed": "wte", "positions": "wpe", "layers": "h", "norm": "ln_f"},
    layer_modules={
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    token_head="classifier",
    conv1d=True,
    ignored=r"\.attn\.(bias|masked_bias)",
    rope_keys={},
    pad_row_is_frozen=False,
)
