"""A server policy samples from an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""

import bisect
import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from jaxrm import migrations
from jaxrm.data.tokenization.texts import Rendered, Tokenization, TokenizationSettings
from jaxrm.errors import RunError, UserError
from jaxrm.hf import fingerprints
from jaxrm.hf.reading.hub import METADATA_FILE, fetch
from jaxrm.hf.tokenizer import PROCESSOR_TEMPLATE, TOKENIZER_FILES, load_tokenizer
from jaxrm.json_files import read_versioned
from jaxrm.remote import HttpClient, Refused, Reply, ServerFault
from jaxrm.sampling.policy import Request, Sample
from jaxrm.sampling.settings import SERVER_TIMEOUT, SamplingParams
from jaxrm.sampling.stops import StopFinder, Stops, end_of_turn
from jaxrm.sections import from_json

_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
_LENGTH_ERROR = re.compile(r"context|too (long|large)|model.len|max_(new_)?tokens", re.IGNORECASE)
_NO_PENALTIES = {
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,  # The name in vLLM and SGLang.
    "repeat_penalty": 1.0,  # The name in llama.cpp.
    "skip_special_tokens": False,
}
"""These are sent with every request, since a server has its own defaults or takes the model's."""
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
"""A stream shows that the server makes progress. Stop texts are found here, since a server would
also stop inside the reasoning, may take only four, and need not say which one it met."""


class ServerPolicy:
    """This `Policy` asks a completions server.

    With the model's `tokenizer`, prompts are sent as ids, so that the server adds nothing to them.
    """

    devices = 1

    def __init__(
        self,
        url: str,
        tokenizer: str = "",
        served_model: str = "",
        timeout: float = SERVER_TIMEOUT,
        as_chat: bool | None = None,
        allow_omissions: bool | None = None,
    ) -> None:
        root = re.sub(r"(/v1)?(/completions)?/*$", "", url) + "/v1"
        self._server = HttpClient(
            root, os.environ.get("OPENAI_API_KEY", ""), timeout, "text", _RETRY_STATUSES
        )
        self.name, self._served_model = url, served_model
        if as_chat and not tokenizer:
            raise UserError(
                "--as-chat needs the served model's template. Name it with --tokenizer."
            )
        overrides = {"as_chat": as_chat, "allow_omissions": allow_omissions}
        self.tokenization = _tokenization(str(tokenizer), overrides) if tokenizer else None

    def identity(self) -> dict[str, Any]:
        tokenization = self.tokenization
        tokenizer = fingerprints.of_tokenizer(tokenization.tokenizer) if tokenization else None
        return {"served_model": self._model["id"], "tokenizer": tokenizer}

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        """Return the model's entry in /v1/models. A model that the user names need not have one."""

        def listed() -> dict[str, Any]:
            return self._server.ask(
                "/models", read=lambda r: {m["id"]: m for m in r.json()["data"]}
            )

        if self._served_model:
            with contextlib.suppress(Refused, ServerFault, KeyError):
                return listed()[self._served_model]
            return {"id": self._served_model}
        models = listed()
        if len(models) != 1:
            names = ", ".join(list(models)[:20]) or "no model"
            raise UserError(f"{self._server.url} has {names}. Choose one with --served-model.")
        return models.popitem()[1]

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """Send one HTTP request for each sample, so that each has its own seed and token count."""
        texts = [request.prompt for request in requests if isinstance(request.prompt, Rendered)]
        prompts: list[Any] = [text.text for text in texts]
        common = _NO_PENALTIES | _STREAMED | {"model": self._model["id"], "top_p": sampling.top_p}
        # SGLang refuses a top_k of 0. All three servers take -1 for no limit.
        common |= {"temperature": sampling.temperature, "top_k": sampling.top_k or -1}
        if logprobs:
            common["logprobs"] = 1
        ending = ""
        if self.tokenization:
            prompts = [ids.tolist() for ids in self.tokenization.encode_open(texts)]
            ending = end_of_turn(self.tokenization)
            if ending:
                common["stop_token_ids"] = [self.tokenization.tokenizer.get_added_vocab()[ending]]
        stops = Stops(sampling.stop, separator, ending)
        cancelled = threading.Event()

        def sample_one(job: tuple[int, int]) -> tuple[tuple[int, int], Sample]:
            request_index, sample_index = job
            request, prompt = requests[request_index], prompts[request_index]
            seed = int(sampling.key(request.record, sample_index, request.draw)[0] >> 1)
            body = common | {"prompt": prompt, "seed": seed}
            try:
                return job, self._sample_within_context(request, body, stops, cancelled)
            except Refused as refusal:
                raise UserError(f"{request.where}: {refusal}") from None

        jobs = [(i, n) for i, request in enumerate(requests) for n in range(request.samples)]
        # Unlike an executor's, these threads don't hold up the exit after Ctrl-C or an error.
        with ThreadPool(max(min(sampling.total_batch_size(self.devices), len(jobs)), 1)) as threads:
            try:
                samples = dict(threads.imap_unordered(sample_one, jobs))
            finally:
                cancelled.set()
        return [[samples[i, n] for n in range(r.samples)] for i, r in enumerate(requests)]

    def _sample_within_context(
        self, request: Request, body: dict[str, Any], stops: Stops, cancelled: threading.Event
    ) -> Sample:
        """Return a sample of at most as many tokens as the server has room for after the prompt."""

        def ask(limit: int, read: Any) -> Any:
            return self._server.ask("/completions", body | {"max_tokens": limit}, read, cancelled)

        def draw(limit: int) -> Sample:
            wanted = "logprobs" in body
            return ask(limit, lambda reply: self._read(reply, stops.finder(request), limit, wanted))

        def is_refused(limit: int) -> bool:
            try:
                ask(limit, lambda reply: next(self._messages(reply), None))
            except Refused:
                return True
            return False

        limit = request.limit
        context = self._model.get("max_model_len")
        if context and self.tokenization:
            length = len(body["prompt"])
            limit = min(limit, context - length)
            if limit < 1:
                cause = f"it has {length:,} tokens, and the server's context holds {context:,}"
                return Sample("", "length", 0, no_room=cause)
        try:
            return draw(limit)
        except Refused as refusal:
            if refusal.status not in (400, 413, 422) or not _LENGTH_ERROR.search(str(refusal)):
                raise
            cause = str(refusal)
        # The server has not said how long the prompt or its context is, or it keeps a token spare.
        room = bisect.bisect_left(range(1, limit), True, key=is_refused)
        return draw(room) if room else Sample("", "length", 0, no_room=cause)

    def _messages(self, reply: Reply) -> Iterator[dict[str, Any]]:
        """Yield the messages of a stream, or a plain reply's one, and raise any error."""
        for message in reply.events() if reply.is_stream else [reply.json()]:
            if error := message.get("error"):
                raise self._server.fault(_status_of(error), str(error)[:1000])
            if not reply.is_stream and "choices" not in message:
                raise KeyError("choices")
            yield message

    def _read(self, reply: Reply, finder: StopFinder, limit: int, with_logprobs: bool) -> Sample:
        """Read one sample from a reply. Leaving a stream closes it, which stops the server."""
        messages = self._messages(reply)
        pieces: list[str] = []
        logprobs: list[float] = []
        for message in messages:
            choice = (message.get("choices") or [{}])[0]
            piece, reason = choice.get("text") or "", choice.get("finish_reason")
            logprobs += _logprobs(choice.get("logprobs") or {})
            if piece:
                reply.note_progress()
                pieces.append(piece)
            if finder.read(piece) or reason:
                break
        else:
            raise ConnectionError("its reply ended within a sample")
        if not finder.end and reason not in ("stop", "length"):
            raise ConnectionError(f"it ended a sample with the reason {reason!r}")
        if with_logprobs and pieces and not logprobs:
            raise RunError(f"{self._server.url} gave no log-probabilities.")
        tokens = _completion_tokens(message)
        if reason and not tokens:
            with contextlib.suppress(OSError):
                tokens = next(filter(None, map(_completion_tokens, messages)), 0)
        tokens = tokens or (limit if reason == "length" else self._count_tokens(pieces))
        return Sample(finder.text, finder.end or reason, tokens, (), logprobs, finder.stop)

    def _count_tokens(self, pieces: list[str]) -> int:
        """Count the tokens of a stream that was left early. Without a tokenizer, a piece is one."""
        if not self.tokenization:
            return max(len(pieces), 1)
        core = self.tokenization.tokenizer.backend_tokenizer
        return max(len(core.encode("".join(pieces), add_special_tokens=False)), 1)


