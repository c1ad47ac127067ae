"""Continue the prompts of records, from Python."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrm.data import chat
from jaxrm.data.layouts.base import parse_renames
from jaxrm.data.tokenization.texts import Rendered
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.options import LoadOptions
from jaxrm.remote import is_url
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Policy, Prompt, Request, Sample
from jaxrm.sampling.prompts import PromptReader, identity, records_of
from jaxrm.sampling.server_policy import ServerPolicy
from jaxrm.sampling.settings import Sampling, check_count

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "messages", "question", "text", "problem")
_SAMPLES_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateParams(Sampling):
    temperature: float | None = None  # type: ignore[assignment]
    """0 is greedy. That is the default, but it is 1 with --top-p, --top-k or an --n above 1."""
    n: int | None = None
    """Draw so many samples for each prompt. A line then has lists."""
    ids: bool = False
    """Also print the new token ids."""
    logprobs: bool = False
    """Also print each new token's log-probability, before temperature and filters."""
    continue_final_message: bool | None = None
    """If a chat's last turn is the assistant's, continue it (true) or start another (false)."""

    def __post_init__(self) -> None:
        check_count("--n", 1 if self.n is None else self.n)
        if self.temperature is None:
            is_random = self.top_p < 1 or self.top_k > 0 or (self.n or 1) > 1
            object.__setattr__(self, "temperature", float(is_random))
        super().__post_init__()


class _Item(NamedTuple):
    prompt: Rendered | Prompt
    length: int
    continues: bool
    identity: dict[str, Any]
    where: str = ""


class Generator:
    """A causal LM on a mesh, or the URL of an OpenAI-compatible completions server.

    For a server, `tokenizer` names the served model's files, which chats need. It is asked again
    for `timeout` seconds. `options` are the fields of `LoadOptions`, which `Scorer` takes too.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        tokenizer: str | Path | None = None,
        served_model: str | None = None,
        timeout: float = 600,
        **options: Any,
    ) -> None:
        loading = LoadOptions.among(LoadOptions(**options))
        self._policy = open_policy(
            model, tokenizer=tokenizer, served_model=served_model, timeout=timeout, **loading
        )

    def generate(self, records: Any, **options: Any) -> list[dict[str, Any]]:
        """The lines that `jaxrm generate` prints. `options` are its flags, as in `n=4, top_p=0.9`.

        `records` names a source, or is a list of records. A string in a list is a prompt.
        """
        if isinstance(records, list) and not records:
            return []
        return list(lines(self._policy, records, GenerateParams.of(options)))


def open_policy(name: str | Path, **options: Any) -> Policy:
    """`options` are `ServerPolicy`'s for a URL, and else `InferenceEngine`'s. None is no option."""
    options = {key: value for key, value in options.items() if value is not None}
    if is_url(name):
        if own := [key for key in ("base", "quantize") if key in options]:
            raise UserError(f"--{own[0]} is for a model that jaxrm loads, and {name} is a server.")
        wanted = ("tokenizer", "served_model", "timeout", "as_chat", "allow_omissions")
        return ServerPolicy(str(name), **{key: options[key] for key in wanted if key in options})
    if theirs := [key for key in ("tokenizer", "served_model") if key in options]:
        raise UserError(f"--{theirs[0].replace('_', '-')} is for a server, and {name} is no URL.")
    options.pop("timeout", None)
    engine = InferenceEngine(name, **options)
    engine.arrange_for_generation()
    return LocalPolicy(engine)


def lines(policy: Policy, records: Any, settings: GenerateParams) -> Iterator[dict[str, Any]]:
    """Every record is read before anything is drawn."""
    items, most, count = _read(policy, records, settings), settings.max_new_tokens, settings.n or 1
    if not items:
        raise UserError("There is no prompt to continue.")
    if isinstance(policy, LocalPolicy):
        spec, longest = policy.engine.model.spec, max(item.length for item in items)
        if spec.context_is_hard and longest + most > spec.context:
            raise UserError(
                f"A prompt of {longest} tokens and {most} new ones pass this model's limit of "
                f"{spec.context}. Lower --max-new-tokens, or shorten the prompt."
            )
    elif settings.ids:
        raise UserError("--ids needs a model that jaxrm loads. A server gives only text.")
    window = max(_SAMPLES_AT_ONCE // count, settings.total_batch_size(policy.devices))
    for start in range(0, len(items), window):
        some = items[start : start + window]
        requests = [
            Request(item.prompt, number, count, most, joins=item.continues, where=item.where)
            for number, item in enumerate(some, start)
        ]
        drawn = policy.sample(requests, settings, logprobs=settings.logprobs)
        if len(some) == len(items) and all(samples[0].no_room for samples in drawn):
            raise UserError(f"Every prompt is too long. {some[0].where}: {drawn[0][0].no_room}")
        for item, samples in zip(some, drawn, strict=True):
            if cause := samples[0].no_room:
                settings.refuse_long_prompt(item.where, cause)
                logger.warning("%s: its text is empty, as it is too long: %s", item.where, cause)
            yield item.identity | _line(samples, settings)


def _read(policy: Policy, records: Any, settings: GenerateParams) -> list[_Item]:
    if isinstance(policy, LocalPolicy) and (extension := policy.engine.model.extension):
        if settings.columns:
            raise UserError("--columns does not apply to a document encoder.")
        found = extension.prompts(policy.engine, records)
        return [_Item(prompt, len(prompt.ids), False, given) for prompt, given in found]
    reader, items = PromptReader(policy.tokenization, settings.continue_final_message), []
    for record in records_of(records, PROMPT_COLUMNS, parse_renames(settings.columns)):
        if not (name := record.first_of(PROMPT_COLUMNS)):
            raise record.error(f"there is no prompt: expected one of {', '.join(PROMPT_COLUMNS)}")
        opening = reader.read(record, name, chat.content(record, name))
        prompt = opening.rendered, opening.length, opening.continues
        items.append(_Item(*prompt, identity(record), record.where))
    return items


def _line(samples: Sequence[Sample], settings: GenerateParams) -> dict[str, Any]:
    line: dict[str, list[Any]] = {
        "texts" if settings.n else "text": [sample.after() for sample in samples],
        "stopped": [sample.end == "stop" for sample in samples],
    }
    for name in ("ids", "logprobs"):
        if getattr(settings, name):
            line[name] = [list(getattr(sample, name)) for sample in samples]
    return line if settings.n else {name: values[0] for name, values in line.items()}
