"""Open a model for use: a hub id, an export, an adapter, a run, a checkpoint or a state dict."""

import dataclasses
from pathlib import Path
from typing import Literal

import numpy as np

from jaxrm.data.encoder import EncoderSettings, TextEncoder
from jaxrm.errors import UserError
from jaxrm.formats import read_stamped
from jaxrm.hf.documents_export import open_document_model
from jaxrm.hf.model import Model
from jaxrm.hf.origin import Origin
from jaxrm.hf.pretrained import Pretrained
from jaxrm.hf.trained import Trained
from jaxrm.models.config import ModelConfig
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import FLOAT32
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.registry import make_objective
from jaxrm.runtime import Hardware
from jaxrm.sharding import MeshShape
from jaxrm.training import fit, memory
from jaxrm.training.config import from_json
from jaxrm.training.run_folder import RunFolder
from jaxrm.training.trained import find_checkpoint, is_run_or_checkpoint, load_trained

DEFAULT_MAX_LENGTH = 4096
"""For a model that was trained elsewhere, unless its context is shorter."""

Quantize = Literal["none", "nf4"] | None


def open_trained(
    name: str | Path,
    max_length: int | None = None,
    *,
    base: str | None = None,
    quantize: Quantize = None,
) -> Trained:
    """Its readers have not read anything yet.

    `base` is the model that a state dict belongs to, or where an adapter's base is now.
    `quantize` overrides how the backbone was held in training.
    """
    path, run = Path(name), RunFolder(name)
    finished = (
        run.summary.exists() and run.export.exists() and read_stamped(run.summary)["finished"]
    )
    if path.is_file():
        if not base:
            raise UserError(
                f"{path} is a file. If it is a state dict, name the model that has its config and "
                "tokenizer, with --base."
            )
        trained = _open_pretrained(Pretrained(base), quantize, state_dict=str(path))
    elif finished or not is_run_or_checkpoint(path):
        source = str(run.export if finished else name)
        trained = open_document_model(source, base) or _open_pretrained(
            Pretrained(source, base), quantize
        )
    elif base or quantize:
        raise UserError(f"--base and --quantize don't apply to a checkpoint. Export {path} first.")
    else:
        trained = load_trained(find_checkpoint(path))
    if max_length is None:
        return trained
    if max_length < 2:
        raise UserError(f"The maximum length must be at least 2, not {max_length}.")
    settings = dataclasses.replace(trained.encoder.settings, max_length=max_length)
    tokenizer, of_documents = trained.encoder.tokenizer, trained.encoder.document_tokenizer
    return dataclasses.replace(trained, encoder=TextEncoder(tokenizer, settings, of_documents))


def scoring_mesh(model: Model, devices: int, hardware: Hardware, dtype: np.dtype) -> MeshShape:
    """Whole replicas if the model fits a device, so that no weight moves; else the least `fsdp`."""
    meshes, tokens = MeshShape.spreading(devices), fit.most_tokens(model, hardware)
    usable, execution = hardware.memory * memory.USABLE, Execution(dtype)
    roomy = (m for m in meshes if memory.scoring_bytes(model, m, execution, tokens) <= usable)
    return next(roomy, meshes[-1])


def _open_pretrained(base: Pretrained, quantize: Quantize, state_dict: str = "") -> Trained:
    notes = {} if state_dict else base.notes
    quantize = quantize or base.notes.get("quantize", "none")
    config = ModelConfig(base.name, tune="head", quantize=quantize, warm_start=state_dict)
    origin = Origin(base, config)
    head = origin.head
    names = tuple(notes.get("labels", head.labels)) if head else ()
    default = {"max_length": min(base.spec.context, DEFAULT_MAX_LENGTH)}
    added = origin.head_file.layout.encoder if origin.head_file else {}
    settings = from_json(EncoderSettings, notes.get("encoder", {**default, **added}))
    model = Model(
        base,
        config,
        outputs=len(names) if head else None,
        logits=head is None,
        dtype=FLOAT32,
        training=False,
        origin=origin,
    )
    objective = notes.get("objective", {})
    per_token = head is not None and head.per_token
    if objective:
        per_token = make_objective(from_json(ObjectiveConfig, objective)).per_token
    encoder = TextEncoder(base.tokenizer, settings)
    return Trained(model, model.initial_readers(), encoder, objective, names, per_token)
