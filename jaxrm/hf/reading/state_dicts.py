"""The state dicts that PyTorch scripts save: a head, and often the backbone under other names."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.hf.family import Family
from jaxrm.hf.links import check_strictly, some
from jaxrm.hf.reading.heads import SIDE_FILES, StoredHead
from jaxrm.hf.reading.tensors import Tensor, open_pickle, open_safetensors
from jaxrm.models.heads import HeadKind


@dataclasses.dataclass(frozen=True)
class Convention:
    kind: HeadKind
    head: Mapping[str, str]
    """From our weights to theirs."""
    prefix: str
    """Of the language model's tensors."""
    backbone_is_optional: bool = False
    tokenization: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """What the script added to each text."""


VALUE_MODEL = Convention(
    "vocabulary", {"head.kernel": "LN.weight", "head.bias": "LN.bias"}, "base_model."
)
PAIRWISE = Convention(
    "hidden",
    {"head.kernel": "v_head.weight"},
    "transformer.",
    tokenization={"prefix": "<|startoftext|>", "terminator": "<|endoftext|>"},
)
VERIFIER = Convention(
    "verifier",
    {"head.kernel": "vscore_head.weight", "head.gain": "gain", "head.shift": "bias"},
    "backbone.",
    backbone_is_optional=True,
    tokenization={"terminator": "eos"},
)
VALUE_HEAD = Convention(
    "hidden",
    {"head.kernel": "v_head.summary.weight", "head.bias": "v_head.summary.bias"},
    "pretrained_model.",
    backbone_is_optional=True,
)
_CONVENTIONS = (VALUE_MODEL, PAIRWISE, VERIFIER, VALUE_HEAD)
_WRAPPERS = r"^(module\.|_orig_mod\.)+"
"""What DistributedDataParallel and torch.compile put before every name."""


class StateDict:
    def __init__(self, path: Path, family: Family) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. A state dict is one file, such as model.pt.")
        self.source, self.family = str(path), family
        found = (open_safetensors if path.suffix == ".safetensors" else open_pickle)(path)
        found = {re.sub(_WRAPPERS, "", name): tensor for name, tensor in found.items()}
        self.convention = convention = _convention_of(found, self.source)
        per_token = convention is VERIFIER
        self.head = StoredHead.among(
            found, convention.head, self.source, convention.kind, per_token
        )
        self._tensors = {n: t for n, t in found.items() if n not in convention.head.values()}
        # Older TRL saved the language model's tensors under their own names.
        bare = convention is VALUE_HEAD and any(n.startswith(f"{family.root}.") for n in found)
        self._prefix = "" if bare else convention.prefix
        self.has_backbone = not convention.backbone_is_optional or any(
            name.startswith(self._prefix) for name in self._tensors
        )
        if not self.has_backbone:
            check_strictly({}, self._tensors, self.source)

    @classmethod
    def beside(cls, folder: Path, family: Family) -> "StateDict | None":
        paths = (folder / name for name in SIDE_FILES)
        return next((cls(path, family) for path in paths if path.exists()), None)

    def backbone(self, wanted: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """By their Hugging Face names. A pairwise model's file may lack the LM head."""
        lm_head = f"{self.family.lm_head}.weight"
        names = {name: self._name_of(name) for name in (*wanted, lm_head)}
        tensors = dict(self._tensors)
        # `transformers` 5 calls every family's LM head `lm_head`.
        if (renamed := names[lm_head].replace(lm_head, "lm_head.weight")) in tensors:
            tensors[names[lm_head]] = tensors.pop(renamed)
        if self.convention is PAIRWISE:
            wanted = {n: s for n, s in wanted.items() if n != lm_head or names[n] in tensors}
            for name in wanted.keys() - {lm_head}:
                tensors.pop(f"model.{name}", None)  # The second copy.
        ignored = f"{self.family.ignored}|^{re.escape(names[lm_head])}"
        check_strictly({names[n]: s for n, s in wanted.items()}, tensors, self.source, ignored)
        return {name: tensors[theirs] for name, theirs in names.items() if theirs in tensors}

    def _name_of(self, name: str) -> str:
        if self.convention is not PAIRWISE:
            return self._prefix + name
        root = f"{self.family.root}."
        return self._prefix + name.removeprefix(root) if name.startswith(root) else f"model.{name}"


def _convention_of(tensors: Mapping[str, Tensor], source: str) -> Convention:
    by_head = [c for c in _CONVENTIONS if tensors.keys() & c.head.values()]
    by_body = [c for c in _CONVENTIONS if any(n.startswith(c.prefix) for n in tensors)]
    if not by_head + by_body:
        heads = ", ".join(c.head["head.kernel"] for c in _CONVENTIONS)
        raise UserError(
            f"{source} has no layout that jaxrm knows. It holds "
            f"{some(list(tensors)) if tensors else 'nothing'}, and none of {heads}."
        )
    return (by_head + by_body)[0]
