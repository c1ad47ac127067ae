"""Open a Hugging Face model's config and tokenizer, and its weights only on demand."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from jaxrm.errors import UserError
from jaxrm.hf import config_file
from jaxrm.hf.adapters import peft
from jaxrm.hf.families import family_of
from jaxrm.hf.multimodal import as_text_model
from jaxrm.hf.reading import four_bit, fp8_mxfp4, moe_tensors
from jaxrm.hf.reading.heads import SIDE_FILES
from jaxrm.hf.reading.hub import METADATA_FILE, fetch, parse_model_name, remote_tensor_names
from jaxrm.hf.reading.remote_code import recognize
from jaxrm.hf.reading.tensors import Tensor, open_model_tensors
from jaxrm.hf.tokenizer import PROCESSOR_TEMPLATE, TOKENIZER_FILES, has_tokenizer, load_tokenizer
from jaxrm.json_files import read_json, read_versioned

Task = Literal["causal", "sequence", "token"]
CLASSIFIERS: dict[Task, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
}
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    METADATA_FILE,
    peft.CONFIG_FILE,
    fp8_mxfp4.MODELOPT_FILE,
    *SIDE_FILES,
    *TOKENIZER_FILES,
    PROCESSOR_TEMPLATE,
)


class ModelFolder:
    """This is a Hugging Face model in a folder, in a bucket or on the hub.

    If `name` is a PEFT adapter, everything but the tokenizer and jaxrm's metadata comes from its
    base model. `base` overrides the base model that the adapter names.
    """

    def __init__(self, name: str, base: str | None = None) -> None:
        self.name = name
        named_folder = fetch(name, _SMALL_FILES)
        self.is_adapter = (named_folder / peft.CONFIG_FILE).exists()
        if base and not self.is_adapter:
            raise UserError(f"{name} is neither an adapter nor a state dict, so it takes no base.")
        self.weights = (base or _base_of(name, named_folder)) if self.is_adapter else name
        """The hub id or folder that holds the config and the weights."""
        self.folder = self._fetch_base() if self.is_adapter else named_folder
        self.tokenizer_folder = named_folder if has_tokenizer(named_folder) else self.folder

        path = self.folder / "config.json"
        if not path.exists():
            raise UserError(f"{self.weights} is not a Hugging Face model: it has no config.json.")
        raw = read_json(path)
        self.family = family_of(raw, name)
        config_file.refuse_unsupported(raw, self.family, path)
        text_quantization = (raw.get("text_config") or {}).pop("quantization_config", None)
        stated = raw.pop("quantization_config", None) or text_quantization
        self.quantization = quantization = stated or fp8_mxfp4.modelopt_settings(self.folder)
        self.float_format = fp8_mxfp4.format_of(quantization)
        """The weights' format if it is FP8 or MXFP4, or else empty. `tensors` dequantizes them."""
        is_4bit = quantization and not self.float_format
        self.quant_type = four_bit.stored_quant_type(quantization, self.weights) if is_4bit else ""
        """The `bnb_4bit_quant_type` if bitsandbytes saved the weights, or else empty."""
        skipped = quantization.get("llm_int8_skip_modules") or []
        self.unquantized = [as_text_model(module, self.family.root) for module in skipped]
        outer = self.family.multimodal
        self.multimodal = outer if outer and outer.model_type == raw["model_type"] else None
        """The multimodal architecture, if any. `config` and `tensors` are only the text model's."""
        self.raw_config = raw
        text = self.multimodal.text_config(raw) if self.multimodal else raw
        self.config = config_file.parse(text, self.family, path)
        self.spec = self.family.spec(self.config)
        self.remote_code = recognize(raw, self.weights, self.tensor_names)
        """The description of a reward model's custom class, if it has one."""
        if self.remote_code:
            self.config.id2label = dict(enumerate(self.remote_code.labels))
        metadata_path = named_folder / METADATA_FILE
        self.metadata = read_versioned(metadata_path) if metadata_path.exists() else {}
        """The metadata in `jaxrm.json`, such as the tokenization, if jaxrm exported the model."""
        if not self.metadata and _has_jaxrm_card(named_folder):
            raise UserError(
                f"{name} was exported by jaxrm and has lost its {METADATA_FILE}, which says how "
                "the model reads a text. Put that back, or export the run again. To read it as a "
                "model from elsewhere, remove the line `tags: [jaxrm]` from its README.md."
            )

    def _fetch_base(self) -> Path:
        try:
            return fetch(self.weights, _SMALL_FILES)
        except UserError as error:
            raise UserError(
                f"The base of the adapter {self.name} is missing. {error} If it has moved, name it "
                "with --base; or, to train, with --model.name, and the adapter with "
                "--model.adapter."
            ) from None

    def tensor_names(self) -> Collection[str]:
        """Return the stored tensors' names, from an index or a header if that avoids a download."""
        folder = fetch(self.weights, ("*.index.json",))
        if index := next(folder.glob("*.index.json"), None):
            return read_json(index).get("weight_map", ())
        if has_weights(self.folder):
            return self._stored
        if Path(self.weights).is_dir():
            return ()
        return remote_tensor_names(self.weights, "model.safetensors") or self._stored

    @property
    def task(self) -> Task:
        if self.remote_code:
            return "token" if self.remote_code.has_bias else "sequence"
        architecture = (self.config.architectures or [""])[0]
        for task, suffix in CLASSIFIERS.items():
            if architecture.endswith(suffix):
                return task
        return "causal"

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_folder, self.name)

    @functools.cached_property
    def _stored(self) -> dict[str, Tensor]:
        """Return the dequantized tensors under the names that the files give them."""
        tensors = open_model_tensors(self.weights)
        if self.float_format:
            return fp8_mxfp4.dequantize(tensors, self.quantization, self.weights)
        return (
            four_bit.dequantize_bitsandbytes(tensors, self.weights) if self.quant_type else tensors
        )

    @property
    def towers(self) -> dict[str, Tensor]:
        """Return a multimodal model's tensors outside its text model, under their stored names."""
        pattern = self.family.multimodal.tower_pattern if self.family.multimodal else ""
        return {name: t for name, t in self._stored.items() if re.fullmatch(pattern, name)}

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Return the text model's tensors, named as in a model with a head, with experts split."""
        family = self.family
        towers = self.towers
        tensors = {name: tensor for name, tensor in self._stored.items() if name not in towers}
        if family.multimodal:
            tensors = {as_text_model(name, family.root): tensor for name, tensor in tensors.items()}
        if self.quant_type:
            for name, tensor in tensors.items():
                if family.conv1d and tensor.parts and f".{family.modules['layers']}." in f".{name}":
                    tensors[name] = tensor.transposed()
        if "lm_head.weight" in tensors:  # As `transformers` 5 calls it in every family.
            tensors[f"{family.lm_head}.weight"] = tensors.pop("lm_head.weight")
        root = f"{family.root}."
        if not any(name.startswith(root) for name in tensors):
            heads = (f"{family.lm_head}.", "score.", f"{family.token_head}.")
            tensors = {
                n if n.startswith(heads) else root + n: tensor for n, tensor in tensors.items()
            }
        # Tied embeddings may be stored under either of their names.
        if self.spec.tied and (table := tensors.get(f"{family.lm_head}.weight")):
            tensors.setdefault(f"{root}{family.modules['embed']}.weight", table)
        return moe_tensors.split(family.convert_tensors(tensors), family, self.spec, self.weights)


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _has_jaxrm_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\ntags: [jaxrm]\n" in card.read_bytes()


def _base_of(name: str, folder: Path) -> str:
    """Return the name of the base model of the adapter `name`, whose files are in `folder`."""
    if has_weights(folder) and (folder / "config.json").exists():
        return name
    settings = read_json(folder / peft.CONFIG_FILE)
    if base := str(settings.get("base_model_name_or_path") or ""):
        if settings.get("revision") and not Path(base).exists():
            return str(parse_model_name(base)._replace(revision=str(settings["revision"])))
        return base
    raise UserError(
        f"The adapter {name} names no base model. Name one with --base; or, to train, with "
        "--model.name, and the adapter with --model.adapter."
    )
