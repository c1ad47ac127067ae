"""OLMo 3: OLMo 2 with windows by layer. Only the layers without one scale their RoPE."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama, olmo2
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    return decoder(config, llama.by_layer_type(config, olmo2.layer(config)))


FAMILY = dataclasses.replace(
    olmo2.FAMILY,
    model_type="olmo3",
    class_prefix="Olmo3",
    spec=_spec,
    rope_bases={"full_attention": "rope_theta", "sliding_attention": "rope_theta"},
)
