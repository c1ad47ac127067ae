"""Build the objective, the model's definition and the tokenized data that a config names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrm import user_code
from jaxrm.config.run import A_FUNCTION, IN_MEMORY, Config
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.forms import with_line_breaks
from jaxrm.data.held_out import HeldOut
from jaxrm.data.prepare import Splits, load_splits
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.labels import needs_own_space
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.extension import extension_of
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.models.config import ModelConfig
from jaxrm.objectives.base import Objective
from jaxrm.objectives.registry import make_objective

_ENDINGS_OF_MODELS = ("reply_start", "before_pad", "eos")
"""The endings that a model brings with it. Any other is its objective's."""


@dataclasses.dataclass(frozen=True)
class Inherited:
    """The input format that a run keeps from its checkpoint or its model, beside its config."""

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Some fields of `TokenizationSettings`."""
    score_spec: ScoreSpec = dataclasses.field(default_factory=ScoreSpec)
    """The model's own, which says how a text ends."""
    held_out: HeldOut = dataclasses.field(default_factory=dict)
    fixes_chats: bool = False
    """Whether `as_chat` is settled. If not, training data that is all chats turns it on."""


_NOTHING = Inherited()


def objective_of(config: Config, inherited: Inherited = _NOTHING) -> Objective:
    """Return the objective, with the ending or the verdict's question that the model is read at."""
    return at_models_ending(make_objective(config.objective), config.model, inherited)


def at_models_ending(objective: Objective, model: ModelConfig, inherited: Inherited) -> Objective:
    """Have `objective` end its texts as the model expects, and return it."""
    if inherited.score_spec.ending in _ENDINGS_OF_MODELS and objective.reads_one_place:
        kept = {
            name: getattr(inherited.score_spec, name) for name in ("ending", "pad_id", "question")
        }
        objective.mode = dataclasses.replace(objective.mode, **kept)
    if objective.mode.is_judge:
        words = model.verdict_tokens or inherited.score_spec.words
        objective.mode = dataclasses.replace(objective.mode, words=words)
    elif not (model.verdict_tokens or model.verdict_prompt):
        return objective
    if not objective.reads_one_place:
        raise UserError(
            "A verdict is one score for a whole text, and this objective reads many tokens. Choose "
            "--objective.name judge, binary, regression, bradley_terry or plackett_luce."
        )
    question = with_line_breaks(model.verdict_prompt)
    objective.mode = dataclasses.replace(
        objective.mode, ending="reply_start", question=question, pad_id=None
    )
    return objective


def make_tokenization(
    config: Config,
    base: ModelFolder,
    inherited: Inherited = _NOTHING,
    objective: Objective | None = None,
) -> Tokenization:
    """Return how texts become tokens for `objective`, which by default is that of `config`."""
    objective = objective or objective_of(config, inherited)
    settings = TokenizationSettings.from_config(config.data, objective.mode.ending == "reply_start")
    settings = dataclasses.replace(settings, **inherited.settings)
    words = config.model.verdict_tokens or objective.mode.words
    if (words or objective.mode.is_judge) and "space_before_answer" not in inherited.settings:
        is_apart = needs_own_space(base.tokenizer, words, "--model.verdict_tokens")
        settings = dataclasses.replace(settings, space_before_answer=is_apart)
    if objective.reference:
        settings = dataclasses.replace(settings, keep_ending=False)
    extension = extension_of(config.model, base.spec)
    side = extension.tokenizer(settings.max_document_length) if extension else None
    return Tokenization(base.tokenizer, settings, side, objective.mode)


def load_data(
    config: Config, base: ModelFolder | None = None, inherited: Inherited = _NOTHING
) -> tuple[Tokenization, Splits]:
    """Read and tokenize all the data that `config` names."""
    for name, value in config.flatten().items():
        is_code = name in ("objective.name", "data.layout") and user_code.is_missing(value)
        if is_code or (isinstance(value, str) and value in (IN_MEMORY, A_FUNCTION)):
            flag = f", or name a file with --{name}" if value != A_FUNCTION else ""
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
    """Return the names of the head's outputs, for data with these labels."""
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
    """Return the definition of the model with the heads that `objective` needs."""
    outputs = len(output_names) if objective.uses_head else None
    logits = objective.uses_logits
    return ModelDefinition(base, config.model, outputs=outputs, logits=logits, dtype=dtype, tp=tp)


def refuse_conflicts(config: Config, objective: Objective, base: ModelFolder) -> None:
    """Raise `UserError` if the objective does not go with the model or with the data's settings."""
    if bool(config.model.encoder) != ("document" in objective.kinds):
        raise UserError("--model.encoder and --objective.name answer go together: set both.")
    if config.objective.response_only and config.data.join_blocks:
        raise UserError(
            "--objective.response_only needs whole texts, and joined blocks have no response. "
            "Add --data.join_blocks false."
        )
    if objective.uses_logits and base.task != "causal" and not base.spec.tied:
        advice = ", or set --objective.lm_weight 0" if objective.uses_head else ""
        raise UserError(
            f"{base.name} is a classifier, without the LM head that the objective "
            f"{objective.title} needs. Start from a causal LM{advice}."
        )
