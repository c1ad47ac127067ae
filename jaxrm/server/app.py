"""The routes, and the way of a request through them."""

import asyncio
import concurrent.futures
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response

from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.server import openrlhf, score, vllm
from jaxrm.server.admission import Admission, discard_body
from jaxrm.server.batcher import Batcher
from jaxrm.server.config import Refusal, ServerConfig
from jaxrm.server.intake import Intake, Work, parse
from jaxrm.server.monitor import Monitor

logger = logging.getLogger(__name__)

ROUTES: dict[str, Callable[[Intake, dict[str, Any]], Work]] = {
    "/score": score.score,
    "/get_reward": openrlhf.get_reward,
    "/classify": vllm.classify,
    "/pooling": vllm.pooling,
}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Service:
    """`app` answers 503 until a thread runs `batcher`, and that has compiled its shapes."""

    def __init__(self, engine: InferenceEngine, config: ServerConfig) -> None:
        engine.require_scores()
        engine.model.spec.check_tokens(engine.tokenization.settings.max_length, 0)
        self._engine, self._monitor = engine, Monitor()
        self._admission, self._intake = Admission(config, self._monitor), Intake(engine, config)
        self._tokenizing = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="tokenizer")
        self.batcher = Batcher(engine, config, self._monitor)
        self.app = FastAPI(openapi_url=None)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._metrics)
        for path in ROUTES:
            self.app.post(path)(self._post)

    async def _health(self) -> Response:
        about = {
            "status": "ready" if self.batcher.ready else "starting",
            "outputs": self._engine.trained.label_names,
            "max_length": self._engine.tokenization.settings.max_length,
        }
        return _json(about, 200 if self.batcher.ready else 503)

    async def _metrics(self, request: Request) -> Response:
        try:
            self._admission.check_key(request)
        except Refusal as error:
            return _failure(error)
        text = prometheus_client.generate_latest(self._monitor.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _post(self, request: Request) -> Response:
        path, start = request.scope["route"].path, time.perf_counter()
        try:
            response = await self._answer(path, request)
            self._monitor.seconds.labels(path).observe(time.perf_counter() - start)
        except Exception as error:
            response = _failure(error)
            await discard_body(request)
        self._monitor.requests.labels(path, response.status_code).inc()
        return response

    async def _answer(self, path: str, request: Request) -> Response:
        self._admission.check_key(request)
        if not self.batcher.ready:
            raise Refusal(503, "The model is loading. /health says when it is ready.")
        with self._admission.place() as hold:
            body = await self._admission.body(request, hold)
            work = await asyncio.wrap_future(self._tokenizing.submit(self._prepare, path, body))
            hold(sum(text.ids.nbytes for item in work.items for text in item.example.texts))
            submitted = asyncio.wrap_future(self.batcher.submit(work.items)) if work.items else None
            return _json(work.reply(await submitted if submitted else []))

    def _prepare(self, path: str, body: bytes) -> Work:
        work, row = ROUTES[path](self._intake, parse(body)), self.batcher.row_length
        if any(i.load(t) > row for i in work.items for t in range(len(i.example.texts))):
            raise Refusal(413, f"A text may have {row - 1:,} steps.")
        return work


def _failure(error: Exception) -> Response:
    if isinstance(error, Refusal | UserError):
        status, message = getattr(error, "status", 400), str(error)
    else:
        logger.error("A request failed: %.500r", error)
        status, message = 500, "The server failed on this request. Its log says why."
    return _json({"error": {"message": message, "code": status}}, status)


def _json(content: Any, status: int = 200) -> Response:
    """In ASCII, so that a message can quote even a lone surrogate."""
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")
