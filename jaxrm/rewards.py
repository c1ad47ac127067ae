"""Reward functions for TRL and verl. Against a server they import neither JAX nor a model."""

import dataclasses
import logging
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

logger = logging.getLogger(__name__)

_in_process = threading.Lock()
"""verl calls from many threads, and a tokenizer takes one."""
_rewards: dict[str, tuple[list[int], "Reward"]] = {}


class Reward:
    """A reward function for TRL's `GRPOTrainer`.

    `model` is the URL of a `jaxrm serve`, or a model to load here, with `Scorer`'s `options`.
    A server takes only `truncate`, `as_chat` and `special_tokens` of those. If it is busy or not up
    yet, it is asked again for `timeout` seconds. `reduce` is as in `Scorer.score`. A model is
    loaded at the first call, and kept by this `Reward` alone.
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
        self._model, self._options = str(model), options
        api_key = api_key or os.environ.get("JAXRM_API_KEY", "")
        self._server = Remote(self._model, api_key, timeout, "reward") if is_url(model) else None
        if self._server and (own := [name for name in options if name not in IN_REQUESTS]):
            raise UserError(f"A server has its own {', '.join(own)}. Set that in jaxrm serve.")
        self._reduce = reduce
        self._tally: Tally | None = None
        self._engine: InferenceEngine | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy loads the model again, in the process that calls it."""
        return self.__dict__ | {"_engine": None}

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """One reward for each prompt and completion. Both are plain text, or both are messages."""
        records = [{"prompt": p, "response": c} for p, c in zip(prompts, completions, strict=True)]
        if self._server:
            lines = self._server.score(records, {"reduce": self._reduce, **self._options})
            self._tally = self._tally or Tally()
            for line in lines:
                self._tally.add(line)
            self._tally.warn()
        else:
            with _in_process:
                engine = self._engine = self._engine or _load(self._model, self._options)
                self._tally = self._tally or engine.tally()
                lines = list(engine.score_records(records, reduce=self._reduce, tally=self._tally))
        for number, line in enumerate(lines, 1):
            if "error" in line:
                raise RunError(f"{self._model}, completion {number}: {line['error']}")
        if lines and isinstance(lines[0]["score"], list):
            raise UserError(
                f"A reward is one number, and {self._model} gives several. Join them with "
                "`weights`, or on a server with --weights."
            )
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
    options = options or {}
    with _in_process:  # One `Reward` for all of verl's calls, so that it loads and warns once.
        key, version = repr((model, options)), _version(model)
        if key not in _rewards or _rewards[key][0] != version:
            _rewards[key] = version, Reward(model, **options)
        reward = _rewards[key][1]
    return reward([prompt], [solution_str])[0]


def _version(model: str) -> list[int]:
    """Changes when another model is saved in a local folder, or trained into it."""
    patterns = ("*.safetensors", "*.bin", "export/jaxrm.json")
    folder = Path(model)
    files = [folder] if folder.is_file() else (f for p in patterns for f in folder.glob(p))
    return sorted(file.stat().st_mtime_ns for file in files)


def _load(model: str, options: dict[str, Any]) -> "InferenceEngine":
    from jaxrm.inference.engine import InferenceEngine
    from jaxrm.parallel.launchers import take_own_gpu

    if options.get("mesh", "auto") == "auto":
        take_own_gpu()
    engine = InferenceEngine(model, **options)
    if engine.account.scale == "log_probability" and not engine.gives_scores:
        engine.account = dataclasses.replace(engine.account, tokens_known=True)  # Or it is refused.
        logger.warning(
            "%s is a causal LM, so a reward is the completion's log-probability, which favours "
            'short ones. For its verdict, pass verdict_tokens=("No", "Yes") and verdict_prompt.',
            model,
        )
    return engine
