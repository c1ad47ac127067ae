"""`jaxrm inspect`"""

import argparse
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.console import plain
from jaxrm.config.inputs import load_data, make_tokenization
from jaxrm.config.run import Config
from jaxrm.data.example import Example, Text
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import Order
from jaxrm.data.prepare import Splits, load_splits
from jaxrm.data.statistics import Survey, sharing
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, branches_of
from jaxrm.objectives.base import Objective
from jaxrm.objectives.registry import make_objective
from jaxrm.training.inheritance import inherit

_BAR_WIDTH = 40
_TOKENS_AT_EACH_END = 60
_LISTED_SKIPS = 5
_REPEATS = {
    "duplicates": "duplicates",
    "contradictions": "same texts, other labels",
    "texts_in_train": "texts also in train",
    "prompts_in_train": "prompt also in train",
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "jaxrm inspect",
        usage="%(prog)s [FILE] [--config FILE_OR_RECIPE] [--model.name MODEL] [options]",
        description="Show data as the model will see it, without loading weights.",
        epilog="FILE takes the place of a config's data. Every flag of `jaxrm train` works too.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--show", type=int, default=2, metavar="N", help="examples to spell out")
    options, rest = parser.parse_known_args(argv)
    if rest and not rest[0].startswith("--"):
        rest = [f"--data.train={rest[0]}", "--data.valid", "", "--data.test", "", *rest[1:]]
    config = parse_config(rest, parser.prog)
    has_objective = any(flag.startswith(("--config", "--objective.name")) for flag in rest)
    splits = _load(config, has_objective)
    objective = make_objective(config.objective).for_data(splits.train) if has_objective else None
    report = _report(config, splits, objective, options.show)
    shown = json.dumps(report) if options.json else plain("\n".join(_lines(report)))
    encoding = sys.stdout.encoding or "utf-8"  # On Windows, a pipe can't take every character.
    print(shown.encode(encoding, "backslashreplace").decode(encoding))


def _load(config: Config, has_objective: bool) -> Splits:
    if not config.model.name:
        raise UserError("Name the model whose tokenizer to use: --model.name, or a --config.")
    config, base, inherited = inherit(config)
    if has_objective:
        return load_data(config, base, inherited)[1]
    tokenization = make_tokenization(config, base, inherited)
    tokenizer = tokenization.document_tokenizer or tokenization.tokenizer  # For any documents.
    tokenization = Tokenization(
        tokenization.tokenizer, tokenization.settings, tokenizer, tokenization.mode
    )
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
    """Each token, with what the objective reads at it. Without one, with the record's labels."""
    branches = tuple(branch.text for _, branch in branches_of(example)[len(example.texts) :])
    item = objective.readouts(example) if objective else Readouts(example, branches=branches)
    texts = []
    for number, text in enumerate(item.texts):
        readouts = _labels(text, examples) if number < len(item.example.texts) else []
        trained = item.predict[number] if item.predict else ()
        if objective:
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
    """The target at the end of each run of reads, where each read is a term of its own."""
    if not (item.reads and item.terms) or item.terms.reads.shape[1] > 1:
        return []
    targets = item.terms.targets[sum(map(item.read, range(text))) :, 0].tolist()
    by_position = dict(zip(item.reads[text].tolist(), targets, strict=False))
    ends = (stop - 1 for _, stop in _runs(item.reads[text]) if stop - 1 not in marked)
    return [{"position": end, "name": "value", "target": by_position[end]} for end in ends]


