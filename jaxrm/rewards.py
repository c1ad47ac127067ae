"""Reward functions for TRL and verl. Against a server they import neither JAX nor a model."""

import functools
import json
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrm.errors import RunError, UserError
from jaxrm.inference.remarks import Tally

if TYPE_CHECKING:
    from jaxrm.inference.engine import InferenceEngine

__all__ = ["Reward", "compute_score"]

_RECORDS_AT_ONCE = 256
_IN_REQUESTS = ("truncate", "as_chat", "special_tokens")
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
        self._model, self._timeout, self._options = str(model), timeout, tuple(options.items())
        self._api_key = api_key or os.environ.get("JAXRM_API_KEY", "")
        self._is_remote = self._model.startswith(("http://", "https://"))
        if self._is_remote and (own := [name for name in options if name not in _IN_REQUESTS]):
            raise UserError(f"A server has its own {', '.join(own)}. Set that in jaxrm serve.")
        self._reduce = reduce
        self._tally: Tally | None = None

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """One reward for each prompt and completion. Both are plain text, or both are messages."""
        records = [{"prompt": p, "response": c} for p, c in zip(prompts, completions, strict=True)]
        if self._is_remote:
            starts = range(0, len(records), _RECORDS_AT_ONCE)
            lines = [line for i in starts for line in self._ask(records[i : i + _RECORDS_AT_ONCE])]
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

    def _ask(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        request = urllib.request.Request(
            self._model.rstrip("/") + "/score",
            json.dumps(
                {"records": records, "reduce": self._reduce, **dict(self._options)}
            ).encode(),
            {"Content-Type": "application/json"},
        )
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        deadline, pause = time.monotonic() + self._timeout, 0.05
        while True:
            try:
                with urllib.request.urlopen(request, timeout=self._timeout) as response:
                    return json.load(response)["results"]
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"{error.code} {error.read(1000).decode(errors='replace')}"
                if error.code == 413 and (half := len(records) // 2):
                    return self._ask(records[:half]) + self._ask(records[half:])
                if error.code not in (429, 503):
                    fault = UserError if error.code < 500 else RunError
                    raise fault(f"{self._model} answered {cause}") from None
            except OSError as error:
                cause = str(error)
            if time.monotonic() + pause > deadline:
                raise RunError(f"{self._model} gave no reward in {self._timeout:g} s: {cause}")
            time.sleep(pause)
            pause = min(2 * pause, 2)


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
