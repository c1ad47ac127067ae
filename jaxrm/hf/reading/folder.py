"""A Hugging Face model, opened without its weights."""

import functools
from pathlib import Path
from typing import Any, Literal

from jaxrm.errors import UserError
from jaxrm.hf import config_file
from jaxrm.hf.adapters import peft
from jaxrm.hf.families import FAMILIES
from jaxrm.hf.reading import four_bit
from jaxrm.hf.reading.heads import SIDE_FILES
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.reading.tensors import Tensor, open_model_tensors
from jaxrm.hf.tokenizer import TOKENIZER_FILES, has_tokenizer, load_tokenizer
from jaxrm.json_files import read_json, read_stamped

NOTES_FILE = "jaxrm.json"
Task = Literal["causal", "sequence", "token"]
CLASSIFIERS: dict[Task, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
}
_SMALL_FILES = (
    *("config.json", "generation_config.json", NOTES_FILE, peft.CONFIG_FILE),
    *(*SIDE_FILES, *TOKENIZER_FILES),
)


class ModelFolder:
    """If `name` is a PEFT adapter, all but the tokenizer and the notes are its base model's.

    `base` takes the place of the base that the adapter names.
    """

    def __init__(self, name: str, base: str | None = None) -> None:
        self.name = name
        own = fetch(name, _SMALL_FILES)
        self.is_adapter = (own / peft.CONFIG_FILE).exists()
        if base and not self.is_adapter:
            raise UserError(f"{name} is neither an adapter nor a state dict, so it takes no base.")
        self.weights = (base or _base_of(name, own)) if self.is_adapter else name
        """The hub id or folder that holds the config and the weights."""
        self.folder = self._fetch_base() if self.is_adapter else own
        self.tokenizer_folder = own if has_tokenizer(own) else self.folder

        path = self.folder / "config.json"
        if not path.exists():
            raise UserError(f"{self.weights} is not a Hugging Face model: it has no config.json.")
        raw = read_json(path)
        if str(raw.get("model_type")) not in FAMILIES:
            raise UserError(
                f"{name} has the architecture {raw.get('model_type')!r}, which is not supported. "
                f"These are: {', '.join(sorted(FAMILIES))}."
            )
        for key in ("quantization_config", "rope_parameters", "rope_scaling"):
            if not isinstance(raw.get(key), dict | None):
                raise UserError(f"{path}: {key} must be an object, not {raw[key]!r}.")
        quantized = raw.pop("quantization_config", None) or {}
        self.code_book = four_bit.stored_code_book(quantized, self.weights) if quantized else ""
        """Of the kernels in its files. Empty if they are dense."""
        self.unquantized: list[str] = quantized.get("llm_int8_skip_modules") or []
        self.family = FAMILIES[raw["model_type"]]
        self.config = config_file.parse(raw, self.family, path)
        self.spec = self.family.spec(self.config)
        self.notes = read_stamped(own / NOTES_FILE) if (own / NOTES_FILE).exists() else {}
        """How jaxrm trained the model, if it did: its tokenization and its objective."""

    def _fetch_base(self) -> Path:
        try:
            return fetch(self.weights, _SMALL_FILES)
        except UserError as error:
            raise UserError(
                f"The base of the adapter {self.name} is missing. {error} If it has moved, name it "
                "with --base; or, to train, with --model.name, and the adapter with "
                "--model.adapter."
            ) from None

    @property
    def task(self) -> Task:
        architecture = (self.config.architectures or [""])[0]
        return next((t for t, end in CLASSIFIERS.items() if architecture.endswith(end)), "causal")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_folder, self.name)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By their names in a model with a head, also where the file holds a bare backbone."""
        family, found = self.family, open_model_tensors(self.weights)
        if self.code_book:
            found = four_bit.expand_saved(found, self.weights)
            for name, tensor in found.items():
                if family.conv1d and tensor.parts and f".{family.modules['layers']}." in f".{name}":
                    found[name] = tensor.transposed()
        if "lm_head.weight" in found:  # As `transformers` 5 calls it in every family.
            found[f"{family.lm_head}.weight"] = found.pop("lm_head.weight")
        root = f"{family.root}."
        if not any(name.startswith(root) for name in found):
            heads = (f"{family.lm_head}.", "score.", f"{family.token_head}.")
            found = {n if n.startswith(heads) else root + n: tensor for n, tensor in found.items()}
        # A tied table may be stored under either of its names.
        if self.spec.tied and (table := found.get(f"{family.lm_head}.weight")):
            found.setdefault(f"{root}{family.modules['embed']}.weight", table)
        return found


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _base_of(name: str, folder: Path) -> str:
    if has_weights(folder) and (folder / "config.json").exists():
        return name
    if base := read_json(folder / peft.CONFIG_FILE).get("base_model_name_or_path"):
        return str(base)
    raise UserError(
        f"The adapter {name} names no base model. Name one with --base; or, to train, with "
        "--model.name, and the adapter with --model.adapter."
    )
