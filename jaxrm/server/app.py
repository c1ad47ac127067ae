"""This module holds the FastAPI app, which admits, tokenizes, batches and answers each request."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import logging
import threading
import time
import uuid
from typing import Any, NamedTuple

import prometheus_client
from fastapi import FastAPI, Request, Response

from jaxrm.data.record import TypedFloat
from jaxrm.data.tokenization.template import today
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import NOT_FINITE
from jaxrm.inference.notices import WarningCounter
from jaxrm.inference.runners import is_finite, joined
from jaxrm.json_files import finite_or_null
from jaxrm.server import system_one
from jaxrm.server.admission import Admission, Reserve, discard_body, while_connected
from jaxrm.server.batcher import Batcher, Chunk
from jaxrm.server.config import HttpError, ServerConfig
from jaxrm.server.metrics import Metrics
from jaxrm.server.preprocessing import SHORT_REQUEST_CHARACTERS, LongRequest, Preprocessor
from jaxrm.server.routes import ROUTES, Work

logger = logging.getLogger(__name__)

_ROUTES = ROUTES | {system_one.PATH: system_one.system_one}
_RETRY = {"Retry-After": "1"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class _TokenizedRequest(NamedTuple):
    """Holds a request that is ready for the batcher."""

    work: Work
    preprocessor: Preprocessor
    chunks: list[Chunk]
    text_indices: list[int]
    """The index of each of the request's texts among the texts of all its chunks."""


