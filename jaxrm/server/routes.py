"""From the body of a request to its work: jaxrm's own route, OpenRLHF's, and vLLM's two."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pydantic
from scipy import special

from jaxrm.data.columns import COLUMNS, column_name
from jaxrm.data.config import SpecialTokens
from jaxrm.data.example import Example, Floats
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, last_tokens
from jaxrm.inference.lines import Reduce
from jaxrm.inference.notices import IN_REQUESTS
from jaxrm.inference.options import Side
from jaxrm.inference.runners import with_own_spacing
from jaxrm.models.forward import Result
from jaxrm.server.intake import Intake, Work, validated


class _ScoreRequest(pydantic.BaseModel):
    """Without `records`, the body is itself one record."""

    records: list[Any] | None = None
    ids: bool = False
    turns: bool = False
    reduce: Reduce | None = None
    truncate: Side | None = None
    as_chat: bool | None = None
    special_tokens: SpecialTokens | None = None


def score(intake: Intake, content: dict[str, Any]) -> Work:
    """The records and the lines of `jaxrm score`."""
    request = validated(_ScoreRequest, content)
    reduce, is_single = request.reduce or intake.config.reduce, False
    lines = intake.engine.lines(ids=request.ids, reduce=reduce, turns=request.turns)
    changes = request.model_dump(include=set(IN_REQUESTS))
    if (values := request.records) is None:
        values = [{key: content[key] for key in content if key not in _ScoreRequest.model_fields}]
        is_single = True
    elif shared := sorted(key for key in content if column_name(key) in COLUMNS):
        raise UserError(f"Field {shared[0]!r} would not reach the model. Put it in each record.")
    values = [{"text": value} if isinstance(value, str) else value for value in values]
    changes["turns"] = lines.spans
    records = intake.records(values, intake.engine.tokenization_for(reduce, **changes))

    def reply(results: list[Result]) -> Any:
        each = iter(results)
        found = [lines.of_record([(e, next(each)) for e in own], of) for own, of in records]
        return found[0] if is_single else {"results": found}

    items = [lines.readouts(example) for own, _ in records for example in own]
    return Work(items, reply, reports_errors=True)


class _RewardRequest(pydantic.BaseModel):
    """A query holds its prompt. `prompts` only says where the response starts."""

    query: list[str]
    prompts: Any = None


def get_reward(intake: Intake, content: dict[str, Any]) -> Work:
    """As OpenRLHF's `serve_rm` has it."""
    engine, reduce = intake.engine, intake.config.reduce
    lines, width = engine.lines(reduce=reduce), engine.score_spec.width
    if width > 1:
        raise UserError(
            f"A reward is one number, and this model gives {width}. Use /score, or start the "
            "server with --weights."
        )
    request = validated(_RewardRequest, content)
    prompts = request.prompts if isinstance(request.prompts, list) and engine.has_head else []
    examples = intake.rendered(request.query, engine.tokenization_for(reduce), prompts)

    def reply(results: list[Result]) -> Any:
        scored = zip(examples, results, strict=True)
        rewards = [lines.of_texts(e, result)[0]["score"] for e, result in scored]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

    return Work([lines.readouts(example) for example in examples], reply)


class _ClassifyRequest(pydantic.BaseModel):
    """Fields that don't change the scores, `model` among them, are accepted and ignored."""

    input: Any = None
    messages: list[Any] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[Any] | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    # The names that `use_activation` had in earlier versions.
    activation: bool | None = None
    softmax: bool | None = None


class _PoolingRequest(_ClassifyRequest):
    task: Literal["classify", "token_classify"] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


def classify(intake: Intake, content: dict[str, Any]) -> Work:
    labels = intake.engine.score_spec.outputs

    def entry(values: Floats) -> dict[str, Any]:
        (probs,) = values
        return {"label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(probs)}

    return _vllm_work(
        intake, validated(_ClassifyRequest, content), "classify", entry, per_token=False
    )


def pooling(intake: Intake, content: dict[str, Any]) -> Work:
    request = validated(_PoolingRequest, content)
    task = request.task or intake.config.pooling_task
    per_token = intake.engine.trained.task == "token" if task == "auto" else task != "classify"

    def entry(values: Floats) -> dict[str, Any]:
        values = values if per_token else values[0]
        if request.encoding_format == "float":
            return {"object": "pooling", "data": values.tolist()}
        packed = base64.b64encode(values.astype("<f4").tobytes())
        return {"object": "pooling", "data": packed.decode()}

    return _vllm_work(intake, request, "pool", entry, per_token=per_token)


def _vllm_work(
    intake: Intake,
    request: _ClassifyRequest,
    id_prefix: str,
    entry: Callable[[Floats], dict[str, Any]],
    *,
    per_token: bool,
) -> Work:
    if not intake.engine.has_head:
        raise UserError("This model has no head to classify with. Use /score.")
    examples, activate = _vllm_examples(intake, request), _activation(intake, request)
    lengths = [len(example.texts[0].ids) for example in examples]
    if 0 <= (limit := request.truncate_prompt_tokens or -1) < max(lengths):
        raise UserError(
            f"Field 'truncate_prompt_tokens' is {limit}, but texts are cut only as the model was "
            "trained to expect. Set the server's --max-length instead."
        )

    def reply(results: list[Result]) -> Any:
        both = zip(examples, results, strict=True)
        results = [with_own_spacing(*each, intake.engine.score_spec) for each in both]
        return {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": intake.engine.name,
            "data": [{"index": i} | entry(activate(r.scores[0])) for i, r in enumerate(results)],
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
            | {"completion_tokens": 0},
        }

    items = [
        Readouts(
            example, (np.arange(length, dtype=np.int32),) if per_token else last_tokens(example)
        )
        for example, length in zip(examples, lengths, strict=True)
    ]
    return Work(items, reply)


def _vllm_examples(intake: Intake, request: _ClassifyRequest) -> list[Example]:
    if (request.input is None) == (request.messages is None):
        raise UserError("The body needs either 'input' or 'messages'.")
    tokenization = intake.engine.tokenization_for(steps=False)
    if request.messages is not None:
        flags = request.model_dump(include={"add_generation_prompt", "continue_final_message"})
        arguments = flags | (request.chat_template_kwargs or {})
        record = {"messages": request.messages, "chat_template_kwargs": arguments}
        record |= {"tools": request.tools} if request.tools else {}
        ((examples, _),) = intake.records([record], tokenization)
        return examples
    items = request.input if isinstance(request.input, list) else [request.input]
    types = set(map(type, items))
    if types == {str}:
        return intake.rendered(items, tokenization)
    if types == {int} and items is request.input:
        return intake.token_ids([items])
    if types == {list} and all(type(token) is int for ids in items for token in ids):
        return intake.token_ids(items)
    raise UserError("Field 'input' should be a text, a list of token ids, or a list of either.")


def _activation(intake: Intake, request: _ClassifyRequest) -> Callable[[Floats], Floats]:
    """vLLM's choice, which the model's `problem_type` can override."""
    asked = (request.use_activation, request.activation, request.softmax, True)
    problem = getattr(intake.engine.model.base.config, "problem_type", None)
    if not next(flag for flag in asked if flag is not None) or problem == "regression":
        return np.asarray
    if len(intake.engine.score_spec.outputs) == 1 or problem == "multi_label_classification":
        return special.expit
    return lambda logits: special.softmax(logits, axis=-1)


ROUTES: dict[str, Callable[[Intake, dict[str, Any]], Work]] = {
    "/score": score,
    "/get_reward": get_reward,
    "/classify": classify,
    "/pooling": pooling,
}
