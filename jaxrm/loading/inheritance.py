"""A run keeps the input format of its checkpoint, or of the model that it starts from.

The format is every field of `TokenizationSettings` but those in `_NOT_FORMAT`, and how a text ends,
as with a verdict's question. What the user has chosen comes first.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxrm import migrations
from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.checkpoints.opening import model_source, saved_settings
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.inputs import Inherited
from jaxrm.config.run import Config
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.settings import TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.initial import InitialWeights
from jaxrm.loading.opening import usual_reading
from jaxrm.objectives.registry import make_objective
from jaxrm.storage import files
from jaxrm.storage.paths import locate

_NOT_FORMAT = ("max_length", "max_document_length", "form", "keep_ending")
"""A run's own settings: its limits, which answer it learns, and what its objective needs."""
_FORMAT = [f.name for f in dataclasses.fields(TokenizationSettings) if f.name not in _NOT_FORMAT]
_QUESTION, _QUANTIZE = "model.verdict_prompt", "model.quantize"


class History(NamedTuple):
    """The settings and the progress with which a model has trained so far."""

    config: Config
    progress: Progress


def inherit(
    config: Config, saved: Checkpoint | History | None = None, base: ModelFolder | None = None
) -> tuple[Config, ModelFolder, Inherited]:
    """Return `config` with its paths and inherited values, its model, and what no field holds.

    A run that resumes from `saved` inherits from that, and not again from the model. `base` is
    the model's folder, if that is open already.
    """
    model = config.model
    named = dataclasses.replace(model, name=exported(model.name), adapter=exported(model.adapter))
    named = named.with_absolute_paths()
    base = base or ModelFolder(named.name)
    if saved:
        config, inherited = _from_checkpoint(config, saved)
    elif model.encoder:  # The LM stays frozen, and learns no format.
        inherited = Inherited()
    else:
        config, inherited = _from_model(config, InitialWeights(base, named))
    if config.data.holds_out and config.data.split_seed is None:
        config = config.override({"data.split_seed": 0})
    config = config.override({"model.name": named.name, "model.adapter": named.adapter})
    return dataclasses.replace(config, model=config.model.with_absolute_paths()), base, inherited


def exported(name: str, advice: str = "") -> str:
    """Return the export that a finished run stands for, or `name` if that is no run."""
    path = locate(name)
    if not name or not (files.exists(path / STATE_FILE) or RunFolder(path).is_a_run()):
        return name
    if isinstance(source := model_source(path), Checkpoint):
        raise UserError(
            f"{name} is a checkpoint, or a run without its export.{advice} To start from its "
            f"weights, run `jaxrm export {name} --output WEIGHTS`, and name WEIGHTS."
        )
    return str(source)


def _from_checkpoint(config: Config, saved: Checkpoint | History) -> tuple[Config, Inherited]:
    progress, before = saved.progress, saved.config.flatten()
    names = [*(f"data.{name}" for name in _FORMAT), _QUESTION, _QUANTIZE]
    values = {name: before[name] for name in names if name in before}
    now = config.flatten()
    chosen = {
        name for name in config.chosen(by_recipe=False) & values.keys() if now[name] != values[name]
    }
    if migrations.literal_prompt(now[_QUESTION]) == values[_QUESTION]:
        chosen.discard(_QUESTION)  # The same command resumes a run whose prompt named no columns.
    if config.data.split_seed is None:
        values["data.split_seed"] = before["data.split_seed"]
    settings = saved_settings(saved.config, progress)
    score_spec = ScoreSpec.from_json(progress.score or {})
    inherited = Inherited(_kept(settings, chosen), score_spec, progress.held_out, fixes_chats=True)
    return _with(config, values, chosen), inherited


def _from_model(config: Config, initial: InitialWeights) -> tuple[Config, Inherited]:
    settings, score_spec = usual_reading(initial)
    # A head was trained on its format, which a recipe for another model must not undo.
    chosen = config.chosen(by_recipe=initial.head is None)
    chosen |= {f"data.{name}" for name in _own_settings(config, initial, settings, score_spec)}
    kept = _kept(vars(settings), chosen) if _has_format(initial, score_spec) else {}
    values = {f"data.{name}": value for name, value in kept.items() if hasattr(config.data, name)}
    if config.model.tune != "all":  # An adapter has learnt to fit its base's rounding.
        values[_QUANTIZE] = initial.metadata.get("quantize", "none")
        chosen |= config.chosen(by_recipe=True) & {_QUANTIZE}
    if score_spec.question and make_objective(config.objective).reads_one_place:
        values[_QUESTION] = score_spec.question
        if _QUESTION in chosen and not config.model.verdict_prompt:
            score_spec = ScoreSpec()
    fixes_chats = "data.as_chat" in chosen or bool(kept and initial.head)
    return _with(config, values, chosen), Inherited(kept, score_spec, fixes_chats=fixes_chats)


def _own_settings(
    config: Config, initial: InitialWeights, settings: TokenizationSettings, score_spec: ScoreSpec
) -> set[str]:
    """Return the settings that this run decides for itself, though the model has them."""
    own = {"allow_omissions"}  # It was given for other data.
    if initial.head is None:  # A language model has learnt no place at which a score is read.
        own |= {"replies", "revision"}
    gives_verdicts = config.model.verdict_tokens or config.objective.name == "judge"
    if gives_verdicts and score_spec.ending != "reply_start":
        own |= {"truncate", "space_before_answer", "revision"}
    if settings.truncate == "drop" or "data.truncate" in config.chosen(by_recipe=True):
        own.add("truncate")  # It goes with the run's own limit.
    return own


def _has_format(initial: InitialWeights, score_spec: ScoreSpec) -> bool:
    """Return whether the model's trainer is known. A stock LM or classifier may be anyone's."""
    has_convention = score_spec.rates_steps or score_spec.ending == "eos"
    return bool(
        score_spec.tokens_known or has_convention or initial.base.remote_code or initial.head_file
    )


def _kept(settings: Mapping[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    names = [name for name in _FORMAT if name in settings and f"data.{name}" not in chosen]
    return {name: settings[name] for name in names if settings[name] or name != "date"}


def _with(config: Config, values: Mapping[str, Any], chosen: Collection[str]) -> Config:
    return config.override({name: value for name, value in values.items() if name not in chosen})
