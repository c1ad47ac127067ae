"""A verifier scores partial and finished solutions, with a local model or a jaxrm server."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.forms import steps_of
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.errors import RunError, UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce, reduced
from jaxrm.inference.notices import WarningCounter
from jaxrm.remote import HttpClient, is_url
from jaxrm.sampling.rescoring import rescorer_for
from jaxrm.sampling.settings import SERVER_TIMEOUT
from jaxrm.solving.problems import Problem
from jaxrm.solving.settings import SearchParams
from jaxrm.solving.tree import Node

_ALLOWED_WITH_A_SERVER = (
    "mesh",
    "cpu_devices",
    "dtype",
    "matmul",
    "attention",
    "truncate",
    "as_chat",
    "allow_omissions",
)
"""These options apply to the policy too, or can be sent in a request."""


class Candidate(NamedTuple):
    """This is a text for the verifier to score."""

    problem: Problem
    response: str
    finished: bool = True
    """Whether it gets the verifier's ending, such as an EOS."""

    def record(self) -> dict[str, Any]:
        """Return the candidate as a record that `jaxrm serve` takes."""
        response = {"response": self.response} if self.finished else {"unfinished": [self.response]}
        return self.problem.prompt_fields | response


Lines = list[dict[str, Any]]
ScoreFunction = Callable[[list[Candidate], Reduce | None], Lines]
"""A function that returns the lines of `jaxrm score` for some candidates."""


