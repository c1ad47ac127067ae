"""This module defines the routes that score: jaxrm's own, OpenRLHF's, and vLLM's two.

A route is a function from a request's JSON body to its `Work`.
"""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pydantic
from scipy import special

from jaxrm.data.columns import COLUMNS, QUESTION_COLUMNS, column_name
from jaxrm.data.config import SpecialTokens
from jaxrm.data.example import Example, Floats
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, last_tokens, with_questions
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce
from jaxrm.inference.notices import PER_REQUEST_OPTIONS
from jaxrm.loading.options import Side
from jaxrm.models.forward import Result
from jaxrm.server.preprocessing import Preprocessor

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Work(NamedTuple):
    """Says what the model must compute for a request, and how to reply with the results."""

    items: list[Readouts]
    """The tokenized examples, with the positions at which each is read."""
    reply: Callable[[list[Result]], Any]
    """A function from the items' results to the reply's JSON."""
    reports_errors: bool = False
    """Whether the reply can say which records got no finite score."""


class _ScoreRequest(pydantic.BaseModel):
    """Describes the body of /score. Without `records`, its other fields are one record."""

    records: list[Any] | None = None
    ids: bool = False
    turns: bool = False
    reduce: Reduce | None = None
    truncate: Side | None = None
    as_chat: bool | None = None
    special_tokens: SpecialTokens | None = None


def score(preprocessor: Preprocessor, body: dict[str, Any]) -> Work:
    """Serve /score, which takes the records of `jaxrm score` and returns what that prints."""
    engine = preprocessor.engine
    request = _validate(_ScoreRequest, body)
    reduce = request.reduce or preprocessor.config.reduce
    lines = engine.lines(ids=request.ids, reduce=reduce, turns=request.turns)
    values = _records_in(request, body)
    overrides = request.model_dump(include=set(PER_REQUEST_OPTIONS))
    tokenization = engine.tokenization_for(reduce, turns=lines.spans, **overrides)
    records = preprocessor.records(values, tokenization)

    def reply(results: list[Result]) -> Any:
        remaining = iter(results)
        scored = [
            lines.of_record([(example, next(remaining)) for example in examples], summary)
            for examples, summary in records
        ]
        return scored[0] if request.records is None else {"results": scored}

    items = [lines.readouts(example) for examples, _ in records for example in examples]
    return Work(items, reply, reports_errors=True)


def _records_in(request: _ScoreRequest, body: dict[str, Any]) -> list[Any]:
    """Return the records of a request to /score, with each string as a record's `text`."""
    if request.records is None:
        return [{key: body[key] for key in body if key not in _ScoreRequest.model_fields}]
    misplaced = [key for key in body if column_name(key) in (*COLUMNS, *QUESTION_COLUMNS)]
    if misplaced:
        raise UserError(
            f"Field {min(misplaced)!r} would not reach the model. Put it in each record."
        )
    return [{"text": value} if isinstance(value, str) else value for value in request.records]


class _RewardRequest(pydantic.BaseModel):
    """Describes the body of /get_reward."""

    query: list[str]
    """The texts to score, each of which includes its prompt."""
    prompts: Any = None
    """The prompts alone, which only tell where the responses start."""


def get_reward(preprocessor: Preprocessor, body: dict[str, Any]) -> Work:
    """Serve /get_reward, with the request and the reply of OpenRLHF's `serve_rm`."""
    engine = preprocessor.engine
    reduce = preprocessor.config.reduce
    lines = engine.lines(reduce=reduce)
    engine.require_scores()
    if engine.score_spec.width > 1:
        raise UserError(
            f"A reward is one number, and this model gives {engine.score_spec.width}. Use /score, "
            "or start the server with --weights."
        )
    request = _validate(_RewardRequest, body)
    prompts = request.prompts if isinstance(request.prompts, list) and engine.has_head else []
    examples = preprocessor.rendered(request.query, engine.tokenization_for(reduce), prompts)

    def reply(results: list[Result]) -> Any:
        rewards = [
            lines.of_texts(example, result)[0]["score"]
            for example, result in zip(examples, results, strict=True)
        ]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

    return Work([lines.readouts(example) for example in examples], reply)


class _ClassifyRequest(pydantic.BaseModel):
    """Describes the body of /classify. Fields that change no score, like `model`, are ignored."""

    input: Any = None
    messages: list[Any] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[Any] | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_other_activation_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        """Refuse fields that, if ignored, would give probabilities where logits were asked for."""
        for field in ("activation", "softmax"):
            if body.get(field) is not None and body.get("use_activation") is None:
                raise UserError(f"Field {field!r} is not supported. Send 'use_activation'.")
        return body


class _PoolingRequest(_ClassifyRequest):
    """Describes the body of /pooling."""

    task: Literal["classify", "token_classify"] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


