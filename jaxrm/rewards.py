"""Reward functions for TRL and verl. Against a server they import neither JAX nor a model."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrm.errors import RunError, UserError
from jaxrm.inference.remarks import IN_REQUESTS, Tally
from jaxrm.remote import Remote, is_url

if TYPE_CHECKING:
    from jaxrm.inference.engine import InferenceEngine

__all__ = ["Reward", "compute_score"]

_in_process = threading.Lock()
"""verl calls from many threads, and a tokenizer takes one."""


class Reward:
    """A reward function for TRL's `GRPOTrainer`.

    `model` is the URL of a `jaxrm serve`, or a model to load here, with `Scorer`'s `options`.
    A server takes only `truncate`, `as_chat` and `special_tokens` of those. If it is busy or not up
    yet, it is asked again for `timeout` seconds. `reduce` is as in `Scorer.score`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        api_key: str = "",
        timeout: float = 600,
        reduce: Literal["min", "product", "last"] | None = None,
        **options: Any,
    ) -> None:
        self._model, self._options = str(model), tuple(options.items())
        api_key = api_key or os.environ.get("JAXRM_API_KEY", "")
        self._server = Remote(self._model, api_key, timeout, "reward") if is_url(model) else None
        if self._server and (own := [name for name in options if name not in IN_REQUESTS]):
            raise UserError(f"A server has its own {', '.join(own)}. Set that in jaxrm serve.")
        self._reduce = reduce
        self._tally: Tally | None = None

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """One reward for each prompt and completion. Both are plain text, or both are messages."""
        records = [{"prompt": p, "response": c} for p, c in zip(prompts, completions, strict=True)]
        if self._server:
            lines = self._server.score(records, {"reduce": self._reduce, **dict(self._options)})
            self._tally = self._tally or Tally()
            for line in lines:
                self._tally.add(line)
            self._tally.warn()
        else:
            with _in_process:
                engine = _engine(self._model, self._options)
                self._tally = self._tally or engine.tally()
                lines = list(engine.score_records(records, reduce=self._reduce, tally=self._tally))
        for number, line in enumerate(lines, 1):
            if "error" in line:
                raise RunError(f"{self._model}, completion {number}: {line['error']}")
        if lines and isinstance(lines[0]["score"], list):
            raise UserError(f"A reward is one number, and {self._model} gives several.")
        return [line["score"] for line in lines]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    model: str,
    prompt_key: str = "question",
    chat: bool = True,
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> float:
    """A custom reward function for verl, whose `reward_kwargs` are the arguments after the star.

    verl passes no prompt, so it is read from `extra_info[prompt_key]`. With `chat`, a plain prompt
    is a user's turn. `options` go to `Reward`.
    """
    if (prompt := (extra_info or {}).get(prompt_key)) is None:
        raise UserError(
            f"extra_info has no {prompt_key!r}. Put the prompt there, or name its key with "
            f"prompt_key. It has: {', '.join(extra_info or ['nothing'])}."
        )
    if not isinstance(prompt, str):
        prompt = list(prompt)  # Parquet gives messages as an array.
    elif chat:
        prompt = [{"role": "user", "content": prompt}]
    return _reward(model, tuple((options or {}).items()))([prompt], [solution_str])[0]


@functools.cache
def _reward(model: str, options: tuple[tuple[str, Any], ...]) -> Reward:
    """One for all of verl's calls, so that it warns once."""
    return Reward(model, **dict(options))


@functools.cache
def _engine(model: str, options: tuple[tuple[str, Any], ...]) -> "InferenceEngine":
    """Loaded at the first call, in the process that makes it, so that a `Reward` pickles."""
    from jaxrm.inference.engine import InferenceEngine
    from jaxrm.parallel.launchers import take_own_gpu

    if dict(options).get("mesh", "auto") == "auto":
        take_own_gpu()
    return InferenceEngine(model, **dict(options))
