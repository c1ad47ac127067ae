"""Notice that a model which a checkpoint, an adapter or an output depends on has changed."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import NOTES_FILE
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.tokenizer import PROCESSOR_TEMPLATE, TOKENIZER_FILES
from jaxrm.hf.trained import TrainedModel
from jaxrm.json_files import read_json, read_stamped

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "name_or_path", "use_cache")


def of_files(model: ModelDefinition) -> dict[str, str]:
    """Of what is read again whenever the model is opened, besides weights."""
    found = {
        "config.json": _digest(model.base.folder, ["config.json"]),
        "tokenizer": _digest(model.base.tokenizer_folder, TOKENIZER_FILES),
    }
    if getattr(model.base.tokenizer, "has_processors_template", False):
        found["chat template"] = _digest(model.base.tokenizer_folder, [PROCESSOR_TEMPLATE])
    if model.config.encoder:
        files = ("config.json", *TOKENIZER_FILES)
        found["document encoder"] = _digest(fetch(model.config.encoder, files), files)
    return found


def of_base(model: ModelDefinition) -> dict[str, str]:
    """Of what an adapter's export does not hold: the config, and a sample of each weight."""
    digests = {"weights": hashlib.sha256(), "LM head": hashlib.sha256()}
    parts = {n: "LM head" if n == "decoder.unembed" else "weights" for n in model.links}
    tensors = {(theirs, parts[n]) for n, link in model.links.items() for theirs in link.names}
    for theirs, part in sorted(tensors):
        digests[part].update(model.original_tensors[theirs].sample().tobytes())
    found = {part: digests[part].hexdigest() for part in sorted(set(parts.values()))}
    return found | {"config.json": _digest(model.base.folder, ["config.json"])}


def of_weights(trained: TrainedModel) -> str:
    """From a row of each weight in each layer. Four-bit kernels never train, and are left out."""
    if trained.checkpoint:
        return trained.checkpoint
    digest = hashlib.sha256()
    for name, param_spec in sorted(trained.model.param_specs.items()):
        if not name.endswith((".codes", ".scales")):
            index = [slice(0, size) for size in param_spec.shape]
            for axis in range(1 if len(index) > 2 else 0, len(index) - 1):
                index[axis] = slice(param_spec.shape[axis] // 2, param_spec.shape[axis] // 2 + 1)
            digest.update(trained.readers[name](tuple(index)).astype("float32").tobytes())
    return digest.hexdigest()[:16]


def of_tokenizer(tokenizer: Any) -> str:
    """From its tokens and its chat template, wherever its files lie."""
    parts = [tokenizer.get_vocab(), tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The parts that differ, in words. One that was not stored can't be compared."""
    return " and ".join(part for part, digest in now.items() if before.get(part, digest) != digest)


def check_adapter_base(model: ModelDefinition, named: bool) -> None:
    """A base that the user has `named` may be another on purpose, and gets only a warning."""
    adapter = model.initial.adapter
    if not adapter or model.initial.replaces_backbone or not (adapter.folder / NOTES_FILE).exists():
        return
    before = read_stamped(adapter.folder / NOTES_FILE).get("base")
    if before and (parts := changed(before, of_base(model))):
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
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        if path.name.endswith("config.json"):  # Saving one again reorders it, and stamps it.
            settings = {k: v for k, v in read_json(path).items() if k not in _WITHOUT_EFFECT}
            content = json.dumps(settings, sort_keys=True).encode()
        else:
            content = path.read_bytes()
        digest.update(path.name.encode() + content)
    return digest.hexdigest()
