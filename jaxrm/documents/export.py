"""Write and open the export of a document encoder, which has its weights and names its LM."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm import migrations
from jaxrm.data.score_spec import ScoreSpec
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
    """Write the trained weights, the encoder's config and tokenizer, and a model card."""
    model = trained.definition
    if form != "auto":
        raise UserError("A document encoder has only one export format. Leave --format out.")
    names = [name for name in model.param_specs if name.startswith("prefixes.")]
    config = dataclasses.replace(model.config, encoder="", warm_start="")
    metadata = trained.metadata(exact=dtype == FLOAT32) | {
        "documents": {"model": dataclasses.asdict(config), "lm": model.frozen_fingerprint()},
        "base": _lm_files(model),
    }
    with replacing(folder, metadata) as staging:
        write_tensors(
            staging / WEIGHTS_FILE, {name: Tensor.of(trained.read(name)) for name in names}, dtype
        )
        source = BertFolder(model.config.encoder).folder
        (staging / ENCODER_FOLDER).mkdir()
        shutil.copyfile(source / "config.json", staging / ENCODER_FOLDER / "config.json")
        copy_tokenizer(source, staging / ENCODER_FOLDER, pad=None)
        (staging / CARD_FILE).write_text(CARD, encoding="utf-8")


def _lm_files(model: ModelDefinition) -> dict[str, str]:
    """Return the fingerprints of the LM's config and tokenizer."""
    return {k: v for k, v in fingerprints.of_files(model).items() if k != "document encoder"}


def open_export(metadata: Mapping[str, Any], name: str, base: str | None) -> TrainedModel:
    """Open the export `name`, whose `jaxrm.json` holds `metadata`. `base` names a moved LM."""
    folder = fetch(name, [WEIGHTS_FILE, f"{ENCODER_FOLDER}/*"])
    saved = metadata["documents"]
    changes = {
        "name": base or saved["model"]["name"],
        "encoder": str(folder / ENCODER_FOLDER),
        "warm_start": str(folder / WEIGHTS_FILE),
    }
    config = ModelConfig(**saved["model"] | changes)
    try:
        lm = ModelFolder(config.name)
    except UserError as error:
        raise UserError(f"{error} If the LM of {name} has moved, name it with --base.") from None
    model = ModelDefinition(lm, config, outputs=None, logits=True, dtype=FLOAT32, training=False)
    if model.frozen_fingerprint() != saved["lm"]:
        raise UserError(f"{name} was trained for an LM with other weights than {lm.name}'s.")
    if parts := fingerprints.changed(metadata.get("base", {}), _lm_files(model)):
        raise UserError(f"{name} was trained for an LM with another {parts} than {lm.name}'s.")
    stored = {key: tensor.shape for key, tensor in open_safetensors(folder / WEIGHTS_FILE).items()}
    expected = {
        key: spec.shape for key, spec in model.param_specs.items() if key.startswith("prefixes.")
    }
    if wrong := sorted(dict(stored.items() ^ expected.items())):
        raise UserError(f"{folder / WEIGHTS_FILE}: {wrong[0]} is missing, unknown or misshapen.")
    settings = TokenizationSettings(**migrations.tokenization(metadata["encoder"]))
    tokenization = Tokenization(lm.tokenizer, settings, BertFolder(config.encoder).tokenizer)
    readers = model.initial_readers()
    step = metadata.get("step")
    score_spec = ScoreSpec(scale="log_probability", read_at="response")
    return TrainedModel(model, readers, tokenization, score_spec, metadata["objective"], step)
