"""Mistral: Llama with one sliding window in every layer."""

import dataclasses
from typing import Any

from jaxrm.hf.families import llama
from jaxrm.hf.family import decoder
from jaxrm.models.spec import DecoderSpec


def _spec(config: Any) -> DecoderSpec:
    layer = dataclasses.replace(llama.layer(config), window=config.sliding_window)
    return decoder(config, [layer] * config.num_hidden_layers)


FAMILY = dataclasses.replace(llama.FAMILY, model_type="mistral", class_prefix="Mistral", spec=_spec)
