"""Qwen3 with experts, in every layer or in some. A window is the same in every layer."""

import dataclasses
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.families import llama, mixtral, qwen3
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec, LayerSpec

EXPERT_MODULES = {
    "mlp.router": "mlp.gate",
    **{f"mlp.experts.{part}": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
}


def _spec(config: Any) -> DecoderSpec:
    count, step = config.num_experts, config.decoder_sparse_step
    if step < 1:
        raise UserError(f"The model's decoder_sparse_step must be at least 1, not {step}.")
    dense = llama.layer(config, config.attention_bias, qk_norm=True)
    dense = dataclasses.replace(dense, window=config.sliding_window)

    def layer(i: int) -> LayerSpec:
        if i in config.mlp_only_layers or count <= 0 or (i + 1) % step:
            return dense
        mlp = mixtral.experts(config, count, config.moe_intermediate_size, config.norm_topk_prob)
        return dataclasses.replace(dense, mlp=mlp)

    return decoder(config, map(layer, range(config.num_hidden_layers)))


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_moe",
    class_prefix="Qwen3Moe",
    spec=_spec,
    layer_modules={**qwen3.FAMILY.layer_modules, **EXPERT_MODULES},
)