def _runs(positions: Any) -> list[list[int]]:
    """The start and the stop of each run of neighbours."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for name, facts in report["sets"].items():
        yield f"{name}: {', '.join(facts['sources'])}"
        yield from (f"  {label:<26}{value}" for label, value in _facts(facts))
        yield from _histogram("tokens in a text", facts["lengths"], ".0f")
        for label, values in facts["labels"].items():
            yield from _histogram(label, values, ".3g")
        yield ""
    if shared := report["sharing"]:
        yield (
            f"Sharing prefixes saves {shared['saved']:.0%} of the tokens in the first "
            f"{shared['steps']} steps: {shared['merged']:,} in place of {shared['separate']:,}."
        )
    if report["examples"]:
        yield "\nBelow, | separates tokens, >> starts the response, and {...} marks a scored token."
    if any(text["trained"] for example in report["examples"] for text in example["texts"]):
        yield "The objective trains on each token within [[ and ]]."
    for example in report["examples"]:
        for number, text in enumerate(example["texts"], 1):
            yield f"\nrecord {example['record']}, text {number}, {len(text['ids'])} tokens:"
            yield textwrap.fill(_spelt_out(text), 100, initial_indent="  ", subsequent_indent="  ")


def _facts(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "layout", f"{facts['layout']} ({facts['kind']})"
    if facts["unused_columns"]:
        yield "unused columns", ", ".join(map(repr, facts["unused_columns"]))
    yield "size", ", ".join(f"{facts[k]:,} {k}" for k in ("records", "examples", "texts", "tokens"))
    yield "cut", f"{facts['cut']['tokens']:,} tokens from {facts['cut']['examples']:,} examples"
    for reason, count in facts["dropped"].items():
        yield "dropped", f"{count:,} ({reason})"
    if facts["skipped"]:
        yield "skipped as bad", f"{len(facts['skipped']):,}"
        yield from (("", message) for message in facts["skipped"][:_LISTED_SKIPS])
    for key in filter(facts.__contains__, _REPEATS):
        records = ", ".join(map(str, facts[key]["first_records"]))
        first = records and f", first in records {records}"
        yield _REPEATS[key], f"{facts[key]['count']:,}{first}"
    if facts.get("longer_wins") is not None:
        compared = f"{facts['comparisons']:,} comparisons ({facts['ties']:,} ties left out)"
        yield "the longer text wins", f"{facts['longer_wins']:.1%} of {compared}"


def _histogram(title: str, values: dict[str, Any], form: str) -> Iterator[str]:
    summary = ", ".join(f"{key} {values[key]:{form}}" for key in ("min", "median", "mean", "max"))
    yield f"  {title:<26}{summary}"
    tallest = max(bar["count"] for bar in values["histogram"])
    for bar in values["histogram"]:
        span = " to ".join(dict.fromkeys(f"{bar[end]:{form}}" for end in ("from", "to")))
        length = -(-_BAR_WIDTH * bar["count"] // tallest)
        yield f"  {span:>24}  {'#' * length:<{_BAR_WIDTH}} {bar['count']:,}"


def _spelt_out(text: dict[str, Any]) -> str:
    """A long text keeps its ends and what surrounds each mark."""
    tokens = [repr(token)[1:-1] for token in text["tokens"]]
    marks = [text["response_start"], *(readout["position"] for readout in text["readouts"])]
    for readout in text["readouts"]:
        target = "?" if readout["target"] is None else f"{readout['target']:.3g}"
        tokens[readout["position"]] += f"{{{readout['name']}={target}}}"
    if 0 < text["response_start"] < len(tokens):
        tokens[text["response_start"]] = ">>" + tokens[text["response_start"]]
    for start, stop in text["trained"]:
        tokens[start] = "[[" + tokens[start]
        tokens[stop - 1] += "]]"
        marks += [start, stop - 1]
    near_marks = {mark + offset for mark in marks for offset in range(-10, 11)}
    is_long = len(tokens) > 4 * _TOKENS_AT_EACH_END
    middle = range(_TOKENS_AT_EACH_END, len(tokens) - _TOKENS_AT_EACH_END) if is_long else ()
    runs = itertools.groupby(range(len(tokens)), lambda i: i in middle and i not in near_marks)
    return "|".join(
        f" ({len(list(run))} more) " if is_hidden else "|".join(tokens[i] for i in run)
        for is_hidden, run in runs
    )
