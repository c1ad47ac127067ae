"""Reward functions for TRL and verl. Against a server they import neither JAX nor a model."""

import dataclasses
import hashlib
import json
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxrm.data.columns import COLUMNS, column_name
from jaxrm.errors import RunError, UserError
from jaxrm.inference.notices import IN_REQUESTS, Tally
from jaxrm.remote import Remote, is_url
from jaxrm.storage.paths import with_home

if TYPE_CHECKING:
    from jaxrm.inference.engine import InferenceEngine

__all__ = ["Reward", "compute_score"]

_in_process = threading.Lock()
"""verl calls from many threads, and a tokenizer takes one."""
_rewards: dict[str, tuple[list[int], "Reward"]] = {}


class Reward:
    """A reward function for TRL's `GRPOTrainer`.

    `model` is the URL of a `jaxrm serve`, or a model to load here, with `Scorer`'s `options`.
    A server takes only `truncate`, `as_chat` and `special_tokens` of those. If it is busy or not up
    yet, it is asked again for `timeout` seconds. `reduce` is as in `Scorer.score`. A model is
    loaded at the first call, and kept by this `Reward` alone. TRL logs its metrics under `name`,
    which by default is made of the model's name and the options. A causal LM without a verdict is
    refused, unless `log_probability` asks for that of the completion.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        name: str = "",
        api_key: str = "",
        timeout: float = 600,
        reduce: Literal["min", "product", "last"] | None = None,
        log_probability: bool = False,
        **options: Any,
    ) -> None:
        self._model, self._options, self._log_probability = str(model), options, log_probability
        self.__name__ = name or _default_name(self._model, reduce, options)
        api_key = api_key or os.environ.get("JAXRM_API_KEY", "")
        self._server = Remote(self._model, api_key, timeout, "reward") if is_url(model) else None
        if self._server and (own := [key for key in options if key not in IN_REQUESTS]):
            raise UserError(f"A server has its own {', '.join(own)}. Set that in jaxrm serve.")
        self._reduce = reduce
        self._tally: Tally | None = None
        self._engine: InferenceEngine | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy loads the model again, in the process that calls it."""
        return self.__dict__ | {"_engine": None}

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float]:
        """Return a reward for each prompt and completion. Both are plain text, or both messages.

        Of the data set's other `columns`, those that `Scorer` gives to the model are used.
        """
        records = [{"prompt": p, "response": c} for p, c in zip(prompts, completions, strict=True)]
        for name, values in _context(columns).items():
            if not isinstance(values, list) or len(values) != len(records):
                raise UserError(f"{name} should be a list with one item for each completion.")
            for record, value in zip(records, values, strict=True):
                record[name] = value
        if self._server:
            lines = self._server.score(records, {"reduce": self._reduce, **self._options})
            self._tally = self._tally or Tally()
            for line in lines:
                self._tally.add(line)
            self._tally.warn()
        else:
            with _in_process:
                loading = self._model, self._options, self._log_probability
                engine = self._engine = self._engine or _load(*loading)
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
    is a user's turn. `extra_info` may also hold columns such as `tools`. `options` go to `Reward`.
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
    columns = {name: [value] for name, value in _context(extra_info or {}).items()}
    return reward([prompt], [solution_str], **columns)[0]


def _context(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that reach the model, in JSON's types, as a server needs them."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise UserError(f"A column for the model holds {value!r}, which is not JSON.")
        return value.tolist()

    kept = {k: v for k, v in columns.items() if column_name(k) in COLUMNS and v is not None}
    return json.loads(json.dumps(kept, default=plain))


def _default_name(model: str, reduce: str | None, options: Mapping[str, Any]) -> str:
    """Return a name that differs between rewards, and is the same in every process of a trainer."""
    name = re.sub(r"[^\w.-]+", "_", re.sub(r"^\w+://([^/]*@)?", "", model)).strip("_")
    if not (reduce or options):
        return name
    settings = json.dumps([reduce, options], sort_keys=True, default=str)
    return f"{name}_{hashlib.sha256(settings.encode()).hexdigest()[:6]}"


def _version(model: str) -> list[int]:
    """Changes when another model is saved in a local folder, or trained into it."""
    patterns = ("*.safetensors", "*.bin", "export/jaxrm.json")
    folder = Path(with_home(model))
    files = [folder] if folder.is_file() else (f for p in patterns for f in folder.glob(p))
    return sorted(file.stat().st_mtime_ns for file in files)


def _load(model: str, options: dict[str, Any], log_probability: bool) -> "InferenceEngine":
    from jaxrm.inference.engine import InferenceEngine
    from jaxrm.parallel.launchers import take_own_gpu

    # JAX would otherwise take three quarters of the GPU, which the policy needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if options.get("mesh", "auto") == "auto":
        take_own_gpu()
    engine = InferenceEngine(model, **options)
    if engine.score_spec.scale == "log_probability" and not engine.gives_scores:
        if not log_probability:
            raise UserError(
                f"{model} is a causal LM, so a reward would be the completion's log-probability, "
                'which favours short ones. For its verdict, pass verdict_tokens=("No", "Yes") and '
                "verdict_prompt. For the log-probability, pass log_probability=True."
            )
        engine.score_spec = dataclasses.replace(
            engine.score_spec, tokens_known=True
        )  # Or it is refused.
    return engine
