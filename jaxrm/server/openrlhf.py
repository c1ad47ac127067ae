"""/get_reward, as OpenRLHF's `serve_rm` has it."""

from typing import Any

import pydantic

from jaxrm.errors import UserError
from jaxrm.models.forward import Result
from jaxrm.server.intake import Intake, Work, validated


class _Request(pydantic.BaseModel):
    """A query holds its prompt. `prompts` only says where the response starts."""

    query: list[str]
    prompts: Any = None


def get_reward(intake: Intake, content: dict[str, Any]) -> Work:
    engine, reduce = intake.engine, intake.config.reduce
    lines, width = engine.lines(reduce=reduce), engine.account.width
    if width > 1:
        raise UserError(f"A reward is one number, and this model gives {width}. Use /score.")
    request = validated(_Request, content)
    prompts = request.prompts if isinstance(request.prompts, list) and engine.has_head else []
    examples = intake.rendered(request.query, engine.preparing(reduce), prompts)

    def reply(results: list[Result]) -> Any:
        scored = zip(examples, results, strict=True)
        rewards = [lines.of_text(e.texts[0], result, 0)["score"] for e, result in scored]
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

    return Work([lines.readouts(example) for example in examples], reply)
