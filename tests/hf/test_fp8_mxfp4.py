"""Files in FP8 and MXFP4, against what `transformers` expands them to."""

import json

import numpy as np
import pytest
import torch
import transformers

import jaxrm
from jaxrm.hf.reading import moe_tensors
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from tests.hf import folders, scores

UP = "model.layers.1.mlp.up_proj"
FP8 = {"quant_method": "fp8", "weight_block_size": [2, 4]}


def in_fp8(source, folder, settings, grid, end="_scale_inv", extra=()):
    """`grid` gives the shape of a kernel's scales from its own."""
    torch.manual_seed(0)
    changes = {}
    for name, kernel in folders.tensors_of(source).items():
        if name.endswith("_proj.weight"):
            changes[name] = (100 * kernel).to(torch.float8_e4m3fn)
            changes[name + end] = (1 + torch.rand(grid(*kernel.shape))) / 150
            changes |= {name.replace("weight", other): torch.ones(()) for other in extra}
    return folders.changed(source, folder, {"quantization_config": settings}, changes)


def in_blocks(rows, columns):
    return rows // 2, -(-columns // 4)


def assert_expands_as_transformers(folder, dequantize):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=dequantize, attn_implementation="eager"
    )
    base, rng = ModelFolder(str(folder)), np.random.default_rng(0)
    theirs = {name: Tensor.of(t.float().numpy()) for name, t in model.state_dict().items()}
    theirs = moe_tensors.split(theirs, base.family, base.spec, "the reference")
    assert base.tensors.keys() >= theirs.keys() - {"lm_head.weight"}
    for name, tensor in base.tensors.items():
        np.testing.assert_array_equal(tensor.whole(), theirs[name].whole(), name)
        ends = (sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in tensor.shape)
        index = tuple(slice(*pair) for pair in ends)  # Any shard, wherever it cuts the blocks.
        np.testing.assert_array_equal(tensor.read(index), theirs[name].read(index), name)
    export(open_trained(folder), dense := folder.with_name("dense"))
    again = transformers.AutoModelForCausalLM.from_pretrained(dense, attn_implementation="eager")
    assert not hasattr(again.config, "quantization_config")
    torch.testing.assert_close(again.state_dict(), model.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings", "grid", "extra"),
    [
        ("qwen3_moe", FP8, in_blocks, ()),
        (
            "mistral",
            FP8 | {"weight_block_size": None, "activation_scheme": "static"},
            lambda rows, columns: (),
            ["activation_scale"],
        ),
    ],
    ids=["blocks", "one scale"],
)
def test_fp8_equals_transformers(family, settings, grid, extra, tiny, tmp_path):
    source = tiny(family, intermediate_size=48)
    folder = in_fp8(source, tmp_path / "fp8", settings, grid, extra=extra)
    assert_expands_as_transformers(folder, transformers.FineGrainedFP8Config(dequantize=True))


