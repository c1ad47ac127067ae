"""GPT-2, GPT-Neo and GPT-NeoX (Pythia) have LayerNorm, biases, and an MLP without a gate."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.family import Family, decoder
from jaxrm.hf.rope import rope_of
from jaxrm.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from jaxrm.nn.norm import NormSpec


def _with_learned_positions(
    config: Any, mlp: int | None, windows: Iterable[int | None], **attention: Any
) -> DecoderSpec:
    """Return a GPT-2-style decoder, with a layer for each entry of `windows`."""
    heads, hidden = config.num_attention_heads, config.hidden_size
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=heads, kv_heads=heads, head_dim=hidden // heads, out_bias=True, **attention
        ),
        mlp=MlpSpec(width=mlp or 4 * hidden, activation=config.activation_function, bias=True),
        norm=NormSpec(config.layer_norm_epsilon, centred=True),
    )
    layers = (replace(layer, window=window) for window in windows)
    reason = "its table of positions has no more rows"
    return decoder(config, layers, learned_positions=True, context_is_hard=reason)


def _gpt2(config: Any) -> DecoderSpec:
    for setting in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, setting):
            raise UserError(f"The model sets {setting}, which jaxrm does not implement.")
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    attention = {"scale": scale, "fused_qkv": True, "qkv_bias": True}
    return _with_learned_positions(config, config.n_inner, [None] * config.n_layer, **attention)


def _by_part(layer: Any) -> np.ndarray:
    """Return each row's index in GPT-2's tensor, which has all queries, then keys, then values."""
    heads, head_dim = layer.mixer.heads, layer.mixer.head_dim
    return np.arange(3 * heads * head_dim).reshape(3, heads, -1).swapaxes(0, 1).ravel()


def _gpt_neo(config: Any) -> DecoderSpec:
    windows = (config.window_size if kind == "local" else None for kind in config.attention_layers)
    return _with_learned_positions(config, config.intermediate_size, windows, scale=1.0)


def _gpt_neox(config: Any) -> DecoderSpec:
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


_GPT2 = Family(
    model_type="gpt2",
    class_prefix="GPT2",
    spec=_gpt2,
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
    rows={"attention.qkv": _by_part},
    token_head="classifier",
    conv1d=True,
    ignored=r"\.attn\.(bias|masked_bias)",
    rope_keys={},
    pad_row_is_frozen=False,
)
_GPT_NEO = _GPT2.variant(
    "gpt_neo",
    "GPTNeo",
    _gpt_neo,
    {f"attention.{part}": f"attn.attention.{part}_proj" for part in ("q", "k", "v", "out")},
    conv1d=False,
    ignored=r"attn\.attention\.(bias|masked_bias)",
)
_GPT_NEOX = Family(
    model_type="gpt_neox",
    class_prefix="GPTNeoX",
    spec=_gpt_neox,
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
FAMILIES = (_GPT2, _GPT_NEO, _GPT_NEOX)
