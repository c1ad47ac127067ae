"""SmolLM3: Llama in which some layers have no RoPE."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    layers = llama.by_layer_type(config, llama.biased_layer(config))
    both = zip(layers, config.no_rope_layers, strict=False)  # Despite its name, 1 means RoPE.
    return decoder(config, (x if rope else dataclasses.replace(x, rope=None) for x, rope in both))


FAMILY = dataclasses.replace(llama.FAMILY, model_type="smollm3", class_prefix="SmolLM3", spec=_spec)
