"""The routes, and the way of a request through them."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import logging
import threading
import time
from typing import Any, NamedTuple

import prometheus_client
from fastapi import FastAPI, Request, Response

from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import NOT_FINITE
from jaxrm.inference.notices import Tally
from jaxrm.inference.runners import is_finite, joined
from jaxrm.json_files import finite_or_null
from jaxrm.server.admission import Admission, Hold, discard_body, while_connected
from jaxrm.server.batcher import Batcher, Portion
from jaxrm.server.config import Refusal, ServerConfig
from jaxrm.server.intake import QUICK_CHARACTERS, Intake, NotQuick, Work, parse
from jaxrm.server.monitor import Monitor
from jaxrm.server.routes import ROUTES

logger = logging.getLogger(__name__)

_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class _Prepared(NamedTuple):
    work: Work
    intake: Intake
    portions: list[Portion]
    places: list[int]


class Service:
    """`app` answers 503 until a thread runs `batcher`, and that has compiled its shapes."""

    def __init__(self, engine: InferenceEngine, config: ServerConfig) -> None:
        engine.require_scores()
        engine.model.spec.check_tokens(engine.tokenization.settings.max_length, 0)
        self._engine, self._monitor = engine, Monitor()
        self._config, self._tally = config, Tally(engine.tokenization.settings.max_length)
        self._warned: set[str] = set()
        self._admission = Admission(config, self._monitor)
        # Making it settles the tokenizer, which threads can share only while none changes it.
        engine.tokenization_for(config.reduce)
        self._quick = concurrent.futures.ThreadPoolExecutor(1, "short requests")
        self._slow = concurrent.futures.ThreadPoolExecutor(1, "long requests")
        self.batcher = Batcher(engine, config, self._monitor)
        self._identity = engine.scoring_identity()
        self.app = FastAPI(openapi_url=None)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._metrics)
        for path in ROUTES:
            self.app.post(path)(self._post)

    async def _health(self) -> Response:
        about: dict[str, Any] = {"status": "ready" if self.batcher.ready else "starting"}
        about |= self._engine.describe_scores() | {"reduce": self._config.reduce}
        about["identity"] = self._identity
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
            return await while_connected(request, self._score(path, body, hold))

    async def _score(self, path: str, body: bytearray, hold: Hold) -> Response:
        work, intake, portions, places = await self._tokenized(path, body)
        hold(sum(t.ids.nbytes for item in work.items for t in item.texts))
        self._count(intake)
        found = []
        for portion in portions:
            found += await asyncio.wrap_future(self.batcher.submit(portion))
        texts = (found[place] for place in places)
        results = [joined(list(itertools.islice(texts, len(i.texts)))) for i in work.items]
        if all(map(is_finite, results)):
            return _json(work.reply(results))
        reply = finite_or_null(work.reply(results)) if work.reports_errors else {}
        return _json(reply | {"error": {"message": NOT_FINITE, "code": 500}}, 500)

    async def _tokenized(self, path: str, body: bytearray) -> _Prepared:
        run, gone = asyncio.get_running_loop().run_in_executor, threading.Event()
        try:
            if len(body) <= 2 * QUICK_CHARACTERS:
                with contextlib.suppress(NotQuick):
                    return await run(self._quick, self._prepare, path, body, gone, True)
            return await run(self._slow, self._prepare, path, body, gone, False)
        finally:
            gone.set()

    def _prepare(self, path: str, body: bytearray, gone: threading.Event, quick: bool) -> _Prepared:
        intake = Intake(self._engine, self._config, gone, quick)
        work, row = ROUTES[path](intake, parse(body)), self.batcher.row_length
        if any(i.load(t) > row for i in work.items for t in range(len(i.texts))):
            raise Refusal(413, f"A text may have {row - 1:,} steps.")
        return _Prepared(work, intake, *self.batcher.portions(work.items))

    def _count(self, intake: Intake) -> None:
        for message in intake.warnings - self._warned:
            self._warned.add(message)
            logger.warning("%s. This is said once, of the first such request.", message)
        for metadata in intake.metadata:
            self._tally.add(metadata)
            self._monitor.records_cut.inc("tokens_cut" in metadata)
            for name in metadata.keys() & self._monitor.metadata:
                self._monitor.metadata[name].inc(metadata[name])
        self._tally.warn()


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
