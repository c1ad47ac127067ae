"""From records to prompts, and from prompts to a model's text."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrm.data import chat, sources
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts import unused
from jaxrm.data.layouts.context import Context
from jaxrm.data.record import Record, column_name
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.sampler import Prompt, Sampler, Sampling
from jaxrm.json_files import read_json

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "messages", "question", "text")


class Generator:
    def __init__(self, engine: InferenceEngine, sampling: Sampling) -> None:
        if engine.has_head:
            raise UserError(f"{engine.name} has a scoring head. Only a causal LM can generate.")
        self.engine, self.sampling = engine, sampling
        self._stops = _stop_ids(engine)
        self._samplers: dict[Any, Sampler] = {}

    def read(self, records: Any, **options: Any) -> list[Prompt]:
        """Any of PROMPT_COLUMNS, unless the model's extension reads records in its own way."""
        if extension := self.engine.model.extension:
            return extension.prompts(self.engine, records, **options)
        return list(_plain_prompts(records, self.engine.tokenization))

    def generate(self, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
        """For each prompt: its continuation's `text` and `ids`, and whether it `stopped` itself."""
        if not prompts:
            raise UserError("There is no prompt to continue.")
        longest = max(len(prompt.ids) for prompt in prompts)
        largest_id = max(int(prompt.ids.max()) for prompt in prompts)
        spec, most = self.engine.model.spec, self.sampling.max_new_tokens
        if spec.context_is_hard and longest + most > spec.context:
            raise UserError(
                f"A prompt of {longest} tokens and {most} new ones pass this model's limit of "
                f"{spec.context}. Lower --max-new-tokens, or shorten the prompt."
            )
        spec.check_tokens(longest, largest_id)
        forward = self.engine.forward(longest)
        if forward not in self._samplers:
            sampler = Sampler(forward, self.engine.weights, self._stops, self.sampling)
            self._samplers[forward] = sampler
        return [self._line(ids) for ids in self._samplers[forward].generate(prompts)]

    def _line(self, ids: list[int]) -> dict[str, Any]:
        stopped = ids[-1] in self._stops
        text = self.engine.tokenization.tokenizer.decode(ids[: len(ids) - stopped])
        return {"text": text, "stopped": stopped, "ids": ids}


def _plain_prompts(records: Any, tokenization: Tokenization) -> Iterator[Prompt]:
    warned: set[str] = set()
    for item in sources.find(records, "any"):
        for record in item.source.records(
            lambda row: len({*map(column_name, row)} & {*PROMPT_COLUMNS})
        ):
            yield Prompt(_encode(record, tokenization, warned))


def _encode(record: Record, tokenization: Tokenization, warned: set[str]) -> np.ndarray:
    if not (name := record.first_of(PROMPT_COLUMNS)):
        raise record.error(f"there is no prompt: expected one of {', '.join(PROMPT_COLUMNS)}")
    content, context, arguments = chat.content(record, name), Context(record), {}
    if context or isinstance(content, list) or tokenization.settings.as_chat:
        content = context.before(chat.as_turns(content, "user"))
        arguments = context.template_arguments()
    try:
        ids = tokenization.encode_prompt(content, arguments)
    except UserError as error:
        raise record.field_error(name, f"can't be used. {error}") from None
    limit = tokenization.settings.max_length
    if not 0 < len(ids) <= limit:
        raise record.field_error(name, f"has {len(ids)} tokens, not 1 to {limit} (--max-length)")
    draft = Draft([DraftText(content, "")], template_arguments=arguments)
    found = unused.columns(record, [draft], unused.PROMPT_PARTS)
    warnings = [f"The column {name!r} does not reach the model" for name in found]
    if isinstance(content, list):
        warnings += tokenization.prompt_omissions(content, arguments)
    for message in sorted({*warnings} - warned):
        warned.add(message)
        logger.warning("%s: %s.", record.where, message)
    return ids


def _stop_ids(engine: InferenceEngine) -> set[int]:
    """Those that `transformers` stops at, and the one that jaxrm's training ends texts with."""
    base = engine.model.base
    path = base.folder / "generation_config.json"
    named = (read_json(path) if path.exists() else {}).get("eos_token_id", base.config.eos_token_id)
    own = base.tokenizer.eos_token_id if engine.trained.objective else None
    return {*np.ravel(named).tolist(), own} - {None}