def _status_of(error: Any) -> int:
    """Return the HTTP status of an error inside a reply. An unknown error is retried, as a 500.

    vLLM, SGLang and llama.cpp put the status in `code`. OpenAI's format has only a `type`.
    """
    details = error if isinstance(error, dict) else {}
    if re.fullmatch(r"[45]\d\d", str(details.get("code"))):
        return int(details["code"])
    return 400 if details.get("type") == "invalid_request_error" else 500


def _completion_tokens(message: dict[str, Any]) -> int:
    return (message.get("usage") or {}).get("completion_tokens") or 0


def _logprobs(field: dict[str, Any]) -> list[float]:
    """Read log-probabilities in OpenAI's completions format, or its chat format (llama.cpp)."""
    return field.get("token_logprobs") or [token["logprob"] for token in field.get("content") or ()]


def _tokenization(name: str, overrides: dict[str, bool | None]) -> Tokenization:
    """Load a served model's tokenizer. It may be of any family, and no weights are fetched."""
    folder = fetch(name, [*TOKENIZER_FILES, PROCESSOR_TEMPLATE, "config.json", METADATA_FILE])
    notes = read_versioned(folder / METADATA_FILE) if (folder / METADATA_FILE).exists() else {}
    saved = migrations.tokenization(notes["encoder"]) if "encoder" in notes else {}
    saved |= {"max_length": sys.maxsize} | {k: v for k, v in overrides.items() if v is not None}
    return Tokenization(load_tokenizer(folder, name), from_json(TokenizationSettings, saved))
