"""This module continues the prompts of records, for `jaxrm generate` and `jaxrm.Generator`."""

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
from jaxrm.loading.options import ComputeType, Quantize
from jaxrm.models.config import Matmul
from jaxrm.nn.attention import AttentionChoice
from jaxrm.remote import is_url
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Policy, Prompt, Request, Sample
from jaxrm.sampling.prompts import PromptReader, identity, records_of
from jaxrm.sampling.server_policy import ServerPolicy
from jaxrm.sampling.settings import SERVER_TIMEOUT, SampleCount, SamplingParams
from jaxrm.sections import Amount

logger = logging.getLogger(__name__)

PROMPT_COLUMNS = ("prompt", "messages", "question", "text", "problem")
_SAMPLES_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateParams(SamplingParams):
    """These are the parameters of `generate`."""

    temperature: Amount | None = None  # type: ignore[assignment]
    """The sampling temperature. The default is 0, which is greedy, or 1 if you give --top-p,
    --top-k or an --n above 1."""
    n: SampleCount | None = None
    """How many samples to draw for each prompt. With this flag, each line holds lists."""
    ids: bool = False
    """Also print the new token ids."""
    logprobs: bool = False
    """Also print each new token's log-probability, before temperature and filters."""
    continue_final_message: bool | None = None
    """For a chat that ends with an assistant's turn: true continues that turn, and false starts
    another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("n")
        if self.temperature is None:
            is_random = self.top_p < 1 or self.top_k > 0 or (self.n or 1) > 1
            object.__setattr__(self, "temperature", float(is_random))


class _RecordPrompt(NamedTuple):
    """This is a record's prompt, with what its output line and any error need."""

    prompt: Rendered | Prompt
    length: int
    continues: bool
    identity: dict[str, Any]
    where: str = ""


