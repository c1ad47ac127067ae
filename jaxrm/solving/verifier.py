"""Scores for partial and finished solutions, from a model here or from a jaxrm server."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.forms import steps_of
from jaxrm.data.layouts.context import FormRules
from jaxrm.errors import RunError, UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce, reduced
from jaxrm.inference.notices import Tally
from jaxrm.remote import Remote, is_url
from jaxrm.sampling.rescoring import rescorer_for
from jaxrm.sampling.settings import SERVER_TIMEOUT
from jaxrm.solving.problems import Problem
from jaxrm.solving.settings import Searching
from jaxrm.solving.tree import Node

_BESIDE_A_SERVER = (
    *("mesh", "cpu_devices", "dtype", "attention"),
    *("truncate", "as_chat", "allow_omissions"),
)
"""The policy takes these options too, or else a request can carry them."""


class Attempt(NamedTuple):
    """A text to score."""

    problem: Problem
    response: str
    finished: bool = True
    """Whether it gets the verifier's ending."""

    def record(self) -> dict[str, Any]:
        said = {"response": self.response} if self.finished else {"unfinished": [self.response]}
        return self.problem.asked | said


Lines = list[dict[str, Any]]
Score = Callable[[list[Attempt], Reduce | None], Lines]
"""Gives the lines of `jaxrm score`."""


class Verifier:
    def __init__(
        self,
        name: str,
        about: dict[str, Any],
        score: Score,
        settings: Searching,
        identity: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`about` and `identity` are as the engine's `describe_scores` and `scoring_identity`."""
        if len(about["outputs"]) > 1 and about["read_at"] != "steps":
            raise UserError(f"A search needs one score, and {name} gives several: see --weights.")
        self.name, self._about, self._score, self._settings = name, about, score, settings
        self.separator: str = settings.step_separator or about["step_separator"] or "\n"
        self._by_steps = about["read_at"] == "steps"
        self._reduce = settings.reduce or ("min" if self._by_steps else "last")
        self.identity = identity

    def check_endings(self, problems: Sequence[Problem]) -> None:
        """Refuse to search by steps with a model that has never been read in mid-text."""
        about, settings = self._about, self._settings
        has_ending = about["terminator"] or any(p.opening.rendered.templated for p in problems)
        is_unseen = about["read_at"] == "end" and has_ending
        if is_unseen and settings.scores_steps and settings.end_unfinished is None:
            raise UserError(
                f"{self.name} was trained only at the ending of a text, which an unfinished "
                "solution lacks. Give those that ending with --end-unfinished, or score them "
                "without it with --end-unfinished false."
            )

    def rate(self, items: Sequence[tuple[Problem, Node]]) -> None:
        """All at once, so that the texts of a problem are one tree. Equal ones are sent once."""
        firsts = {(p.number, node.response, node.finished): (p, node) for p, node in items}
        texts = {key: self._texts(*item) for key, item in firsts.items()}
        attempts = [attempt for own in texts.values() for attempt in own]
        lines = iter(self._score(attempts, self._reduce if self._by_steps else None))
        found = {key: [next(lines) for _ in own] for key, own in texts.items()}
        for problem, node in items:
            own = found[problem.number, node.response, node.finished]
            if errors := [line["error"] for line in own if "error" in line]:
                raise RunError(f"{self.name}, on {problem.where}: {errors[0]}")
            are_logits, scores = self._about["scale"] == "logit", [line["score"] for line in own]
            node.score = (
                reduced(np.array(scores), self._reduce, are_logits) if own[1:] else scores[0]
            )
            node.value = float(special.expit(node.score)) if are_logits else node.score or 0.0
            node.tokens_cut = own[-1].get("tokens_cut", 0)

    def _texts(self, problem: Problem, node: Node) -> list[Attempt]:
        """A process model splits and reduces by itself, and never reads an ending."""
        steps = steps_of(node.response, self.separator)
        if self._by_steps:
            # The token that ended a step may hold the first letters of the next.
            has_begun = node.can_go_on and len(steps) > 1 and self.separator not in steps[-1]
            return [Attempt(problem, "".join(steps[:-1] if has_begun else steps))]
        prefixes = problem.prefixes(steps)[:-1] if self._reduce != "last" else []
        earlier = [self._unfinished(problem, text) for text in prefixes if text != node.response]
        if node.finished:
            return [*earlier, Attempt(problem, node.response)]
        return [*earlier, self._unfinished(problem, node.response)]

    def _unfinished(self, problem: Problem, text: str) -> Attempt:
        return Attempt(problem, text, finished=bool(self._settings.end_unfinished))


def open_verifier(
    model: str | Path | InferenceEngine,
    settings: Searching,
    timeout: float = SERVER_TIMEOUT,
    **options: Any,
) -> Verifier:
    """`options` are `InferenceEngine`'s. None is no option."""
    options = {key: value for key, value in options.items() if value is not None}
    if is_url(model):
        return _served(str(model), settings, timeout, options)
    engine = model if isinstance(model, InferenceEngine) else InferenceEngine(model, **options)
    is_untold = engine.score_spec.rates_steps and not engine.score_spec.tokens_known
    if is_untold and settings.step_separator and not isinstance(model, InferenceEngine):
        engine = InferenceEngine(model, **options, step_separator=settings.step_separator)
    engine.require_scores()
    tally = Tally(engine.tokenization.settings.max_length, "candidates")
    rescorer = rescorer_for(engine)

    def score(attempts: list[Attempt], reduce: Reduce | None) -> Lines:
        rules = FormRules.of(engine.tokenization_for(reduce))
        texts = ((a.problem.where, a.problem.form(a.response, a.finished, rules)) for a in attempts)
        records = [attempt.problem.number for attempt in attempts]
        rescore = functools.partial(rescorer.run, records) if rescorer else None
        return engine.score_texts(texts, reduce, tally, rescore)

    return Verifier(engine.name, engine.describe_scores(), score, settings, engine.scoring_identity)


def _served(url: str, settings: Searching, timeout: float, options: dict[str, Any]) -> Verifier:
    if own := [key for key in options if key not in _BESIDE_A_SERVER]:
        raise UserError(f"A server has its own {own[0]}. Set that in jaxrm serve.")
    server = Remote(url, os.environ.get("JAXRM_API_KEY", ""), timeout, "score")
    if "read_at" not in (about := server.ask("/health")):
        raise UserError(f"{url} is no server of this version of jaxrm.")
    if about["reduce"] and about["read_at"] != "steps":
        raise UserError(f"{url} splits every response into steps. Start it without --reduce.")
    asked: dict[str, Any] = {key: options[key] for key in ("truncate", "as_chat") if key in options}
    tally = Tally(about["max_length"], "candidates")
    flags = {f"--{name.replace('_', '-')}": value for name, value in asked.items()}
    score = functools.partial(_ask, server, asked, tally)
    return Verifier(url, about, score, settings, lambda: about.get("identity", {}) | flags)


def _ask(
    server: Remote,
    options: dict[str, Any],
    tally: Tally,
    attempts: list[Attempt],
    reduce: Reduce | None,
) -> Lines:
    lines = server.score([attempt.record() for attempt in attempts], options | {"reduce": reduce})
    for line in lines:
        tally.add(line)
    tally.warn()
    return lines
