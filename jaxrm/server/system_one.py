"""This module serves TypeSafe's System One API, in which a judge answers questions about a text."""

from typing import Any

from jaxrm.data.prefixes import tree_size
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.models.forward import Result
from jaxrm.server.config import HttpError
from jaxrm.server.preprocessing import Preprocessor
from jaxrm.server.routes import Work

PATH = "/v1/systemone"
REQUEST_ID = "x-typesafe-request-id"
"""The header without which the SDK's `request_id` raises."""


def system_one(preprocessor: Preprocessor, body: dict[str, Any]) -> Work:
    """Answer a request's `questions` about its `state`. Any `model` names the served one."""
    engine = preprocessor.engine
    if not engine.answers_questions or engine.options.pairwise:
        raise UserError(f"{PATH} needs a judge: a causal LM, served without --pairwise.")
    if body.get("assets") or body.get("images"):
        raise UserError("A judge here reads only text, and the request has images.")
    if body.get("state") is None:
        raise UserError("Field 'state' is missing.")
    questions = body.get("questions")
    if not (isinstance(questions, dict) and questions and all(questions.values())):
        raise UserError("Field 'questions' should be an object with at least one question.")
    record = {
        name: body[name] for name in ("state", "questions", "chat_template_kwargs") if name in body
    }
    tokenization = engine.tokenization_for()
    (((example,), _),) = preprocessor.records([record], tokenization)
    if example.tokens_cut and not engine.options.truncate:  # The SDK would not show the cut.
        raise HttpError(
            413,
            f"The state and a question have more than {tokenization.settings.max_length:,} tokens. "
            "Start the server with a higher --max-length, or with --truncate middle.",
        )
    lines = engine.lines()
    item = lines.readouts(example)
    usage = {"input_tokens": tree_size([text.ids for text in item.texts]), "output_tokens": 0}

    def reply(results: list[Result]) -> Any:
        (line,) = lines.of_texts(example, results[0])
        return {"model": engine.name, "answers": line["answers"], "usage": usage}

    return Work([item], reply)


def models(engine: InferenceEngine, started: str) -> dict[str, Any]:
    """Return the reply to `GET /v1/models`. Its one model's release date is the server's start."""
    model = {"name": engine.name, "description": "Served by jaxrm.", "release_date": started}
    return {"models": [model]}