class Generator:
    """A generator samples text from a causal LM, which jaxrm loads or a server runs.

    Args:
        model: An export, a run folder, a checkpoint or a hub id, or the URL of an OpenAI-compatible
            completions server. A server's key is read from OPENAI_API_KEY.
        tokenizer: For a server, the folder or hub id of the model that it serves. Chats need this
            for their template.
        served_model: For a server with several models, the name of the one to use.
        timeout: For how many seconds a request to a server is retried.
        mesh: The sizes of the mesh axes, as in "dp=2,tp=4". One may be -1. "auto" replicates a
            model that fits on one device.
        cpu_devices: How many devices to emulate on the CPU.
        dtype: The compute type: "auto", "float32", "bfloat16" or "float16".
        max_length: The most tokens in a prompt. The default is what the model trained with.
        base: The model that a state dict belongs to, or where an adapter's base model is now.
        quantize: "nf4" or "none": how the base model was held when an adapter was trained outside
            jaxrm.
        matmul: With "fp8", the layers' GEMMs run in FP8. That changes logits noticeably.
        attention: The attention backend. The default is "auto", or for a checkpoint the backend
            that its run used.
        as_chat: Whether a plain prompt is rendered as a user's turn in a chat. The default is as in
            training.
        allow_omissions: Whether to go on without a part of a record that can't reach the model,
            instead of raising an error. The default is as in training.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        tokenizer: str | Path | None = None,
        served_model: str | None = None,
        timeout: float = SERVER_TIMEOUT,
        mesh: str = "auto",
        cpu_devices: int | None = None,
        dtype: ComputeType = "auto",
        max_length: int | None = None,
        base: str | None = None,
        quantize: Quantize | None = None,
        matmul: Matmul = "default",
        attention: AttentionChoice | None = None,
        as_chat: bool | None = None,
        allow_omissions: bool | None = None,
    ) -> None:
        self._policy = open_policy(
            model,
            tokenizer=tokenizer,
            served_model=served_model,
            timeout=timeout,
            mesh=mesh,
            cpu_devices=cpu_devices,
            dtype=dtype,
            max_length=max_length,
            base=base,
            quantize=quantize,
            matmul=matmul,
            attention=attention,
            as_chat=as_chat,
            allow_omissions=allow_omissions,
        )

    def generate(
        self,
        records: Any,
        *,
        n: int | None = None,
        max_new_tokens: int = 64,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        batch_size: int | None = None,
        columns: str = "",
        skip_long_prompts: bool = False,
        ids: bool = False,
        logprobs: bool = False,
        continue_final_message: bool | None = None,
    ) -> list[dict[str, Any]]:
        """Continue the prompt of each record.

        Args:
            records: A list of prompts or of dicts, a file, a glob, a folder or a hub data set. A
                record has a prompt, messages, a question, a problem or a text.
            n: How many samples to draw for each prompt. With it, each result holds lists.
            max_new_tokens: The most tokens to add to a prompt.
            temperature: The sampling temperature. The default is 0, which is greedy, or 1 if you
                give `top_p`, `top_k` or an `n` above 1.
            top_p: Sample only from the likeliest tokens whose probabilities add up to this.
            top_k: Sample only from this many of the likeliest tokens. 0 means no limit.
            stop: A text, or several, at which a sample ends. It is left out of the sample.
            seed: The random seed. Samples don't depend on the batch size or the mesh.
            batch_size: How many samples are drawn at once over all devices, or how many requests a
                server gets at once. The default is 16 for each device.
            columns: Your own names for the columns, as in "question=task,answer=gold". "document="
                ignores that column.
            skip_long_prompts: Give an empty text for a prompt that fills the model's context,
                instead of raising an error.
            ids: Whether to return the new token ids too. A server can't give them.
            logprobs: Whether to return each new token's log-probability, before the temperature and
                the filters.
            continue_final_message: For a chat that ends with an assistant's turn, True continues
                that turn and False starts another.

        Returns:
            A dict for each record, as `jaxrm generate` prints it. It has `text` (or `texts`, with
            `n`) and `stopped`, and `id`, `ids` and `logprobs` where they apply.
        """
        settings = GenerateParams.from_mapping(locals())
        if isinstance(records, list) and not records:
            return []
        return list(generate_lines(self._policy, records, settings))


def open_policy(name: str | Path, **options: Any) -> Policy:
    """Open a server if `name` is a URL, and otherwise load the model.

    `options` are those of `ServerPolicy` or of `InferenceEngine`. None stands for the default.
    """
    options = {key: value for key, value in options.items() if value is not None}
    if is_url(name):
        given = (key for key in ("base", "quantize", "matmul") if key in options)
        if local_only := [key for key in given if options[key] != "default"]:
            raise UserError(
                f"--{local_only[0]} is for a model that jaxrm loads, and {name} is a server."
            )
        wanted = ("tokenizer", "served_model", "timeout", "as_chat", "allow_omissions")
        return ServerPolicy(str(name), **{key: options[key] for key in wanted if key in options})
    if server_only := [key for key in ("tokenizer", "served_model") if key in options]:
        raise UserError(
            f"--{server_only[0].replace('_', '-')} is for a server, and {name} is no URL."
        )
    options.pop("timeout", None)
    engine = InferenceEngine(name, **options)
    engine.arrange_for_generation()
    return LocalPolicy(engine)


def generate_lines(
    policy: Policy, records: Any, settings: GenerateParams
) -> Iterator[dict[str, Any]]:
    """Yield an output line for each record. All records are checked before any is sampled."""
    items = _read_prompts(policy, records, settings)
    limit = settings.max_new_tokens
    count = settings.n or 1
    if not items:
        raise UserError("There is no prompt to continue.")
    if isinstance(policy, LocalPolicy):
        spec = policy.engine.definition.spec
        longest = max(item.length for item in items)
        if spec.context_is_hard and longest + limit > spec.context:
            raise UserError(
                f"A prompt of {longest} tokens and {limit} new ones pass this model's limit of "
                f"{spec.context}. Lower --max-new-tokens, or shorten the prompt."
            )
    elif settings.ids:
        raise UserError("--ids needs a model that jaxrm loads. A server gives only text.")
    chunk_size = max(_SAMPLES_AT_ONCE // count, settings.total_batch_size(policy.devices))
    for start in range(0, len(items), chunk_size):
        chunk = items[start : start + chunk_size]
        requests = [
            Request(item.prompt, number, count, limit, joins=item.continues, where=item.where)
            for number, item in enumerate(chunk, start)
        ]
        drawn = policy.sample(requests, settings, logprobs=settings.logprobs)
        if len(chunk) == len(items) and all(samples[0].no_room for samples in drawn):
            raise UserError(f"Every prompt is too long. {chunk[0].where}: {drawn[0][0].no_room}")
        for item, samples in zip(chunk, drawn, strict=True):
            if cause := samples[0].no_room:
                settings.refuse_long_prompt(item.where, cause)
                logger.warning("%s: its text is empty, as it is too long: %s", item.where, cause)
            yield item.identity | _line(samples, settings)


def _read_prompts(policy: Policy, records: Any, settings: GenerateParams) -> list[_RecordPrompt]:
    if isinstance(policy, LocalPolicy) and (extension := policy.engine.definition.extension):
        if settings.columns:
            raise UserError("--columns does not apply to a document encoder.")
        prompts = extension.prompts(policy.engine, records)
        return [_RecordPrompt(prompt, len(prompt.ids), False, fields) for prompt, fields in prompts]
    reader = PromptReader(policy.tokenization, settings.continue_final_message)
    items = []
    for record in records_of(records, PROMPT_COLUMNS, parse_renames(settings.columns)):
        if not (name := record.first_of(PROMPT_COLUMNS)):
            raise record.error(f"there is no prompt: expected one of {', '.join(PROMPT_COLUMNS)}")
        opened = reader.read(record, name, chat.content(record, name))
        items.append(
            _RecordPrompt(
                opened.rendered, opened.length, opened.continues, identity(record), record.where
            )
        )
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
