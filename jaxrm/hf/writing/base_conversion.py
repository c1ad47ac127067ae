"""Write the code in an adapter's card that converts a base which `transformers` would misread.

`transformers` can't load some FP8 formats, and quantizes the activations with others. It also
ignores per-expert tensors if its MoE class holds only stacked ones.
"""

import re
from pathlib import Path

from jaxrm.hf.reading import fp8_mxfp4
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.hub import ModelLocation

_READ = """\
files = {folder}
state = {{}}
for file in files.glob("model*.safetensors"):
    state |= load_file(file)
config = AutoConfig.from_pretrained(files{labels})
"""
_FP8 = """\
# Dequantize the FP8 weights as training did. Activations are not quantized.
for part in (config, config.get_text_config()):
    vars(part).pop("quantization_config", None)
state = {{name: t for name, t in state.items() if not re.search(r"{unused}", name)}}
for name in [n for n, t in state.items() if t.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]:
    codes = state[name].float()
    scales = state.pop(name + ("_scale" if name + "_scale" in state else "_scale_inv"))
    scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    scales = scales[:, 0, :, 0] if scales.ndim == 4 else scales
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for axis, block in enumerate((1, {rows}, {columns})[-codes.ndim :]):
        size, count = codes.shape[axis], scales.shape[axis]
        repeats = block if -(-size // block) == count else size // count
        scales = scales.repeat_interleave(repeats, axis).narrow(axis, 0, size)
    state[name] = codes * scales
"""
_STACK = """\
# `transformers` reads an MoE layer's experts only as two stacked tensors.
for name in [n for n in state if n.endswith(".experts.0.down_proj.weight")]:
    experts = name.removesuffix(".0.down_proj.weight")
    gate, up, down = (
        torch.stack([state.pop(f"{{experts}}.{{i}}.{{part}}_proj.weight") for i in range({count})])
        for part in ("gate", "up", "down")
    )
    experts = experts.replace(".moe.experts", ".experts")
    state[f"{{experts}}.gate_up_proj"] = torch.cat([gate, up], dim=1)
    state[f"{{experts}}.down_proj"] = down
"""


def needs_conversion(base: ModelFolder) -> bool:
    """Return whether the card must convert this base's tensors before it loads them."""
    return base.float_format == "FP8" or _has_per_expert_tensors(base)


def _has_per_expert_tensors(base: ModelFolder) -> bool:
    if not (base.spec.moe and base.family.moe_layout.always_stacked):
        return False
    return any(re.search(r"\.experts\.0\.down_proj\.", name) for name in base.tensor_names())


def conversion_program(
    base: ModelFolder, location: ModelLocation, labels: int | None
) -> tuple[str, str]:
    """Return the imports and the code that define the base's `config` and dequantized `state`."""
    imports = "from safetensors.torch import load_file\n"
    folder = repr(location.name)
    if not Path(location.name).is_dir():
        imports = "from huggingface_hub import snapshot_download\n" + imports
        patterns = [Path(location.subfolder, f).as_posix() for f in ("config.json", "model*")]
        arguments = f"{folder}, revision={location.revision!r}, allow_patterns={patterns}"
        folder = f"snapshot_download({arguments}), {location.subfolder!r}"
    lines = _READ.format(
        folder=f"Path({folder})", labels=f", num_labels={labels}" if labels else ""
    )
    if base.float_format == "FP8":
        rows, columns = fp8_mxfp4.block_size(base.quantization, base.weights)
        lines += _FP8.format(unused=fp8_mxfp4.ACTIVATION_SCALES, rows=rows, columns=columns)
    if base.spec.moe and _has_per_expert_tensors(base):
        lines += _STACK.format(count=base.spec.moe.count)
    return "import re\nfrom pathlib import Path\n" + imports, lines
