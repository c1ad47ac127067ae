"""An OpenAI-compatible completions server, such as vLLM's, SGLang's or llama.cpp's."""

import concurrent.futures
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrm.config.run import from_json
from jaxrm.data.tokenization.texts import Rendered, Tokenization, TokenizationSettings
from jaxrm.errors import RunError, UserError
from jaxrm.hf.reading.hub import NOTES_FILE, fetch
from jaxrm.hf.tokenizer import TOKENIZER_FILES, load_tokenizer
from jaxrm.json_files import read_stamped
from jaxrm.remote import Remote
from jaxrm.sampling.policy import Request, Sample
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import StopFinder, Stops, end_of_turn

_PASSING = (408, 429, 500, 502, 503, 504)


class ServerPolicy:
    """With the model's `tokenizer`, prompts go as ids, so that the server adds nothing to them."""

    devices = 1

    def __init__(
        self,
        url: str,
        tokenizer: str = "",
        served_model: str = "",
        timeout: float = 600,
        as_chat: bool | None = None,
    ) -> None:
        root = re.sub(r"(/v1)?(/completions)?/*$", "", url) + "/v1"
        self._server = Remote(root, os.environ.get("OPENAI_API_KEY", ""), timeout, "text", _PASSING)
        self.name, self._model = url, served_model
        if as_chat and not tokenizer:
            raise UserError(
                "--as-chat needs the served model's template. Name it with --tokenizer."
            )
        self.tokenization = _tokenization(str(tokenizer), as_chat) if tokenizer else None

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """One request for each sample, which then has its own seed and its own count of tokens."""
        self._model = self._model or self._only_model()
        texts = [request.prompt for request in requests if isinstance(request.prompt, Rendered)]
        prompts: list[Any] = [text.text for text in texts]
        if self.tokenization:
            prompts = [ids.tolist() for ids in self.tokenization.encode_open(texts)]
        # Every filter is named: servers have defaults of their own, or take the model's.
        common = {
            "model": self._model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        common |= {"top_k": sampling.top_k or -1, "min_p": 0.0, "repetition_penalty": 1.0}
        # A server would stop inside the reasoning too, and not say what ended a sample.
        common |= {"stream": True} if separator or sampling.stop else {}
        common |= {"skip_special_tokens": False} | ({"logprobs": 1} if logprobs else {})
        ending = end_of_turn(self.tokenization) if self.tokenization else ""
        stops = Stops(sampling.stop, separator, ending)

        def one(request: Request, prompt: Any, number: int) -> Sample:
            seed = int(sampling.key(request.record, number, request.draw)[0] >> 1)
            body = common | {"prompt": prompt, "max_tokens": request.limit, "seed": seed}
            return self._server.ask(
                "/completions", body, lambda r: self._read(stops.finder(request), logprobs, r)
            )

        threads = concurrent.futures.ThreadPoolExecutor(sampling.batch_for(self.devices))
        try:
            pending = [
                [threads.submit(one, request, prompt, n) for n in range(request.samples)]
                for request, prompt in zip(requests, prompts, strict=True)
            ]
            return [[future.result() for future in futures] for futures in pending]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _only_model(self) -> str:
        names = self._server.ask("/models", read=lambda r: [m["id"] for m in json.load(r)["data"]])
        if len(names) != 1:
            listed = ", ".join(names[:20]) or "no model"
            raise UserError(f"{self._server.url} has {listed}. Choose one with --served-model.")
        return names[0]

    def _read(self, finder: StopFinder, with_logprobs: bool, response: Any) -> Sample:
        """Leaving a stream closes it, which tells the server to stop."""
        text, pieces, logprobs = "", 0, list[float]()
        for reply in _replies(response):
            if "error" in reply:
                raise ConnectionError(str(reply["error"])[:1000])
            choice = reply["choices"][0]
            text, pieces = text + choice["text"], pieces + bool(choice["text"])
            logprobs += _logprobs(choice.get("logprobs") or {})
            cut, reason = finder.read(choice["text"]), choice.get("finish_reason")
            if not (cut or reason):
                continue
            if not cut and reason not in ("stop", "length"):
                raise ConnectionError(f"it ended a sample with the reason {reason!r}")
            if with_logprobs and text and not logprobs:
                raise RunError(f"{self._server.url} gave no log-probabilities.")
            tokens = (reply.get("usage") or {}).get("completion_tokens") or self._count(
                text, pieces
            )
            return Sample(finder.text, finder.end or reason, tokens, (), logprobs, finder.stop)
        raise ConnectionError("its reply ended within a sample")

    def _count(self, text: str, pieces: int) -> int:
        """Of a stream that was left early. Without a tokenizer, a piece counts as a token."""
        if self.tokenization:
            core = self.tokenization.tokenizer.backend_tokenizer
            pieces = len(core.encode(text, add_special_tokens=False))
        return max(pieces, 1)


def _replies(response: Any) -> Iterator[dict[str, Any]]:
    if response.headers.get_content_type() != "text/event-stream":
        yield json.load(response)
        return
    for line in response:
        is_whole = line.endswith(b"\n")
        if is_whole and line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)


def _logprobs(found: dict[str, Any]) -> list[float]:
    """In OpenAI's form, or in that of its chats, which llama.cpp uses."""
    return found.get("token_logprobs") or [token["logprob"] for token in found.get("content") or ()]


def _tokenization(name: str, as_chat: bool | None) -> Tokenization:
    """The family does not matter, and no weights are fetched."""
    folder = fetch(name, [*TOKENIZER_FILES, "config.json", NOTES_FILE])
    notes = read_stamped(folder / NOTES_FILE) if (folder / NOTES_FILE).exists() else {}
    saved = notes.get("encoder", {}) | {"max_length": sys.maxsize}
    saved |= {} if as_chat is None else {"as_chat": as_chat}
    return Tokenization(load_tokenizer(folder, name), from_json(TokenizationSettings, saved))
