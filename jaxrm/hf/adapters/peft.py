"""Open a PEFT LoRA adapter, and check it against its base model."""

import dataclasses
import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.adapters import stacked
from jaxrm.hf.family import Family
from jaxrm.hf.multimodal import TEXT_ROOTS
from jaxrm.hf.reading.heads import SIDE_FILES, StoredHead
from jaxrm.hf.reading.hub import METADATA_FILE, fetch
from jaxrm.hf.reading.tensors import Tensor, open_model_tensors
from jaxrm.hf.weight_mapping import check_tensors
from jaxrm.json_files import read_json
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Index

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
PREFIX = "base_model.model."
HEAD_MODULES = ("score", "classifier", "pre_classifier")
"""The head's possible names. PEFT lists them all in `modules_to_save`, whichever the model has."""
_SERIAL_MATMUL = 1 << 18
"""OpenBLAS computes up to this many multiplications in the calling thread."""

_UNDERSTOOD = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "r",
    "lora_alpha",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "lora_dropout",
    "revision",
    # These don't change what a loaded adapter computes.
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
    "ensure_weight_tying",
    "merge_weights",
}
_HARMLESS_VALUES = {
    "bias": ("none",),
    # The other ways, such as PiSSA and LoftQ, also change the base's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclasses.dataclass(frozen=True)
class LoraWeights:
    """These are one projection's LoRA weights in PEFT's orientation. They add `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    def added_to(self, kernel: Tensor, transposed: bool) -> Tensor:
        """Return `kernel` with these weights merged in, as a lazy float32 tensor."""
        ranks = slice(0, self.rank)

        def read(index: Index) -> np.ndarray:
            rows, columns = index[::-1] if transposed else index
            b = self.b.read((rows, ranks)).astype(np.float32) * np.float32(self.scale)
            a = self.a.read((ranks, columns)).astype(np.float32)
            merged = _matmul_in_one_thread(a.T, b.T) if transposed else _matmul_in_one_thread(b, a)
            merged += kernel.read(index).astype(np.float32, copy=False)
            return merged

        return Tensor(kernel.shape, read)


def _matmul_in_one_thread(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` for a low rank, in tiles that are too small for OpenBLAS's threads.

    Several blocks are merged at once, and those threads would spin on the cores that they need.
    """
    rows, rank = left.shape
    columns = right.shape[1]
    tile = max(math.isqrt(_SERIAL_MATMUL // max(rank, 1)) // 16 * 16, 16)
    row_tiles, column_tiles = -(-rows // tile), -(-columns // tile)
    left = np.pad(left, ((0, -rows % tile), (0, 0))).reshape(row_tiles, 1, tile, rank)
    right = np.pad(right, ((0, 0), (0, -columns % tile))).reshape(rank, column_tiles, tile)
    result = np.empty((row_tiles, tile, column_tiles, tile), np.float32)
    np.matmul(left, right.swapaxes(0, 1), out=result.swapaxes(1, 2))
    return result.reshape(row_tiles * tile, column_tiles * tile)[:rows, :columns]


def is_named(module: str, names: str | Iterable[str]) -> bool:
    """Match `module` as PEFT does: a string is a full-name regex, and a list has suffixes."""
    if isinstance(names, str):
        return names == "all-linear" or bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _root(family: Family, tensors: Collection[str]) -> str:
    """Return the backbone's prefix in an adapter, whose base may have been bare or multimodal."""
    for root in ("", *(f"{root}." for root in TEXT_ROOTS)):
        if any(name.startswith(f"{PREFIX}{root}{family.modules['layers']}.") for name in tensors):
            return root
    return f"{family.root}."


class Adapter:
    """This is a PEFT LoRA adapter, with its weights keyed by the base model's HF modules.

    `shapes` has the (outputs, inputs) of each of the model's projections, by its HF name.
    """

    def __init__(
        self, name: str, family: Family, spec: DecoderSpec, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.name = name
        self.folder = fetch(name, [CONFIG_FILE, METADATA_FILE, *SIDE_FILES])
        if not (self.folder / CONFIG_FILE).exists():
            raise UserError(f"{name} is not a PEFT adapter: it has no {CONFIG_FILE}.")
        self.settings = read_json(self.folder / CONFIG_FILE)
        self._refuse_unsupported(spec)
        tensors = open_model_tensors(name, stems=("adapter_model", "adapter_model"))
        self.head = self._head(family, tensors)

        if family.multimodal:
            towers = family.multimodal.tower_pattern
            tensors = {n: t for n, t in tensors.items() if not re.fullmatch(towers, n)}
        self.factors = self._read_factors(tensors, family, spec, shapes)

    def _read_factors(
        self,
        tensors: Mapping[str, Tensor],
        family: Family,
        spec: DecoderSpec,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> dict[str, LoraWeights]:
        """Return each target's LoRA weights, after checking `tensors` against the config."""
        root = _root(family, tensors)
        target_parameters = self.settings.get("target_parameters") or []
        stacks = {p.name: p for p in stacked.parameters(family, spec)}
        peft_names = {m: root + m.removeprefix(f"{family.root}.") for m in (*shapes, *stacks)}
        modules = set(shapes)
        if target_parameters or not family.lora_on_experts:
            modules -= stacked.routed_modules(family, spec)
        try:
            stacks = {n: p for n, p in stacks.items() if is_named(peft_names[n], target_parameters)}
            targets = [m for m in shapes if m in modules and self._is_target(peft_names[m])]
            rank_and_scale = {m: self._rank_and_scale(peft_names[m]) for m in (*targets, *stacks)}
        except (re.error, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{self.folder / CONFIG_FILE} is not valid: {error}.") from None
        holders = stacked.holders([peft_names[name] for name in stacks])
        peft_names |= zip(stacks, holders, strict=True)
        tensor_names = {
            m: [f"{PREFIX}{peft_names[m]}.lora_{letter}.weight" for letter in "AB"]
            for m in rank_and_scale
        }
        expected: dict[str, tuple[int, ...]] = {}
        for module, (rank, _) in rank_and_scale.items():
            a, b = tensor_names[module]
            by_expert = stacks[module].modules if module in stacks else [[module]]
            outputs, inputs = shapes[by_expert[0][0]]
            ranks = rank * len(by_expert)
            expected |= {a: (ranks, inputs), b: (outputs * len(by_expert[0]), ranks)}
        self._refuse_embeddings(family, tensors)
        heads = self.head.names.values() if self.head else ()
        check_tensors(expected, {n: t for n, t in tensors.items() if n not in heads}, self.name)
        loras = {
            m: (tensors[a], tensors[b], rank_and_scale[m][1]) for m, (a, b) in tensor_names.items()
        }
        for module, parameter in stacks.items():
            loras |= stacked.split(parameter, *loras.pop(module))
        return {module: LoraWeights(*lora) for module, lora in loras.items()}

    def log_dropout(self) -> None:
        if rate := self.settings.get("lora_dropout"):
            logger.info("The adapter's lora_dropout of %g is ignored: LoRA has none here.", rate)

    def _refuse_unsupported(self, spec: DecoderSpec) -> None:
        """Raise a `UserError` for a setting that changes the result and is not implemented."""
        kind = self.settings.get("peft_type", "LORA")
        if kind != "LORA":
            raise UserError(f"{self.name} has the peft_type {kind}. jaxrm reads only LORA.")
        for key, value in self.settings.items():
            if key == "modules_to_save":
                value = [module for module in value or () if module not in HEAD_MODULES]
            if key == "target_parameters" and spec.moe:
                continue
            if value and key not in _UNDERSTOOD and value not in _HARMLESS_VALUES.get(key, ()):
                raise UserError(
                    f"The adapter {self.name} sets {key} to {value!r}, which jaxrm does not "
                    "implement. Merge it with PEFT (merge_and_unload), and name the merged model."
                )

    def _refuse_embeddings(self, family: Family, tensors: Iterable[str]) -> None:
        """Raise a `UserError` if the adapter changes the embeddings or the LM head."""
        modules = {family.modules["embed"], family.lm_head, "lm_head"}
        if tensor_name := next((n for n in tensors if modules & set(n.split("."))), None):
            raise UserError(
                f"The adapter {self.name} holds {tensor_name}. jaxrm does not implement added "
                "tokens or adapted embeddings. Merge it with PEFT (merge_and_unload), and name the "
                "merged model."
            )

    def _head(self, family: Family, tensors: Mapping[str, Tensor]) -> StoredHead | None:
        task = self.settings.get("task_type")
        if task == "TOKEN_CLS":
            module = PREFIX + family.token_head
            names = {"head.kernel": f"{module}.weight", "head.bias": f"{module}.bias"}
            return StoredHead.among(tensors, names, self.name, per_token=True)
        names = {"head.kernel": f"{PREFIX}score.weight"}
        if task == "SEQ_CLS" or names["head.kernel"] in tensors:
            return StoredHead.among(tensors, names, self.name)
        return None

    def _is_target(self, module: str) -> bool:
        """Return whether PEFT would adapt `module` under this adapter's config."""
        targets = self.settings.get("target_modules")
        layers = self.settings.get("layers_to_transform")
        if is_named(module, self.settings.get("exclude_modules") or ()):
            return False
        if not targets and self.settings.get("target_parameters"):
            return False
        if not targets:
            raise ValueError("it names no target_modules")
        if layers not in (None, []) and not isinstance(targets, str) and module not in targets:
            layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
            return layer in np.atleast_1d(layers) and is_named(module, targets)
        return is_named(module, targets)

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        """Return a module's rank and scaling, with `rank_pattern` and `alpha_pattern` applied."""

        def setting(key: str, patterns: str) -> Any:
            overrides = (self.settings.get(patterns) or {}).items()
            matching = (
                v for pattern, v in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module)
            )
            value = next(matching, self.settings.get(key, 8))
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"{key} must be a number above 0, not {value!r}")
            return value

        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
