"""The export of a document encoder: all that trained, and the name of the LM that it serves."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.settings import WHEN_NOT_SAVED
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.documents.bert_files import BertFolder
from jaxrm.errors import UserError
from jaxrm.hf import fingerprints
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.reading.tensors import Tensor, open_safetensors
from jaxrm.hf.tokenizer import copy_tokenizer
from jaxrm.hf.trained import TrainedModel
from jaxrm.hf.writing.replacing import CARD_FILE, replacing
from jaxrm.hf.writing.shards import write_tensors
from jaxrm.models.config import ModelConfig
from jaxrm.nn.weight import FLOAT32

WEIGHTS_FILE = "documents.safetensors"
ENCODER_FOLDER = "encoder"
CARD = """# A document encoder for a frozen language model

Trained with jaxrm. It turns a passage into vectors that the language model attends to. That model
is named in `jaxrm.json` and is not included; if it has moved, pass `--base`.

```sh
echo '{"question": "Who wrote it?", "document": "..."}' | jaxrm generate THIS_FOLDER -
```
"""


def write_export(trained: TrainedModel, folder: Path, dtype: np.dtype, form: str) -> None:
    model = trained.model
    if form != "auto":
        raise UserError("A document encoder has one form of export. Leave --format out.")
    names = [name for name in model.param_specs if name.startswith("prefixes.")]
    config = dataclasses.replace(model.config, encoder="", warm_start="")
    notes = trained.notes(exact=dtype == FLOAT32) | {
        "documents": {"model": dataclasses.asdict(config), "lm": model.frozen_fingerprint()},
        "base": _lm_files(model),
    }
    with replacing(folder, notes) as draft:
        write_tensors(draft / WEIGHTS_FILE, {n: Tensor.of(trained.read(n)) for n in names}, dtype)
        source = BertFolder(model.config.encoder).folder
        (draft / ENCODER_FOLDER).mkdir()
        shutil.copyfile(source / "config.json", draft / ENCODER_FOLDER / "config.json")
        copy_tokenizer(source, draft / ENCODER_FOLDER, pad=None)
        (draft / CARD_FILE).write_text(CARD, encoding="utf-8")


def _lm_files(model: ModelDefinition) -> dict[str, str]:
    return {k: v for k, v in fingerprints.of_files(model).items() if k != "document encoder"}


def open_export(notes: Mapping[str, Any], name: str, base: str | None) -> TrainedModel:
    """`base` is where its LM is now."""
    folder, saved = fetch(name, [WEIGHTS_FILE, f"{ENCODER_FOLDER}/*"]), notes["documents"]
    changes = {"name": base or saved["model"]["name"], "encoder": str(folder / ENCODER_FOLDER)}
    config = ModelConfig(**saved["model"] | changes | {"warm_start": str(folder / WEIGHTS_FILE)})
    try:
        lm = ModelFolder(config.name)
    except UserError as error:
        raise UserError(f"{error} If the LM of {name} has moved, name it with --base.") from None
    model = ModelDefinition(lm, config, outputs=None, logits=True, dtype=FLOAT32, training=False)
    if model.frozen_fingerprint() != saved["lm"]:
        raise UserError(f"{name} was trained for an LM with other weights than {lm.name}'s.")
    if parts := fingerprints.changed(notes.get("base", {}), _lm_files(model)):
        raise UserError(f"{name} was trained for an LM with another {parts} than {lm.name}'s.")
    found = {n: tensor.shape for n, tensor in open_safetensors(folder / WEIGHTS_FILE).items()}
    wanted = {
        n: param_spec.shape
        for n, param_spec in model.param_specs.items()
        if n.startswith("prefixes.")
    }
    if wrong := sorted(dict(found.items() ^ wanted.items())):
        raise UserError(f"{folder / WEIGHTS_FILE}: {wrong[0]} is missing, unknown or misshapen.")
    settings = TokenizationSettings(**WHEN_NOT_SAVED | notes["encoder"])
    tokenization = Tokenization(lm.tokenizer, settings, BertFolder(config.encoder).tokenizer)
    readers, step = model.initial_readers(), notes.get("step")
    score_spec = ScoreSpec(scale="log_probability", read_at="response")
    return TrainedModel(model, readers, tokenization, score_spec, notes["objective"], step)
