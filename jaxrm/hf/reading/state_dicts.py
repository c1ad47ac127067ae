"""Read the state dicts of PyTorch training scripts, which hold a head and often a backbone."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.hf.family import Family
from jaxrm.hf.reading.heads import SIDE_FILES, StoredHead
from jaxrm.hf.reading.tensors import Tensor, open_pickle, open_safetensors
from jaxrm.hf.weight_mapping import check_tensors, describe_tensors
from jaxrm.models.heads import HeadKind


@dataclasses.dataclass(frozen=True)
class StateDictFormat:
    """This says how one training script names its head and its backbone."""

    kind: HeadKind
    head: Mapping[str, str]
    """A map from the weights of jaxrm's head to the state dict's keys."""
    prefix: str
    """The prefix of the language model's keys."""
    backbone_is_optional: bool = False
    tokenization: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The prefix and terminator that the script added to each text."""


VALUE_MODEL = StateDictFormat(
    "vocabulary", {"head.kernel": "LN.weight", "head.bias": "LN.bias"}, "base_model."
)
PAIRWISE = StateDictFormat(
    "hidden",
    {"head.kernel": "v_head.weight"},
    "transformer.",
    tokenization={"prefix": "<|startoftext|>", "terminator": "<|endoftext|>"},
)
VERIFIER = StateDictFormat(
    "verifier",
    {"head.kernel": "vscore_head.weight", "head.gain": "gain", "head.shift": "bias"},
    "backbone.",
    backbone_is_optional=True,
    tokenization={"terminator": "eos"},
)
VALUE_HEAD = StateDictFormat(
    "hidden",
    {"head.kernel": "v_head.summary.weight", "head.bias": "v_head.summary.bias"},
    "pretrained_model.",
    backbone_is_optional=True,
)
_FORMATS = (VALUE_MODEL, PAIRWISE, VERIFIER, VALUE_HEAD)
_WRAPPERS = r"^(module\.|_orig_mod\.)+"
"""A regex for the prefixes that DistributedDataParallel and torch.compile add to every key."""


class StateDict:
    """This is a state dict file in one of the known formats, split into a head and a backbone."""

    def __init__(self, path: Path, family: Family) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. A state dict is one file, such as model.pt.")
        self.source = str(path)
        self.family = family
        tensors = open_safetensors(path) if path.suffix == ".safetensors" else open_pickle(path)
        tensors = {re.sub(_WRAPPERS, "", name): tensor for name, tensor in tensors.items()}
        self.format = file_format = _detect_format(tensors, self.source)
        per_token = file_format is VERIFIER
        self.head = StoredHead.among(
            tensors, file_format.head, self.source, file_format.kind, per_token
        )
        self._tensors = {n: t for n, t in tensors.items() if n not in file_format.head.values()}
        # Older TRL saved the language model's tensors under their own names.
        has_no_prefix = file_format is VALUE_HEAD and any(
            n.startswith(f"{family.root}.") for n in tensors
        )
        self._prefix = "" if has_no_prefix else file_format.prefix
        self.has_backbone = not file_format.backbone_is_optional or any(
            name.startswith(self._prefix) for name in self._tensors
        )
        if not self.has_backbone:
            check_tensors({}, self._tensors, self.source)

    @classmethod
    def beside(cls, folder: Path, family: Family) -> "StateDict | None":
        """Open the head file in a model's or an adapter's folder, if it has one."""
        paths = (folder / name for name in SIDE_FILES)
        return next((cls(path, family) for path in paths if path.exists()), None)

    def backbone(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """Return the backbone's tensors by their HF names. A pairwise file may lack the LM head."""
        lm_head = f"{self.family.lm_head}.weight"
        names = {name: self._name_of(name) for name in (*shapes, lm_head)}
        tensors = dict(self._tensors)
        # `transformers` 5 calls every family's LM head `lm_head`.
        renamed = names[lm_head].replace(lm_head, "lm_head.weight")
        if renamed in tensors:
            tensors[names[lm_head]] = tensors.pop(renamed)
        if self.format is PAIRWISE:
            shapes = {
                n: shape for n, shape in shapes.items() if n != lm_head or names[n] in tensors
            }
            for name in shapes.keys() - {lm_head}:
                tensors.pop(f"model.{name}", None)  # This format stores the backbone twice.
        ignored = f"{self.family.ignored}|^{re.escape(names[lm_head])}"
        check_tensors(
            {names[n]: shape for n, shape in shapes.items()}, tensors, self.source, ignored
        )
        return {name: tensors[key] for name, key in names.items() if key in tensors}

    def _name_of(self, name: str) -> str:
        """Return the state dict's key for an HF tensor name."""
        if self.format is not PAIRWISE:
            return self._prefix + name
        root = f"{self.family.root}."
        return self._prefix + name.removeprefix(root) if name.startswith(root) else f"model.{name}"


def _detect_format(tensors: Mapping[str, Tensor], source: str) -> StateDictFormat:
    """Return the format whose head, or else whose backbone prefix, the tensors have."""
    by_head = [known for known in _FORMATS if tensors.keys() & known.head.values()]
    by_backbone = [known for known in _FORMATS if any(n.startswith(known.prefix) for n in tensors)]
    if not by_head + by_backbone:
        heads = ", ".join(known.head["head.kernel"] for known in _FORMATS)
        raise UserError(
            f"{source} has no layout that jaxrm knows. It holds "
            f"{describe_tensors(list(tensors)) if tensors else 'nothing'}, and none of {heads}."
        )
    return (by_head + by_backbone)[0]