class Service:
    """Connects the HTTP routes in `app` to a model, through a `Batcher`.

    The routes answer 503 until a thread has called `batcher.run`, and that has compiled its shapes.
    """

    def __init__(self, engine: InferenceEngine, config: ServerConfig) -> None:
        max_length = engine.tokenization.settings.max_length
        engine.require_scores(of_questions=True)
        engine.definition.spec.check_tokens(max_length, 0)
        self._engine = engine
        self._config = config
        self._metrics = Metrics()
        self._tally = WarningCounter(max_length)
        self._logged_warnings: set[str] = set()
        self._admission = Admission(config, self._metrics)
        # The first call may change the tokenizer, which is not safe once threads share it.
        engine.tokenization_for(config.reduce)
        self._started = today()
        # Long requests are tokenized in their own thread, so that they delay no short ones.
        self._short_requests = concurrent.futures.ThreadPoolExecutor(1, "short requests")
        self._long_requests = concurrent.futures.ThreadPoolExecutor(1, "long requests")
        self.batcher = Batcher(engine, config, self._metrics)
        self._identity = engine.scoring_identity()
        self.app = FastAPI(openapi_url=None)
        self.app.get("/health")(self._get_health)
        self.app.get("/metrics")(self._get_metrics)
        self.app.get("/v1/models")(self._get_models)
        for path in _ROUTES:
            self.app.post(path)(self._post)

    async def _get_health(self) -> Response:
        ready = self.batcher.ready
        health = {
            "status": "ready" if ready else "starting",
            **self._engine.describe_scores(),
            "reduce": self._config.reduce,
            "identity": self._identity,
        }
        return _json_response(health, 200 if ready else 503)

    async def _get_metrics(self, request: Request) -> Response:
        try:
            self._admission.check_key(request)
        except HttpError as error:
            return _error_response(error)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _get_models(self, request: Request) -> Response:
        try:
            self._admission.check_key(request)
        except HttpError as error:
            return _error_response(error)
        return _json_response(system_one.models(self._engine, self._started))

    async def _post(self, request: Request) -> Response:
        """Answer a request to any of the routes with scores or an error, and count it."""
        path = request.scope["route"].path
        start = time.perf_counter()
        try:
            response = await self._admit_and_score(path, request)
            self._metrics.latency.labels(path).observe(time.perf_counter() - start)
        except Exception as error:
            response = _error_response(error)
            await discard_body(request)
        if path == system_one.PATH:
            response.headers[system_one.REQUEST_ID] = uuid.uuid4().hex
        self._metrics.requests.labels(path, response.status_code).inc()
        return response

    async def _admit_and_score(self, path: str, request: Request) -> Response:
        self._admission.check_key(request)
        if not self.batcher.ready:
            raise HttpError(503, "The model is loading. /health says when it is ready.")
        with self._admission.admit() as reserve:
            body = await self._admission.read_body(request, reserve)
            return await while_connected(request, self._score(path, body, reserve))

    async def _score(self, path: str, body: bytearray, reserve: Reserve) -> Response:
        work, preprocessor, chunks, text_indices = await self._tokenize_in_thread(path, body)
        reserve(sum(text.ids.nbytes for item in work.items for text in item.texts))
        self._report_warnings(preprocessor)
        text_results = []
        for chunk in chunks:  # One at a time, so that other requests can go between them.
            text_results += await asyncio.wrap_future(self.batcher.submit(chunk))
        in_order = (text_results[index] for index in text_indices)
        results = [joined(list(itertools.islice(in_order, len(item.texts)))) for item in work.items]
        if all(map(is_finite, results)):
            return _json_response(work.reply(results))
        reply = finite_or_null(work.reply(results)) if work.reports_errors else {}
        return _json_response(reply | {"error": {"message": NOT_FINITE, "code": 500}}, 500)

    async def _tokenize_in_thread(self, path: str, body: bytearray) -> _TokenizedRequest:
        """Tokenize a request in the thread for short requests, or else in that for long ones."""
        run_in = asyncio.get_running_loop().run_in_executor
        cancelled = threading.Event()

        def tokenize(short_only: bool) -> _TokenizedRequest:
            preprocessor = Preprocessor(self._engine, self._config, cancelled, short_only)
            return self._tokenize(path, body, preprocessor)

        try:
            if len(body) <= 2 * SHORT_REQUEST_CHARACTERS:
                with contextlib.suppress(LongRequest):
                    return await run_in(self._short_requests, lambda: tokenize(short_only=True))
            return await run_in(self._long_requests, lambda: tokenize(short_only=False))
        finally:
            cancelled.set()

    def _tokenize(
        self, path: str, body: bytearray, preprocessor: Preprocessor
    ) -> _TokenizedRequest:
        work = _ROUTES[path](preprocessor, _parse_body(body))
        row_length = self.batcher.row_length
        for item in work.items:
            if any(item.load(text) > row_length for text in range(len(item.texts))):
                raise HttpError(413, f"A text may have {row_length - 1:,} steps.")
        chunks, text_indices = self.batcher.split(work.items)
        return _TokenizedRequest(work, preprocessor, chunks, text_indices)

    def _report_warnings(self, preprocessor: Preprocessor) -> None:
        """Count what tokenizing changed in a request's records, and log each new warning once."""
        for message in preprocessor.warnings - self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning("%s. This is said once, of the first such request.", message)
        for metadata in preprocessor.metadata:
            self._tally.add(metadata)
            if "tokens_cut" in metadata:
                self._metrics.records_cut.inc()
            for name in metadata.keys() & self._metrics.metadata:
                self._metrics.metadata[name].inc(metadata[name])
        self._tally.warn()


def _parse_body(body: bytearray) -> dict[str, Any]:
    try:
        content = json.loads(body, parse_float=TypedFloat)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError("The body should be a JSON object.")
    return content


def _error_response(error: Exception) -> Response:
    """Return the response to an error. An unexpected one is logged, and not shown to the client."""
    if isinstance(error, HttpError | UserError):
        status = getattr(error, "status", 400)
        message = str(error)
    else:
        logger.error("A request failed: %.500r", error)
        status = 500
        message = "The server failed on this request. Its log says why."
    return _json_response({"error": {"message": message, "code": status}}, status)


def _json_response(content: Any, status: int = 200) -> Response:
    """Return `content` as JSON in ASCII, so that a message can quote even a lone surrogate."""
    headers = _HEADERS_BY_STATUS.get(status)
    return Response(json.dumps(content), status, headers, "application/json")
