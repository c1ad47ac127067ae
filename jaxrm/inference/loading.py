"""Open a model for use: a hub id, an export, an adapter, a run, a checkpoint or a state dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.checkpoints.opening import load_trained, model_source
from jaxrm.config.run import from_json
from jaxrm.data.account import ScoreAccount
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.extension import open_extension
from jaxrm.hf.fingerprints import check_adapter_base
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.initial import InitialWeights
from jaxrm.hf.trained import TrainedModel
from jaxrm.inference.options import Quantize
from jaxrm.models.config import ModelConfig
from jaxrm.nn.weight import FLOAT32
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.registry import account_of_old_file
from jaxrm.storage import files
from jaxrm.storage.paths import locate

DEFAULT_MAX_LENGTH = 4096
"""For a model that was trained elsewhere, unless its context is shorter."""


def open_trained(
    name: str | Path, *, base: str | None = None, quantize: Quantize | None = None
) -> TrainedModel:
    """Its readers have not read anything yet.

    `base` is the model that a state dict belongs to, or where an adapter's base is now.
    `quantize` overrides how the backbone was held in training.
    """
    path = locate(name)
    if files.is_file(path):
        if not base:
            raise UserError(
                f"{path} is a file. If it is a state dict, name the model that has its config and "
                "tokenizer, with --base."
            )
        return _open_pretrained(ModelFolder(base), quantize, state_dict=str(path))
    source = model_source(path)
    if isinstance(source, Checkpoint):
        if base or quantize:
            raise UserError(
                f"--base and --quantize don't apply to a checkpoint. Export {path} first."
            )
        return load_trained(source)
    folder = str(name if source == path else source)
    trained = open_extension(folder, base) or _open_pretrained(ModelFolder(folder, base), quantize)
    check_adapter_base(trained.model, named=bool(base))
    return trained


def _open_pretrained(
    base: ModelFolder, quantize: Quantize | None, state_dict: str = ""
) -> TrainedModel:
    notes = {} if state_dict else base.notes
    quantize = quantize or base.notes.get("quantize", "none")
    config = ModelConfig(base.name, tune="head", quantize=quantize, warm_start=state_dict)
    initial = InitialWeights(base, config)
    head = initial.head
    default = {"max_length": min(base.spec.context, DEFAULT_MAX_LENGTH)}
    added: Mapping[str, Any] = {}
    if initial.head_file:
        added = initial.head_file.convention.tokenization
    published = None if state_dict else base.published
    if published:
        added = published.tokenization(base.tokenizer)
    saved = {"replies": "templated"} | notes["encoder"] if "encoder" in notes else None
    settings = from_json(TokenizationSettings, saved or {**default, **added})
    model = ModelDefinition(
        base,
        config,
        outputs=len(head.labels) if head else None,
        logits=head is None,
        dtype=FLOAT32,
        training=False,
        initial=initial,
    )
    tokenization, account = Tokenization(base.tokenizer, settings), _account(initial, notes)
    objective, step = notes.get("objective", {}), notes.get("step")
    return TrainedModel(model, model.initial_readers(), tokenization, account, objective, step)


def _account(initial: InitialWeights, notes: Mapping[str, Any]) -> ScoreAccount:
    """As it was saved, or as the objective of an older export gives it, or as the files tell."""
    if "score" in notes:
        return ScoreAccount.from_json(notes["score"])
    head = initial.head
    if head is None:
        own = ScoreAccount(scale="log_probability", read_at="response", tokens_known=False)
    else:
        own = head.account(tuple(notes.get("labels", head.labels)))
    if notes.get("objective"):
        return account_of_old_file(from_json(ObjectiveConfig, notes["objective"]), own.outputs)
    published = None if initial.head_file else initial.base.published
    return ScoreAccount.of_steps(own.outputs) if published and published.rates_steps else own
