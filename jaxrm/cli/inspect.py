"""The command `jaxrm inspect`, and its description of the data as text."""

import argparse
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.console import plain
from jaxrm.inference.inspection import inspect_config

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
    report = inspect_config(config, has_objective, options.show)
    shown = json.dumps(report) if options.json else plain("\n".join(_lines(report)))
    encoding = sys.stdout.encoding or "utf-8"  # On Windows, a pipe can't take every character.
    print(shown.encode(encoding, "backslashreplace").decode(encoding))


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
    """Return a text's marked tokens. A long one keeps its ends and each mark's context."""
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