def in_mxfp4(source, folder):
    torch.manual_seed(0)
    changes = {}
    for name, stack in folders.tensors_of(source).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            groups = (len(stack), stack.shape[2], stack.shape[1] // 32)
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    return folders.changed(
        source, folder, {"quantization_config": {"quant_method": "mxfp4"}}, changes
    )


def test_mxfp4_equals_transformers_and_can_be_held_in_nf4(tiny, tmp_path):
    folder = in_mxfp4(tiny("gpt_oss", intermediate_size=96), tmp_path / "mxfp4")
    assert_expands_as_transformers(folder, transformers.Mxfp4Config(dequantize=True))
    held = (scores.weights(open_trained(f, quantize="nf4")) for f in (folder, tmp_path / "dense"))
    np.testing.assert_equal(*held)
    cut = {"model.layers.0.mlp.experts.down_proj_scales": torch.ones(4, 32, 2, dtype=torch.uint8)}
    with pytest.raises(jaxrm.UserError, match="16 bytes for each scale"):
        open_trained(folders.changed(folder, tmp_path / "cut", tensors=cut))


def compressed(form, kind="float"):
    groups = {"all": {"weights": {"type": kind, "num_bits": 8}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def in_mxfp8(source, folder):
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    in_fp8(source, draft := folder.with_name("draft"), settings, lambda r, c: (r, c // 32))
    scales = {
        name: torch.randint(118, 122, t.shape, dtype=torch.uint8)
        for name, t in folders.tensors_of(draft).items()
        if name.endswith("_scale_inv")
    }
    return folders.changed(draft, folder, tensors=scales)


def in_modelopt(source, folder, algorithm="FP8", grid=lambda rows, columns: ()):
    """Only a file of ModelOpt's own says that it is quantized."""
    in_fp8(source, folder, None, grid, "_scale", ["input_scale"])
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def with_single_experts(source, folder):
    """Gemma 4's experts, as llm-compressor and ModelOpt save them."""
    changes = {}
    for name, stack in folders.tensors_of(source).items():
        experts, _, kind = name.rpartition(".")
        if experts.endswith(".experts"):
            changes[name], parts = None, kind.removesuffix("_proj").split("_")
            for i, expert in enumerate(stack):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    changes[f"{experts}.{i}.{part}_proj.weight"] = rows.clone()
    assert changes
    return folders.changed(source, folder, tensors=changes)


def test_mxfp8_equals_transformers(tiny, tmp_path):
    folder = in_mxfp8(tiny("mistral", intermediate_size=64, head_dim=8), tmp_path / "mxfp8")
    assert_expands_as_transformers(folder, transformers.FineGrainedFP8Config(dequantize=True))


def test_gemma_4_may_have_a_tensor_for_each_expert(tiny, tmp_path):
    folder = with_single_experts(tiny("gemma4_text"), tmp_path / "m")
    np.testing.assert_equal(
        *(scores.weights(open_trained(f)) for f in (folder, tiny("gemma4_text")))
    )


@pytest.mark.parametrize(
    ("algorithm", "grid"),
    [
        ("FP8", lambda rows, columns: ()),
        ("FP8_PER_CHANNEL_PER_TOKEN", lambda rows, columns: (rows,)),
        ("fp8_pb_wo", lambda rows, columns: (-(-rows // 128), 1, -(-columns // 128), 1)),
    ],
)
def test_modelopts_own_file_tells_its_format(algorithm, grid, tiny, tmp_path):
    folder = in_modelopt(tiny("llama", intermediate_size=130), tmp_path / "m", algorithm, grid)
    stored = folders.tensors_of(folder)
    factors = stored[f"{UP}.weight_scale"].reshape(-1, 1)
    factors = factors.repeat_interleave(128, 0)[:130] if len(factors) == 2 else factors
    found = ModelFolder(str(folder)).tensors[f"{UP}.weight"].whole()
    np.testing.assert_array_equal(found, stored[f"{UP}.weight"].float() * factors)


def test_modelopts_other_formats_are_refused_before_any_weight_is_read(tiny, tmp_path):
    with pytest.raises(jaxrm.UserError, match="quantized with NVFP4"):
        ModelFolder(str(in_modelopt(tiny(), tmp_path / "m", "NVFP4")))


def by_rows(rows, columns):
    return rows, 1


BASES = {
    "FP8": lambda tiny, to: in_fp8(tiny("mistral", intermediate_size=48), to, FP8, in_blocks),
    "MXFP8": lambda tiny, to: in_mxfp8(tiny("mistral", intermediate_size=64, head_dim=8), to),
    "MXFP4": lambda tiny, to: in_mxfp4(tiny("gpt_oss", intermediate_size=96), to),
    "ModelOpt, a classifier": lambda tiny, to: in_modelopt(tiny("llama", "sequence"), to),
    "weight_scale, with experts": lambda tiny, to: in_fp8(
        tiny("qwen3_moe"), to, {"quant_method": "fp8"}, by_rows, "_scale"
    ),
    "multimodal": lambda tiny, to: in_modelopt(tiny("gemma3"), to),
    "single experts": lambda tiny, to: in_fp8(
        with_single_experts(tiny("gemma4_text"), to.with_name("single")),
        *(to, compressed("float-quantized"), by_rows, "_scale"),
    ),
}


@pytest.mark.parametrize("stored", BASES)
def test_an_adapters_card_loads_such_a_base(stored, tiny, tmp_path):
    base = BASES[stored](tiny, tmp_path / "base")
    trained, found = scores.as_if_trained(base, {"model.tune": "lora"}), []
    for form in ("adapter", "merged"):
        export(trained, tmp_path / form, form=form)
        found.append(scores.run_card(tmp_path / form)["score"](scores.TEXTS))
    scores.assert_close(*found)


@pytest.mark.parametrize(
    ("settings", "grid", "block"),
    [
        ({"quant_method": "fbgemm_fp8"}, lambda rows, columns: (rows, 1), (1, 32)),
        ({"quant_algo": "FP8"}, lambda rows, columns: (1,), (50, 32)),
        (
            {"quant_method": "compressed-tensors", "format": "float-quantized"}
            | {"config_groups": {"all": {"weights": {"block_structure": [32, 32]}}}},
            lambda rows, columns: (-(-rows // 32), -(-columns // 32)),
            (32, 32),
        ),
        (compressed("naive-quantized"), by_rows, (1, 32)),
    ],
    ids=["rows", "ModelOpt", "a last block that is cut short", "naive-quantized"],
)
def test_other_tools_scales_multiply_their_blocks(settings, grid, block, tiny, tmp_path):
    folder = in_fp8(tiny("llama"), tmp_path / "fp8", settings, grid, "_scale", ["input_scale"])
    stored = folders.tensors_of(folder)
    factors = torch.kron(stored[f"{UP}.weight_scale"].reshape(-1, 1), torch.ones(block))[:50]
    found = open_trained(folder).read("decoder.layers.mlp.up.kernel")[1]
    np.testing.assert_array_equal(found, stored[f"{UP}.weight"].float() * factors)


def test_float8_is_cast_if_the_config_has_no_scales(tiny, tmp_path):
    narrow = {n: t.to(torch.float8_e5m2) for n, t in folders.tensors_of(tiny("llama")).items()}
    found = scores.weights(open_trained(folders.changed(tiny(), tmp_path / "m", tensors=narrow)))
    expected = narrow[f"{UP}.weight"].float()
    np.testing.assert_array_equal(found["decoder.layers.mlp.up.kernel"][1], expected)


SCALES = f"{UP}.weight_scale_inv"
MISTAKES = {
    f"lacks the tensor {SCALES}": (FP8, {SCALES: None}),
    "scales of (7, 8) don't tile": (FP8, {SCALES: torch.ones(7, 8)}),
    "two numbers above 0": (FP8 | {"weight_block_size": "large"}, {}),
    "quantized with NVFP4": ({"quant_algo": "NVFP4"}, {}),
    "quantized with compressed-tensors": (compressed("naive-quantized", "int"), {}),
    "weight_scale_inv and": (None, {}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_scales_that_are_missing_or_unexplained_are_named(message, tiny, tmp_path):
    settings, tensors = MISTAKES[message]
    folder = in_fp8(tiny("llama"), tmp_path / "fp8", settings, in_blocks)
    with pytest.raises(jaxrm.UserError) as error:
        open_trained(folders.changed(folder, tmp_path / "changed", tensors=tensors))
    assert message in str(error.value)
