"""This module provides reward functions for TRL and verl.

As a client of `jaxrm serve` it needs only the standard library of Python 3.10, so it works after
`pip install --no-deps` beside any trainer. Every module that it imports must keep to that.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrm.data.columns import COLUMNS, RUBRICS, VERDICT_COLUMNS, column_name
from jaxrm.errors import RunError, UserError
from jaxrm.inference.notices import PER_REQUEST_OPTIONS, WarningCounter
from jaxrm.remote import HttpClient, is_url
from jaxrm.storage.paths import with_home

if TYPE_CHECKING:
    from jaxrm.data.config import SpecialTokens
    from jaxrm.inference.engine import InferenceEngine
    from jaxrm.inference.lines import Reduce
    from jaxrm.loading.options import ComputeType, Quantize, Side
    from jaxrm.models.config import Matmul
    from jaxrm.nn.attention import AttentionChoice

__all__ = ["Reward", "compute_score"]

logger = logging.getLogger(__name__)

_lock = threading.Lock()
"""Guards `_cached_rewards` and the models in this process, as verl calls from many threads."""
_cached_rewards: dict[str, tuple[list[int], Reward]] = {}
"""The `Reward` for each model and options of `compute_score`, with the times of its files."""


class Reward:
    """A reward function for TRL's `GRPOTrainer`, which asks a server or runs a model itself.

    A model in this process is loaded at the first call, and belongs to this `Reward` alone.

    The arguments from `truncate` on are `Scorer`'s, and None leaves each at its default. With a
    server, those from `max_length` on are refused: they are flags of `jaxrm serve`.

    Args:
        model: The URL of a `jaxrm serve`, or a model to load in this process: an export, a run
            folder, a checkpoint or a hub id.
        name: The name under which TRL logs the reward. By default it is the model's name, with a
            short hash of `reduce` and `Scorer`'s options if any are given.
        api_key: The server's key. By default it is `$JAXRM_API_KEY`.
        timeout: The seconds for which a request is retried while the server is busy or down.
        reduce: How a solution's step scores become one reward: "min", "product" or "last".
        log_probability: Whether a causal LM may give the completion's log-probability as its
            reward. Otherwise it needs a rubric, a verdict or a `reference`.
        truncate: The part that a text loses if it is too long: "left", "right" or "middle". By
            default it is as in training.
        as_chat: Whether a plain prompt and its completion are rendered as the turns of a chat. By
            default it is as in training.
        special_tokens: Whether a control token that a text spells is read as that token ("parse"),
            stays text ("text"), or stays text where it could forge a chat's turn ("auto"). By
            default it is as in training.
        max_length: The most tokens in a text. By default it is as in training.
        mesh: The sizes of the mesh's axes, as in "fsdp=2,tp=2". By default a model that fits is
            replicated, and under a launcher such as `torchrun` each rank uses only its own GPU.
        cpu_devices: The number of devices to emulate on the CPU.
        dtype: The compute type: "auto", "float32", "bfloat16" or "float16".
        matmul: With "fp8", the layers' GEMMs run in FP8. That changes scores noticeably.
        attention: The attention backend, as `--model.attention` names it.
        base: The model that a state dict belongs to, or the place where an adapter's base is now.
        quantize: How the base was stored while an adapter from elsewhere trained: "none" or "nf4".
        allow_omissions: Whether to score a record although a part of it can't reach the model. By
            default it is as in training.
        reference: The model that a causal LM was tuned from. The reward is then their
            log-probability ratio, as in DPO.
        weights: The weights that join several outputs into one reward, as a mapping or as in
            "helpfulness=1,verbosity=-0.2".
        step_separator: The text that follows each step of a solution. By default it is as in
            training, or a line break for a process model from elsewhere.
        verdict_tokens: A judge's words for no and yes, by default ("No", "Yes"). Without a rubric,
            the reward is the logit of the second minus that of the first.
        verdict_prompt: The question that those words answer, which follows the completion. It may
            name the data set's columns, as in "{reference}". With "{criterion}", it is asked for
            each criterion of a rubric.
        temperature: What a judge's logits are divided by. By default it is as its run fitted it.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        name: str = "",
        api_key: str = "",
        timeout: float = 600,
        reduce: Reduce | None = None,
        log_probability: bool = False,
        truncate: Side | None = None,
        as_chat: bool | None = None,
        special_tokens: SpecialTokens | None = None,
        max_length: int | None = None,
        mesh: str | None = None,
        cpu_devices: int | None = None,
        dtype: ComputeType | None = None,
        matmul: Matmul | None = None,
        attention: AttentionChoice | None = None,
        base: str | None = None,
        quantize: Quantize | None = None,
        allow_omissions: bool | None = None,
        reference: str | Path | None = None,
        weights: str | Mapping[str, float] | None = None,
        step_separator: str | None = None,
        verdict_tokens: tuple[str, str] | None = None,
        verdict_prompt: str | None = None,
        temperature: float | None = None,
    ) -> None:
        options = {
            "truncate": truncate,
            "as_chat": as_chat,
            "special_tokens": special_tokens,
            "max_length": max_length,
            "mesh": mesh,
            "cpu_devices": cpu_devices,
            "dtype": dtype,
            "matmul": matmul,
            "attention": attention,
            "base": base,
            "quantize": quantize,
            "allow_omissions": allow_omissions,
            "reference": reference,
            "weights": weights,
            "step_separator": step_separator,
            "verdict_tokens": verdict_tokens,
            "verdict_prompt": verdict_prompt,
            "temperature": temperature,
        }
        self._options = {key: value for key, value in options.items() if value is not None}
        self._model = str(model)
        self._reduce = reduce
        self._log_probability = log_probability
        self.__name__ = name or _default_name(self._model, reduce, self._options)
        self._tally: WarningCounter | None = None
        self._engine: InferenceEngine | None = None
        self._server: HttpClient | None = None
        self._description: dict[str, Any] | None = None
        self._has_warned_of_rubrics = False
        if is_url(model):
            refused = [key for key in self._options if key not in PER_REQUEST_OPTIONS]
            if refused:
                raise UserError(
                    f"A server has its own {', '.join(refused)}. Set that in jaxrm serve."
                )
            api_key = api_key or os.environ.get("JAXRM_API_KEY", "")
            self._server = HttpClient(self._model, api_key, timeout, "reward")

    def __getstate__(self) -> dict[str, Any]:
        """Leave the model out of a pickle, so that a copy loads it in its own process."""
        return self.__dict__ | {"_engine": None}

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float]:
        """Return a reward for each prompt and its completion.

        Args:
            prompts: Plain texts, or lists of messages.
            completions: One for each prompt, in the same form.
            **columns: The data set's other columns, as TRL passes them. `system`, `history`,
                `tools`, `functions` and `chat_template_kwargs` reach the model. So do a judge's
                `rubric` or `rubrics`, and those that a verdict's prompt names.
        """
        records = [
            {"prompt": prompt, "response": completion}
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        of_record, of_prompt = self._columns_for_model(columns)
        for name, values in _as_json(of_record | of_prompt).items():
            if not isinstance(values, list) or len(values) != len(records):
                raise UserError(f"{name} should be a list with one item for each completion.")
            for record, value in zip(records, values, strict=True):
                if name in of_record:
                    record[name] = value
                if name in of_prompt:  # A name such as `text` must not replace the completion.
                    record.setdefault(VERDICT_COLUMNS, {})[name] = value
        if self._server:
            results = self._score_on_server(self._server, records)
        else:
            results = self._score_in_process(records)
        for number, result in enumerate(results, 1):
            if "error" in result:
                raise RunError(f"{self._model}, completion {number}: {result['error']}")
        if any(column_name(name) in RUBRICS for name in of_record):
            self._require_rubrics(["criteria" in result for result in results])
        if results and isinstance(results[0]["score"], list):
            raise UserError(
                f"A reward is one number, and {self._model} gives several. Join them with "
                "`weights`, or on a server with --weights."
            )
        return [result["score"] for result in results]

    def _columns_for_model(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the columns that join a record, and those that a verdict's prompt names.

        The model is asked once which those are, if need be.
        """
        given = {name: value for name, value in columns.items() if value is not None}
        wanted, named = set(COLUMNS), set()
        if names := set(map(column_name, given)) - wanted:
            description = self._describe()
            named = set(description.get("prompt_columns", ())) - {"prompt", "response"}
            if description.get("answers_questions"):
                wanted |= set(RUBRICS) - named
            elif names & set(RUBRICS) - named and not self._has_warned_of_rubrics:
                self._has_warned_of_rubrics = True
                logger.warning("The rubrics are passed over, as %s is no judge.", self.__name__)
        return [{n: given[n] for n in given if column_name(n) in each} for each in (wanted, named)]

    def _require_rubrics(self, have_one: Sequence[bool]) -> None:
        """Refuse a completion that a plain causal LM could only give its log-probability."""
        description = self._describe()
        is_plain = description["score_spec"]["scale"] == "log_probability"
        if is_plain and description["answers_questions"] and not all(have_one):
            raise UserError(
                f"{self._model} is a causal LM, and completion {have_one.index(False) + 1} has no "
                "rubric. Its reward would be its log-probability, which favours short ones. For a "
                'verdict, pass verdict_tokens=("No", "Yes") and verdict_prompt. For the '
                "log-probability, pass log_probability=True, and no rubric."
            )

    def _describe(self) -> dict[str, Any]:
        if self._description is None:
            if self._server:
                self._description = self._server.ask("/health")
            else:
                with _lock:
                    self._description = self._loaded().describe_scores()
        return self._description

    def _loaded(self) -> InferenceEngine:
        if self._engine is None:
            self._engine = _load_engine(self._model, self._options, self._log_probability)
        return self._engine

    def _score_on_server(self, server: HttpClient, records: list[Any]) -> list[dict[str, Any]]:
        results = server.score(records, {"reduce": self._reduce, **self._options})
        self._tally = self._tally or WarningCounter()
        for result in results:
            self._tally.add(result)
        self._tally.warn()
        return results

    def _score_in_process(self, records: list[Any]) -> list[dict[str, Any]]:
        rubrics = ([value for n, value in r.items() if column_name(n) in RUBRICS] for r in records)
        self._require_rubrics(list(map(any, rubrics)))
        with _lock:
            engine = self._loaded()
            self._tally = self._tally or engine.tally()
            return list(engine.score_records(records, reduce=self._reduce, tally=self._tally))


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
    """Return one rollout's reward, as verl's custom reward function.

    verl passes the first four arguments. Give the others as its `reward_kwargs`.

    Args:
        data_source: The data set's name, which is not used.
        solution_str: The response to score.
        ground_truth: The right answer, which a verdict's prompt may name as `{ground_truth}`.
        extra_info: The row's `extra_info`. It must hold the prompt, which verl does not pass
            otherwise, and may hold columns such as `tools` or `rubric`.
        model: The URL of a `jaxrm serve`, or a model to load in this process.
        prompt_key: The prompt's key in `extra_info`. The prompt is a text or a list of messages.
        chat: Whether a plain prompt and the response are rendered as the turns of a chat.
        options: The keyword arguments of `Reward`.
    """
    extra_info = extra_info or {}
    prompt = extra_info.get(prompt_key)
    if prompt is None:
        raise UserError(
            f"extra_info has no {prompt_key!r}. Put the prompt there, or name its key with "
            f"prompt_key. It has: {', '.join(extra_info or ['nothing'])}."
        )
    if not isinstance(prompt, str):
        prompt = list(prompt)  # Parquet gives messages as an array.
    elif chat:
        prompt = [{"role": "user", "content": prompt}]
    reward = _cached_reward(model, options or {})
    given = {"ground_truth": ground_truth, **extra_info}
    reserved = ("self", "prompts", "completions")
    columns = {k: [v] for k, v in given.items() if v is not None and k not in reserved}
    return reward([prompt], [solution_str], **columns)[0]


def _cached_reward(model: str, options: Mapping[str, Any]) -> Reward:
    """Return the same `Reward` until its model's files change, so that it loads and warns once."""
    key = repr((model, options))
    with _lock:
        times = [] if is_url(model) else _modification_times(model)
        if key not in _cached_rewards or _cached_rewards[key][0] != times:
            _cached_rewards[key] = times, Reward(model, **options)
        return _cached_rewards[key][1]


def _modification_times(model: str) -> list[int]:
    """Return the times of the files that change when a model is saved or trained into a folder."""
    path = Path(with_home(model))
    if path.is_file():
        return [path.stat().st_mtime_ns]
    patterns = ("*.safetensors", "*.bin", "export/jaxrm.json")
    return sorted(file.stat().st_mtime_ns for pattern in patterns for file in path.glob(pattern))


def _as_json(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return columns in JSON's types, as a server needs them."""

    def array_to_list(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise UserError(f"A column for the model holds {value!r}, which is not JSON.")
        return value.tolist()

    return json.loads(json.dumps(columns, default=array_to_list))


def _default_name(model: str, reduce: str | None, options: Mapping[str, Any]) -> str:
    """Return a name that differs between rewards, and is the same in every process of a trainer."""
    without_scheme_and_login = re.sub(r"^\w+://([^/]*@)?", "", model)
    name = re.sub(r"[^\w.-]+", "_", without_scheme_and_login).strip("_")
    if not (reduce or options):
        return name
    settings = json.dumps([reduce, options], sort_keys=True, default=str)
    return f"{name}_{hashlib.sha256(settings.encode()).hexdigest()[:6]}"


def _load_engine(model: str, options: dict[str, Any], log_probability: bool) -> InferenceEngine:
    """Load a model into a trainer's process."""
    try:
        from jaxrm.inference.engine import InferenceEngine
        from jaxrm.parallel.launchers import take_own_gpu
    except ModuleNotFoundError as error:
        raise UserError(
            f"{model} is no URL, and loading a model in this process needs {error.name}. Start "
            "`jaxrm serve` in an environment of its own and pass its URL, with http://, or install "
            "jaxrm here with its dependencies."
        ) from error

    # JAX would otherwise take three quarters of the GPU, which the policy needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if options.get("mesh", "auto") == "auto":
        take_own_gpu()
    engine = InferenceEngine(model, **options)
    if log_probability and engine.score_spec.scale == "log_probability" and not engine.gives_scores:
        # The engine refuses to score with a causal LM from elsewhere, unless this is set.
        engine.score_spec = dataclasses.replace(engine.score_spec, tokens_known=True)
        engine.answers_questions = False
    return engine
