"""Describe data as the model will see it, without loading weights."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.config.inputs import load_data, make_tokenization
from jaxrm.config.recipes import load_config
from jaxrm.config.run import Config
from jaxrm.data.example import Example, Ints, Text
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import Order
from jaxrm.data.prepare import Splits, load_splits
from jaxrm.data.statistics import Survey, sharing
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, branches_of, with_questions
from jaxrm.loading.inheritance import inherit
from jaxrm.loading.options import AnyRecords
from jaxrm.objectives.base import Objective
from jaxrm.objectives.registry import make_objective


def inspect(
    records: AnyRecords | None = None,
    *,
    model: str | Path | None = None,
    config: Config | str | Path | None = None,
    objective: Objective | str | None = None,
    layout: Any = None,
    columns: str | None = None,
    max_length: int | None = None,
    show: int = 2,
) -> dict[str, Any]:
    """Return what `jaxrm inspect --json` prints: the data's statistics, and some of its tokens.

    Args:
        records: A file or a hub data set by its name, or the records themselves. They take the
            place of all the data of `config`.
        model: The model whose tokenizer is used. By default it is that of `config`.
        config: A config, a config file or a recipe, for any other setting.
        objective: The loss whose reading of the data is shown. By default it is that of `config`,
            and without either, the records' own labels are shown.
        layout: How to read a record: a layout's name, or a `Layout`. By default its columns tell.
        columns: Your names for the layout's columns, as in "chosen=good,rejected=bad".
        max_length: The most tokens in one text.
        show: How many examples to spell out, token by token.
    """
    has_objective = config is not None or objective is not None
    if not isinstance(config, Config):
        config = load_config(config) if config else Config()
    changes = {
        "model.name": model,
        "objective.name": objective,
        "data.layout": layout,
        "data.columns": columns,
        "data.max_length": max_length,
    }
    if records is not None:
        changes |= {"data.train": records, "data.valid": "", "data.test": ""}
    config = config.override({name: value for name, value in changes.items() if value is not None})
    return inspect_config(config, has_objective, show)


def inspect_config(config: Config, has_objective: bool, show: int) -> dict[str, Any]:
    """Describe the data of `config`, as its objective reads it if the user has chosen one."""
    splits = _load(config, has_objective)
    objective = make_objective(config.objective).for_data(splits.train) if has_objective else None
    return _report(config, splits, objective, show)


def _load(config: Config, has_objective: bool) -> Splits:
    if not config.model.name:
        raise UserError("Name the model whose tokenizer to use: --model.name, or a --config.")
    config, base, inherited = inherit(config)
    if has_objective:
        return load_data(config, base, inherited)[1]
    tokenization = make_tokenization(config, base, inherited)
    tokenizer = tokenization.document_tokenizer or tokenization.tokenizer  # For any documents.
    mode = dataclasses.replace(tokenization.mode, is_judge=True)  # For any questions.
    tokenization = Tokenization(tokenization.tokenizer, tokenization.settings, tokenizer, mode)
    return load_splits(config.data, tokenization, kinds=(), seed=config.train.seed)


def _report(
    config: Config, splits: Splits, objective: Objective | None, show: int
) -> dict[str, Any]:
    train, survey = splits.train, Survey(splits.train)
    sets = {"train": survey.report()}
    for name, examples in (splits.valid | ({"test": splits.test} if splits.test else {})).items():
        held_out = Survey(examples)
        sets[name] = held_out.report() | held_out.overlap(survey)
    order = Order(
        train,
        batch_size=config.train.batch_size,
        seed=config.train.seed,
        share_prefixes=config.data.share_prefixes,
        max_group=config.data.max_group,
    )
    shown, tokenizer = range(min(show, len(train))), splits.tokenization.tokenizer
    return {
        "sets": sets,
        "sharing": sharing(train, order) if config.data.share_prefixes else None,
        "examples": [_token_by_token(train[i], train, objective, tokenizer) for i in shown],
    }


def _token_by_token(
    example: Example, examples: ExampleSet, objective: Objective | None, tokenizer: Any
) -> dict[str, Any]:
    """Return each token, with what the objective reads there, or else the record's labels."""
    branches = tuple(branch.text for _, branch in branches_of(example)[len(example.texts) :])
    item = (
        objective.checked_readouts(example) if objective else Readouts(example, branches=branches)
    )
    item = with_questions(item)
    texts = []
    for number, text in enumerate(item.texts):
        readouts = _labels(text, examples) if number < len(item.example.texts) else []
        trained = item.predict[number] if item.predict else ()
        if item.options and (objective or example.texts[0].has_question_branches):
            readouts = _option_labels(text, item.options[number], tokenizer)
        elif objective:
            reads = item.reads[number] if item.reads and objective.uses_head else np.zeros(0, int)
            readouts = [readout for readout in readouts if readout["position"] in reads]
            if len(reads) > len(readouts):  # The head is read at each token.
                trained = reads
                readouts += _values(item, number, {readout["position"] for readout in readouts})
        texts.append(
            {
                "ids": text.ids.tolist(),
                "tokens": [tokenizer.decode([token]) for token in text.ids.tolist()],
                "response_start": text.response_start,
                "readouts": readouts,
                "trained": _runs(trained),
            }
        )
    return {"record": example.record + 1, "tokens_cut": example.tokens_cut, "texts": texts}


def _option_labels(text: Text, options: Ints, tokenizer: Any) -> list[dict[str, Any]]:
    """Return the token of each of a question's options, with the probability that it should get."""
    targets = text.labels.tolist() or [None] * len(options)
    return [
        {"position": len(text.ids) - 1, "name": tokenizer.decode([token]), "target": target}
        for token, target in zip(options.tolist(), targets, strict=True)
    ]


def _labels(text: Text, examples: ExampleSet) -> list[dict[str, Any]]:
    last, steps = len(text.ids) - 1, text.step_ends.tolist()
    found = list(zip(steps, itertools.repeat("step"), text.step_labels, text.step_labels_known))
    if not steps:
        turns = [t for t in text.turns if t.stop and not len(t.own) and not np.isnan(t.label)]
        found += [(turn.stop - 1, "turn", turn.label, True) for turn in turns]
    if examples.kind == "preference":
        found.append((last, "rank", text.rank, True))
    if not (steps and text.turns):
        found += zip(itertools.repeat(last), examples.label_names, text.labels, text.labels_known)
    return [
        {"position": position, "name": name, "target": np.asarray(label).item() if known else None}
        for position, name, label, known in found
    ]


def _values(item: Readouts, text: int, marked: set[int]) -> list[dict[str, Any]]:
    """Return the target at the end of each run of reads, where each read is a term of its own."""
    if not (item.reads and item.terms) or item.terms.reads.shape[1] > 1:
        return []
    targets = item.terms.targets[sum(map(item.read, range(text))) :, 0].tolist()
    by_position = dict(zip(item.reads[text].tolist(), targets, strict=False))
    ends = (stop - 1 for _, stop in _runs(item.reads[text]) if stop - 1 not in marked)
    return [{"position": end, "name": "value", "target": by_position[end]} for end in ends]


def _runs(positions: Any) -> list[list[int]]:
    """Return the start and the stop of each run of neighbours."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)]