class Verifier:
    """This gives the nodes of a search their scores."""

    def __init__(
        self,
        name: str,
        description: dict[str, Any],
        score: ScoreFunction,
        settings: SearchParams,
        identity: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`description` is from an engine's `describe_scores`. `identity` is `scoring_identity`."""
        self._spec = ScoreSpec.from_json(description["score_spec"])
        if columns := description.get("prompt_columns"):
            raise UserError(
                f"The verdict's prompt of {name} names the column {columns[0]!r}, and a search has "
                "no records to take it from. For a brace that names no column, write {{."
            )
        if len(description["outputs"]) > 1 and not self._spec.rates_steps:
            raise UserError(f"A search needs one score, and {name} gives several: see --weights.")
        self.name = name
        self._about = description
        self._score = score
        self._settings = settings
        self.separator: str = settings.step_separator or description["step_separator"] or "\n"
        self._by_steps = self._spec.rates_steps
        self._reduce = settings.reduce or ("min" if self._by_steps else "last")
        self.identity = identity

    def check_endings(self, problems: Sequence[Problem]) -> None:
        """Refuse to search by steps with a model that has never been read in mid-text."""
        description, settings = self._about, self._settings
        has_ending = description["terminator"] or any(
            p.open_prompt.rendered.templated for p in problems
        )
        # A verdict's question follows a text, however that ends.
        is_read_at_ending = self._spec.read_at == "end" and self._spec.ending != "reply_start"
        is_unseen = is_read_at_ending and has_ending
        if is_unseen and settings.scores_steps and settings.end_unfinished is None:
            raise UserError(
                f"{self.name} was trained only at the ending of a text, which an unfinished "
                "solution lacks. Give those that ending with --end-unfinished, or score them "
                "without it with --end-unfinished false."
            )

    def rate(self, items: Sequence[tuple[Problem, Node]]) -> None:
        """Score the nodes in one batch, so that they share prefixes. Equal ones are sent once."""
        firsts = {(p.number, node.response, node.finished): (p, node) for p, node in items}
        texts = {key: self._texts(*item) for key, item in firsts.items()}
        candidates = [candidate for node_texts in texts.values() for candidate in node_texts]
        lines = iter(self._score(candidates, self._reduce if self._by_steps else None))
        lines_of = {key: [next(lines) for _ in node_texts] for key, node_texts in texts.items()}
        for problem, node in items:
            node_lines = lines_of[problem.number, node.response, node.finished]
            if errors := [line["error"] for line in node_lines if "error" in line]:
                raise RunError(f"{self.name}, on {problem.where}: {errors[0]}")
            # A process model's lines hold probabilities already.
            are_logits = self._spec.scale != "value" and not self._by_steps
            scores = [line["score"] for line in node_lines]
            node.score = (
                reduced(np.array(scores), self._reduce, are_logits)
                if len(scores) > 1
                else scores[0]
            )
            node.value = float(special.expit(node.score)) if are_logits else node.score or 0.0
            node.tokens_cut = node_lines[-1].get("tokens_cut", 0)

    def _texts(self, problem: Problem, node: Node) -> list[Candidate]:
        """Return the texts whose scores give a node's score.

        A process reward model gets one text, as it splits and reduces the steps itself, and never
        reads an ending. Any other model gets each prefix that the reduction needs.
        """
        steps = steps_of(node.response, self.separator)
        if self._by_steps:
            # The token that ended a step may hold the first letters of the next.
            has_begun = node.can_continue and len(steps) > 1 and self.separator not in steps[-1]
            return [Candidate(problem, "".join(steps[:-1] if has_begun else steps))]
        prefixes = problem.prefixes(steps)[:-1] if self._reduce != "last" else []
        earlier = [self._unfinished(problem, text) for text in prefixes if text != node.response]
        if node.finished:
            return [*earlier, Candidate(problem, node.response)]
        return [*earlier, self._unfinished(problem, node.response)]

    def _unfinished(self, problem: Problem, text: str) -> Candidate:
        return Candidate(problem, text, finished=bool(self._settings.end_unfinished))


def open_verifier(
    model: str | Path | InferenceEngine,
    settings: SearchParams,
    timeout: float = SERVER_TIMEOUT,
    **options: Any,
) -> Verifier:
    """Open a server if `model` is a URL, and otherwise load the model.

    `options` are those of `InferenceEngine`. None stands for the default.
    """
    options = {key: value for key, value in options.items() if value is not None}
    if is_url(model):
        return _open_server(str(model), settings, timeout, options)
    engine = model if isinstance(model, InferenceEngine) else InferenceEngine(model, **options)
    separator_is_unknown = engine.score_spec.rates_steps and not engine.score_spec.tokens_known
    if separator_is_unknown and settings.step_separator and not isinstance(model, InferenceEngine):
        engine = InferenceEngine(model, **options, step_separator=settings.step_separator)
    engine.require_scores()
    tally = WarningCounter(engine.tokenization.settings.max_length, "candidates")
    rescorer = rescorer_for(engine)

    def score(candidates: list[Candidate], reduce: Reduce | None) -> Lines:
        tokenization = engine.tokenization_for(reduce)
        texts = (
            (a.problem.where, a.problem.form(a.response, a.finished, tokenization))
            for a in candidates
        )
        records = [candidate.problem.number for candidate in candidates]
        rescore = functools.partial(rescorer.run, records) if rescorer else None
        return engine.score_texts(texts, reduce, tally, rescore)

    return Verifier(engine.name, engine.describe_scores(), score, settings, engine.scoring_identity)


def _open_server(
    url: str, settings: SearchParams, timeout: float, options: dict[str, Any]
) -> Verifier:
    if unsupported := [key for key in options if key not in _ALLOWED_WITH_A_SERVER]:
        raise UserError(f"A server has its own {unsupported[0]}. Set that in jaxrm serve.")
    server = HttpClient(url, os.environ.get("JAXRM_API_KEY", ""), timeout, "score")
    if "score_spec" not in (description := server.ask("/health")):
        raise UserError(f"{url} is no server of this version of jaxrm.")
    if description["reduce"] and description["score_spec"]["read_at"] != "steps":
        raise UserError(f"{url} splits every response into steps. Start it without --reduce.")
    request_options: dict[str, Any] = {
        key: options[key] for key in ("truncate", "as_chat") if key in options
    }
    tally = WarningCounter(description["max_length"], "candidates")
    flags = {f"--{name.replace('_', '-')}": value for name, value in request_options.items()}
    score = functools.partial(_score_on_server, server, request_options, tally)
    return Verifier(
        url, description, score, settings, lambda: description.get("identity", {}) | flags
    )


def _score_on_server(
    server: HttpClient,
    options: dict[str, Any],
    tally: WarningCounter,
    candidates: list[Candidate],
    reduce: Reduce | None,
) -> Lines:
    lines = server.score(
        [candidate.record() for candidate in candidates], options | {"reduce": reduce}
    )
    for line in lines:
        tally.add(line)
    tally.warn()
    return lines
