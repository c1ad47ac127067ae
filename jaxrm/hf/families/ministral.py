"""Ministral: Mistral with windows by layer."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    return decoder(config, llama.by_layer_type(config, llama.layer(config)))


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="ministral",
    class_prefix="Ministral",
    spec=_spec,
    claims=lambda raw: raw.get("model_type") == "mistral" and "layer_types" in raw,
)
