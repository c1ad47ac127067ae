"""Random PEFT adapters, on dense and four-bit bases."""

import re

import bitsandbytes.functional as bnb
import peft
import torch
import transformers

from tests import tiny_models

TASKS = {"CAUSAL_LM": "causal", "SEQ_CLS": "sequence", "TOKEN_CLS": "token"}
WIDE = {"hidden_size": 64, "intermediate_size": 192}
"""bitsandbytes' AVX-512 kernel expands a matrix rightly only if its rows are whole blocks of 64."""


def load_base(folder, task, four_bit=None):
    """`four_bit` holds settings of `BitsAndBytesConfig`, without their `bnb_4bit_`."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if four_bit is not None:
        settings = {f"bnb_4bit_{k}": v for k, v in ({"quant_type": "nf4"} | four_bit).items()}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, **settings
        )
    return tiny_models.AUTO_CLASSES[task].from_pretrained(folder, **options).eval()


def save_adapter(folder, base, task_type="SEQ_CLS", four_bit=None, **settings):
    """Returns the PEFT model. Both factors are random, so that both have a gradient."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(
        load_base(base, TASKS[task_type], four_bit),
        peft.LoraConfig(task_type=task_type, **settings),
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model.eval()


_NEVER_QUANTIZED = r"embed_|wte|wpe|lm_head|score|lora_|conv1d|router|\.gate\.|expert_gate|_bias"


@torch.no_grad()
def round_to_nf4(model):
    """For experts, and widths that bitsandbytes' layer gets wrong. A flat kernel is right."""
    kind = model.config.model_type
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not re.search(_NEVER_QUANTIZED, name):
            transposed = kind == "gpt2" or (kind == "gpt_oss" and weight.ndim == 3)
            for kernel in weight.view(-1, *weight.shape[-2:]):
                kernel = kernel.T if transposed else kernel
                quantized = bnb.quantize_4bit(kernel.reshape(1, -1), quant_type="nf4")
                kernel.copy_(bnb.dequantize_4bit(*quantized).view(kernel.shape))
