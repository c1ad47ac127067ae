"""Open a model for use: a hub id, an export, an adapter, a run, a checkpoint or a state dict."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrm import migrations
from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.checkpoints.opening import load_trained, model_source
from jaxrm.data.config import REVISION
from jaxrm.data.forms import with_line_breaks
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.labels import needs_own_space
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.extension import open_extension
from jaxrm.hf.fingerprints import check_adapter_base
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.initial import InitialWeights
from jaxrm.hf.reading.remote_code import trl_step_settings
from jaxrm.hf.trained import TrainedModel
from jaxrm.loading.options import Quantize
from jaxrm.models.config import ModelConfig
from jaxrm.nn.weight import FLOAT32
from jaxrm.objectives.stored import score_spec_of_old_file
from jaxrm.sections import from_json
from jaxrm.storage import files
from jaxrm.storage.paths import locate, with_home

DEFAULT_MAX_LENGTH = 4096
"""The limit for serving or sampling with a model from elsewhere, unless its context is shorter."""


def open_trained(
    name: str | Path, *, base: str | Path | None = None, quantize: Quantize | None = None
) -> TrainedModel:
    """Open a model, without reading any of its weights yet.

    `base` is the model that a state dict belongs to, or where an adapter's base is now.
    `quantize` overrides how the backbone was held in training.
    """
    name = with_home(name)
    base = with_home(base) if base else None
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
    check_adapter_base(trained.definition, named=bool(base))
    return trained


def _open_pretrained(
    base: ModelFolder, quantize: Quantize | None, state_dict: str = ""
) -> TrainedModel:
    notes = {} if state_dict else base.metadata
    held = from_json(ModelConfig, {"quantize": base.metadata.get("quantize", "none")})
    quantize = quantize or held.quantize
    config = ModelConfig(base.name, tune="head", quantize=quantize, warm_start=state_dict)
    initial = InitialWeights(base, config)
    head = initial.head
    usual = _usual_score_spec(initial, tuple(notes.get("labels", head.labels)) if head else ())
    settings = _settings(initial, usual, notes)
    model = ModelDefinition(
        base,
        config,
        outputs=len(head.labels) if head else None,
        logits=head is None,
        dtype=FLOAT32,
        training=False,
        initial=initial,
    )
    tokenization, score_spec = Tokenization(base.tokenizer, settings), _score_spec(usual, notes)
    objective, step = notes.get("objective", {}), notes.get("step")
    return TrainedModel(model, model.initial_readers(), tokenization, score_spec, objective, step)


def usual_reading(initial: InitialWeights) -> tuple[TokenizationSettings, ScoreSpec]:
    """Return how `score` would read the model that a run starts from."""
    usual = _usual_score_spec(initial, initial.head.labels if initial.head else ())
    return _settings(initial, usual, initial.metadata), _score_spec(usual, initial.metadata)


def _settings(
    initial: InitialWeights, usual: ScoreSpec, notes: Mapping[str, Any]
) -> TokenizationSettings:
    default = {"max_length": min(initial.base.spec.context, DEFAULT_MAX_LENGTH)}
    added = _usual_settings(initial, usual)
    saved = migrations.tokenization(notes["encoder"]) if "encoder" in notes else None
    return from_json(TokenizationSettings, saved or {**default, **added})


def _score_spec(usual: ScoreSpec, notes: Mapping[str, Any]) -> ScoreSpec:
    if "score" in notes:
        return ScoreSpec.from_json(notes["score"])
    if notes.get("objective"):
        return score_spec_of_old_file(notes["objective"], usual.outputs)
    # An older export of a model from elsewhere got a pad that ends no text.
    return dataclasses.replace(usual, ending="whole", pad_id=None) if notes else usual


def _usual_score_spec(initial: InitialWeights, outputs: tuple[str, ...]) -> ScoreSpec:
    """Return the spec that the trainers which write such files give their scores."""
    base, head = initial.base, initial.head
    if head is None:
        return ScoreSpec(scale="log_probability", read_at="response", tokens_known=False)
    if base.remote_code and not initial.head_file:
        return base.remote_code.score_spec(outputs)
    score_spec = head.score_spec(outputs)
    if score_spec.per_token or not head.names["head.kernel"].endswith("score.weight"):
        return score_spec
    # TRL sets the config's pad to the tokenizer's, and saves only the latter with an adapter.
    pad_id = base.config.pad_token_id
    if base.tokenizer_folder != base.folder and base.tokenizer.pad_token_id is not None:
        pad_id = base.tokenizer.pad_token_id
    if pad_id not in range(len(base.tokenizer)):
        return score_spec
    return dataclasses.replace(score_spec, ending="before_pad", pad_id=pad_id)


def _usual_settings(initial: InitialWeights, score_spec: ScoreSpec) -> Mapping[str, Any]:
    """Return the settings for what those trainers add to a text."""
    base = initial.base
    if initial.head_file:
        return initial.head_file.format.tokenization
    if base.remote_code:
        return base.remote_code.tokenization(base.tokenizer)
    return trl_step_settings(base.tokenizer) if score_spec.rates_steps else {}


def as_judge(
    trained: TrainedModel, words: Sequence[str] | None, question: str | None, pairwise: bool
) -> TrainedModel:
    """Return a causal LM as a judge with these words and this question, where they are given.

    A classifier that has trained on a verdict may only get another question.
    """
    before, model = trained.score_spec, trained.definition
    asked = before.question if question is None else with_line_breaks(question)
    if not model.can_judge:
        if words or pairwise or before.ending != "reply_start":
            flag = "--verdict-tokens" if words else "--pairwise" if pairwise else "--verdict-prompt"
            raise UserError(f"{flag} is for a causal LM, and {model.base.name} has a head.")
        return dataclasses.replace(trained, score_spec=dataclasses.replace(before, question=asked))
    if pairwise and question is None:
        asked = ""  # A trained verdict's question is about one response.
    tokenization, words = trained.tokenization, tuple(words or before.words)
    if not before.is_judge:
        tokenization = tokenization.but(truncate="middle", revision=REVISION)
    is_apart = needs_own_space(tokenization.tokenizer, words, "--verdict-tokens")
    score_spec = ScoreSpec.of_judge(
        words, asked, tokens_known=before.tokens_known, temperature=before.temperature
    )
    return dataclasses.replace(
        trained, tokenization=tokenization.but(space_before_answer=is_apart), score_spec=score_spec
    )
