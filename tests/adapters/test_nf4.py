"""Four-bit kernels against bitsandbytes."""

import json

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import transformers

import jaxrm
from jaxrm.hf.reading import four_bit
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.nn.linear.nf4 import CODE_BOOKS
from tests import peft_models, runs, tiny_models
from tests.hf import folders, scores
from tests.peft_models import WIDE


@pytest.mark.parametrize("name", CODE_BOOKS)
def test_code_books_are_those_of_bitsandbytes(name):
    np.testing.assert_array_equal(CODE_BOOKS[name], bnb.get_4bit_type(name, "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(600, 256), (50, 32), (32, 50), (7, 18)])
def test_codes_scales_and_values_equal_bitsandbytes(shape, dtype):
    kernel = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    if kernel.numel() > 256:  # A block of zeros, and one of values halfway between two codes.
        book, flat = torch.tensor(CODE_BOOKS["nf4"]), kernel.view(-1)
        flat[:128] = 0
        flat[64:80] = torch.cat([(book[1:] + book[:-1]) / 2, torch.ones(1)])
    packed, state = bnb.quantize_4bit(kernel.view(1, -1), quant_type="nf4")
    parts = four_bit.quantize(Tensor.of(kernel.float().numpy()))
    codes = parts[0].whole().ravel()
    np.testing.assert_array_equal(codes[::2] << 4 | codes[1::2], packed.ravel())

    state.dtype = torch.float32
    expected = bnb.dequantize_4bit(packed, state).view(shape).numpy()
    found = four_bit.dequantize(parts, "nf4")
    np.testing.assert_array_equal(found.whole(), expected)
    rng = np.random.default_rng(0)
    for _ in range(20):  # Any shard's slice, wherever it cuts the blocks.
        index = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in shape)
        np.testing.assert_array_equal(found.read(index), expected[index])


SAVED = {
    "NF4": ("llama", {}),
    "quantized scales": ("llama", {"use_double_quant": True}),
    "stored for FSDP": ("llama", {"quant_storage": torch.float32}),
    "FP4": ("llama", {"quant_type": "fp4"}),
    "transposed kernels": ("gpt2", {}),
}


def save_in_four_bits(folder, source, settings):
    model = peft_models.load_base(source, "sequence", settings)
    model.save_pretrained(folder)
    tiny_models.byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", SAVED)
def test_a_model_saved_in_four_bits_scores_the_same_and_exports_dense(case, tiny, tmp_path):
    family, settings = SAVED[case]
    model = save_in_four_bits(tmp_path / "saved", tiny(family, "sequence", **WIDE), settings)
    trained = open_trained(tmp_path / "saved")
    assert trained.definition.param_specs["decoder.layers.mlp.up.kernel.codes"].dtype == np.uint8
    scores.assert_close(scores.ours(trained), scores.theirs(model))
    export(trained, tmp_path / "dense")
    scores.assert_close(scores.theirs(tiny_models.load(tmp_path / "dense")), scores.theirs(model))


def test_a_saved_model_may_leave_some_kernels_dense(tiny, tmp_path):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=["score", "model.layers.1.mlp"],
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny("llama", "sequence", **WIDE), quantization_config=config
    )
    model.save_pretrained(tmp_path)
    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    scores.assert_close(scores.ours(open_trained(tmp_path)), scores.theirs(model))


def test_a_missing_part_of_a_saved_kernel_is_named(tiny, tmp_path):
    save_in_four_bits(tmp_path / "saved", tiny("llama", "sequence", **WIDE), {})
    part = "model.layers.0.mlp.up_proj.weight.absmax"
    with pytest.raises(jaxrm.UserError, match=f"lacks the tensor {part}"):
        open_trained(folders.changed(tmp_path / "saved", tmp_path / "cut", tensors={part: None}))


def test_mistral_7b_trains_within_12_gib(tmp_path, capsys):
    transformers.MistralConfig().save_pretrained(tmp_path)
    flags = "--config verifier_qlora --devices 1 --memory 12GB --json"
    status, out, err = runs.command(capsys, "plan", *flags.split(), "--model.name", tmp_path)
    assert status == 0, err
    plan = json.loads(out)
    assert plan["micro_batch_tokens"] >= 512 and plan["bytes"]["total"] < 12 * 2**30
    layers, tables, lora = 6.979e9 * (1 / 2 + 4 / 64), 2 * 32000 * 4096 * 2, 41.94e6 * 4
    assert plan["bytes"]["weights"] == pytest.approx(layers + tables + lora, rel=1e-3)
