"""/score: the records and the lines of `jaxrm score`."""

from typing import Any

import pydantic

from jaxrm.data.tokenization.preparing import SpecialTokens
from jaxrm.inference.lines import Reduce
from jaxrm.inference.options import Side
from jaxrm.inference.remarks import IN_REQUESTS
from jaxrm.models.forward import Result
from jaxrm.server.intake import Intake, Work, validated


class _Request(pydantic.BaseModel):
    """Without `records`, the body is itself one record."""

    records: list[Any] | None = None
    ids: bool = False
    reduce: Reduce | None = None
    truncate: Side | None = None
    as_chat: bool | None = None
    special_tokens: SpecialTokens | None = None


def score(intake: Intake, content: dict[str, Any]) -> Work:
    request = validated(_Request, content)
    reduce, is_single = request.reduce or intake.config.reduce, False
    lines = intake.engine.lines(ids=request.ids, reduce=reduce)
    changes = request.model_dump(include=set(IN_REQUESTS))
    if (values := request.records) is None:
        values = [{key: content[key] for key in content if key not in _Request.model_fields}]
        is_single = True
    values = [{"text": value} if isinstance(value, str) else value for value in values]
    records = intake.records(values, intake.engine.preparing(reduce, **changes))

    def reply(results: list[Result]) -> Any:
        each = iter(results)
        found = [lines.of_record([(e, next(each)) for e in own], of) for own, of in records]
        return found[0] if is_single else {"results": found}

    items = [lines.readouts(example) for own, _ in records for example in own]
    return Work(items, reply, reports_errors=True)