def classify(preprocessor: Preprocessor, body: dict[str, Any]) -> Work:
    """Serve vLLM's /classify, which returns the head's outputs at each text's last token."""
    request = _validate(_ClassifyRequest, body)
    labels = preprocessor.engine.score_spec.outputs

    def entry(outputs: Floats) -> dict[str, Any]:
        (probs,) = outputs
        return {"label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(probs)}

    return _vllm_work(preprocessor, request, "classify", entry, per_token=False)


def pooling(preprocessor: Preprocessor, body: dict[str, Any]) -> Work:
    """Serve vLLM's /pooling, which returns the head's outputs at every token or at the last."""
    request = _validate(_PoolingRequest, body)
    task = request.task or preprocessor.config.pooling_task
    if task == "auto":
        per_token = preprocessor.engine.trained.task == "token"
    else:
        per_token = task == "token_classify"

    def entry(outputs: Floats) -> dict[str, Any]:
        outputs = outputs if per_token else outputs[0]
        if request.encoding_format == "float":
            return {"object": "pooling", "data": outputs.tolist()}
        encoded = base64.b64encode(outputs.astype("<f4").tobytes())
        return {"object": "pooling", "data": encoded.decode()}

    return _vllm_work(preprocessor, request, "pool", entry, per_token=per_token)


def _vllm_work(
    preprocessor: Preprocessor,
    request: _ClassifyRequest,
    id_prefix: str,
    entry: Callable[[Floats], dict[str, Any]],
    *,
    per_token: bool,
) -> Work:
    """Return the work for either of vLLM's routes.

    `entry` makes a text's entry in the reply's `data` from its outputs, after the activation. Those
    have a row for each token if `per_token` is set, and otherwise one row for the last token.
    """
    engine = preprocessor.engine
    if not engine.has_head or engine.options.pairwise:
        raise UserError("This model has no head to classify with. Use /score.")
    engine.require_scores()
    examples = _vllm_examples(preprocessor, request)
    activation = _activation(engine, request)
    lengths = [len(example.texts[0].ids) for example in examples]
    limit = request.truncate_prompt_tokens
    if limit is not None and 0 < limit < max(lengths):
        raise UserError(
            f"Field 'truncate_prompt_tokens' is {limit}, but texts are cut only as the model was "
            "trained to expect. Set the server's --max-length instead."
        )

    def reply(results: list[Result]) -> Any:
        data = []
        for index, result in enumerate(results):
            outputs = result.scores[0] / engine.score_spec.temperature
            data.append({"index": index} | entry(activation(outputs)))
        tokens = sum(lengths)
        return {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": engine.name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    items = []
    for example, length in zip(examples, lengths, strict=True):
        positions = (np.arange(length, dtype=np.int32),) if per_token else last_tokens(example)
        items.append(with_questions(Readouts(example, positions)))
    return Work(items, reply)


def _vllm_examples(preprocessor: Preprocessor, request: _ClassifyRequest) -> list[Example]:
    """Tokenize a request's `messages`, or its `input` of texts or token ids."""
    if (request.input is None) == (request.messages is None):
        raise UserError("The body needs either 'input' or 'messages'.")
    tokenization = preprocessor.engine.tokenization_for(steps=False)
    if request.messages is not None:
        flags = request.model_dump(include={"add_generation_prompt", "continue_final_message"})
        arguments = flags | (request.chat_template_kwargs or {})
        record = {"messages": request.messages, "chat_template_kwargs": arguments}
        if request.tools:
            record["tools"] = request.tools
        examples, _ = preprocessor.records([record], tokenization)[0]
        return examples
    is_list = isinstance(request.input, list)
    items = request.input if is_list else [request.input]
    types = set(map(type, items))
    if types == {str}:
        return preprocessor.rendered(items, tokenization)
    if types == {int} and is_list:
        return preprocessor.token_ids([items])
    if types == {list} and all(type(token) is int for ids in items for token in ids):
        return preprocessor.token_ids(items)
    raise UserError("Field 'input' should be a text, a list of token ids, or a list of either.")


def _activation(engine: InferenceEngine, request: _ClassifyRequest) -> Callable[[Floats], Floats]:
    """Return the function that vLLM would apply to the logits: a sigmoid, a softmax or none."""
    problem_type = getattr(engine.definition.base.config, "problem_type", None)
    if request.use_activation is False or problem_type == "regression":
        return np.asarray
    if len(engine.score_spec.outputs) == 1 or problem_type == "multi_label_classification":
        return special.expit
    return lambda logits: special.softmax(logits, axis=-1)


def _validate(schema: type[Schema], body: dict[str, Any]) -> Schema:
    """Return `body` as a `schema`, or raise a `UserError` that names the first bad field."""
    try:
        return schema.model_validate(body, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UserError(f"Field {field[:60]!r}: {first['msg']}.") from None


ROUTES: dict[str, Callable[[Preprocessor, dict[str, Any]], Work]] = {
    "/score": score,
    "/get_reward": get_reward,
    "/classify": classify,
    "/pooling": pooling,
}
