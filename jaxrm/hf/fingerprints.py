"""Hash a model's files, to detect a change in the base of a checkpoint, an adapter or an output."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import METADATA_FILE
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.tokenizer import PROCESSOR_TEMPLATE, TOKENIZER_FILES
from jaxrm.hf.trained import TrainedModel
from jaxrm.json_files import read_json, read_versioned

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "name_or_path", "use_cache")
"""The config keys that change no score, and are left out of a hash."""


def of_files(model: ModelDefinition) -> dict[str, str]:
    """Return hashes of the config and tokenizer files, which are read each time a model opens."""
    hashes = {
        "config.json": _digest(model.base.folder, ["config.json"]),
        "tokenizer": _digest(model.base.tokenizer_folder, TOKENIZER_FILES),
    }
    if getattr(model.base.tokenizer, "has_processors_template", False):
        hashes["chat template"] = _digest(model.base.tokenizer_folder, [PROCESSOR_TEMPLATE])
    if model.config.encoder:
        files = ("config.json", *TOKENIZER_FILES)
        hashes["document encoder"] = _digest(fetch(model.config.encoder, files), files)
    return hashes


def of_base(model: ModelDefinition) -> dict[str, str]:
    """Return hashes of an adapter's base model: of its config, and of a sample of each weight."""
    part_of = {
        hf_name: "LM head" if name == "decoder.unembed" else "weights"
        for name, mapping in model.weight_mappings.items()
        for hf_name in mapping.names
    }
    digests = {part: hashlib.sha256() for part in sorted(set(part_of.values()))}
    for hf_name, part in sorted(part_of.items()):
        digests[part].update(model.original_tensors[hf_name].sample().tobytes())
    hashes = {part: digest.hexdigest() for part, digest in digests.items()}
    return hashes | {"config.json": _digest(model.base.folder, ["config.json"])}


def of_weights(trained: TrainedModel) -> str:
    """Return a hash of a trained model's weights, from one row of each weight in each layer.

    4-bit kernels never train, so they are left out.
    """
    if trained.checkpoint:
        return trained.checkpoint
    digest = hashlib.sha256()
    for name, spec in sorted(trained.definition.param_specs.items()):
        if not name.endswith((".codes", ".scales")):
            index = [slice(0, size) for size in spec.shape]
            for axis in range(1 if len(index) > 2 else 0, len(index) - 1):
                middle = spec.shape[axis] // 2
                index[axis] = slice(middle, middle + 1)
            digest.update(trained.readers[name](tuple(index)).astype("float32").tobytes())
    return digest.hexdigest()[:16]


def of_tokenizer(tokenizer: Any) -> str:
    """Return a hash of a tokenizer's vocabulary and chat template."""
    parts = [tokenizer.get_vocab(), tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Name the parts whose hashes differ, for a message. Parts that `before` lacks are skipped."""
    return " and ".join(part for part, digest in now.items() if before.get(part, digest) != digest)


def check_adapter_base(model: ModelDefinition, named: bool) -> None:
    """Raise a `UserError` if an adapter that jaxrm exported was trained on a different base.

    If the user has `named` the base, it may differ on purpose, so this only warns.
    """
    adapter = model.initial.adapter
    if (
        not adapter
        or model.initial.replaces_backbone
        or not (adapter.folder / METADATA_FILE).exists()
    ):
        return
    before = read_versioned(adapter.folder / METADATA_FILE).get("base")
    parts = changed(before, of_base(model)) if before else ""
    if not parts:
        return
    message = (
        f"{model.base.weights} differs in its {parts} from the base on which the adapter "
        f"{adapter.folder} was trained."
    )
    if not named:
        raise UserError(
            f"{message} Name the original with --base; or, to train, with --model.name, and "
            "the adapter with --model.adapter."
        )
    logger.warning("%s Its scores will differ too.", message)


def _digest(folder: Path, patterns: Iterable[str]) -> str:
    """Return a hash of the names and contents of the files in `folder` that match `patterns`."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        if path.name.endswith("config.json"):  # Saving it again changes its order and version.
            settings = {k: v for k, v in read_json(path).items() if k not in _WITHOUT_EFFECT}
            content = json.dumps(settings, sort_keys=True).encode()
        else:
            content = path.read_bytes()
        digest.update(path.name.encode() + content)
    return digest.hexdigest()
