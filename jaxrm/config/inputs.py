"""From a config to the model and the tokenized data that it names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrm.config.run import A_FUNCTION, IN_MEMORY, Config
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.forms import with_line_breaks
from jaxrm.data.held_out import HeldOut
from jaxrm.data.prepare import Splits, load_splits
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.extension import extension_of
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.tokenizer import joins_space
from jaxrm.objectives.base import Objective
from jaxrm.objectives.registry import make_objective

_ENDINGS_OF_MODELS = ("reply_start", "before_pad", "eos")
"""The endings that a model brings with it. Any other is its objective's."""


@dataclasses.dataclass(frozen=True)
class Inherited:
    """What a run keeps of its checkpoint, or of the model that it starts from, beside a config."""

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Fields of `TokenizationSettings`."""
    score_spec: ScoreSpec = dataclasses.field(default_factory=ScoreSpec)
    """It says how a text ends."""
    held_out: HeldOut = dataclasses.field(default_factory=dict)
    fixes_chats: bool = False
    """Whether `as_chat` is settled. If not, training data that is all chats turns it on."""


_NOTHING = Inherited()


def reads_one_place(config: Config) -> bool:
    """Return whether the objective reads a head once for each text, as a verdict needs."""
    score_spec = make_objective(config.objective).score_spec(("score",))
    return score_spec.read_at == "end" and not config.objective.per_token


def objective_of(config: Config, inherited: Inherited = _NOTHING) -> Objective:
    """Return the objective, with the ending or the verdict's question that the model is read at."""
    objective, model = make_objective(config.objective), config.model
    if inherited.score_spec.ending in _ENDINGS_OF_MODELS and reads_one_place(config):
        shared = vars(objective.mode).keys() & vars(inherited.score_spec).keys() - {"read_at"}
        kept = {name: getattr(inherited.score_spec, name) for name in shared}
        objective.mode = dataclasses.replace(objective.mode, **kept)
    if not (model.verdict_tokens or model.verdict_prompt):
        return objective
    if not reads_one_place(config):
        raise UserError(
            "A verdict is one score for a whole text, and this objective reads many tokens. Choose "
            "--objective.name binary, regression, bradley_terry or plackett_luce."
        )
    question = with_line_breaks(model.verdict_prompt)
    objective.mode = dataclasses.replace(
        objective.mode, ending="reply_start", question=question, pad_id=None
    )
    return objective


def make_tokenization(
    config: Config, base: ModelFolder, inherited: Inherited = _NOTHING
) -> Tokenization:
    objective = objective_of(config, inherited)
    settings = TokenizationSettings.from_config(config.data, objective.mode.ending == "reply_start")
    settings = dataclasses.replace(settings, **inherited.settings)
    if config.model.verdict_tokens and "space_before_answer" not in inherited.settings:
        is_apart = not joins_space(base.tokenizer, config.model.verdict_tokens)
        settings = dataclasses.replace(settings, space_before_answer=is_apart)
    if objective.reference:
        settings = dataclasses.replace(settings, keep_ending=False)
    extension = extension_of(config.model, base.spec)
    side = extension.tokenizer(settings.max_document_length) if extension else None
    return Tokenization(base.tokenizer, settings, side, objective.mode)


def load_data(
    config: Config, base: ModelFolder | None = None, inherited: Inherited = _NOTHING
) -> tuple[Tokenization, Splits]:
    for name, value in config.flatten().items():
        if isinstance(value, str) and value in (IN_MEMORY, A_FUNCTION):
            flag = f", or name a file with --{name}" * (value == IN_MEMORY)
            raise UserError(
                f"In the run that wrote this config, {name} came from Python. Override it from "
                f"Python again{flag}."
            )
    word, known = config.data.terminator, ("none", "eos", inherited.settings.get("terminator"))
    if word not in known and word.lower() in ("none", "eos", "false", "null"):
        raise UserError(
            f"--data.terminator {word} would put that very word after each text. The special "
            "values are spelt none and eos."
        )
    tokenization = make_tokenization(config, base or ModelFolder(config.model.name), inherited)
    kinds, seed = make_objective(config.objective).kinds, config.train.seed
    splits = load_splits(
        config.data,
        tokenization,
        kinds=kinds,
        seed=seed,
        held=inherited.held_out,
        fixes_chats=inherited.fixes_chats,
    )
    return splits.tokenization, splits


def name_outputs(
    objective: Objective, label_names: tuple[str, ...], base: ModelFolder
) -> tuple[str, ...]:
    labels = base.config.id2label if base.task != "causal" else {}
    return objective.output_names(label_names, tuple(str(labels[i]) for i in sorted(labels)))


def with_spaced_verdict(config: Config, train: ExampleSet) -> Config:
    """Return `config` with a space before the verdict's words, if most answers would have one."""
    spaced = sum(summary.spaced_answers for summary in train.summaries)
    if 2 * spaced <= sum(summary.records for summary in train.summaries):
        return config
    words = tuple(f" {word.lstrip(' ')}" for word in config.model.verdict_tokens)
    return dataclasses.replace(
        config, model=dataclasses.replace(config.model, verdict_tokens=words)
    )


def make_model(
    config: Config,
    base: ModelFolder,
    objective: Objective,
    output_names: tuple[str, ...],
    dtype: np.dtype,
    tp: int = 1,
) -> ModelDefinition:
    outputs = len(output_names) if objective.uses_head else None
    logits = objective.uses_logits
    return ModelDefinition(base, config.model, outputs=outputs, logits=logits, dtype=dtype, tp=tp)
