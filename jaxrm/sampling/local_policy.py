"""A local policy samples texts from a causal LM that jaxrm has loaded on a mesh."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.data.tokenization.reasoning import REASONING
from jaxrm.data.tokenization.texts import Rendered
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.json_files import read_json
from jaxrm.parallel.sharding import MeshShape
from jaxrm.sampling.policy import Prompt, Request, Sample
from jaxrm.sampling.sampler import SampledTokens, Sampler
from jaxrm.sampling.settings import SamplingParams
from jaxrm.sampling.stops import StopAutomaton, Stops, end_of_turn


class LocalPolicy:
    """This `Policy` tokenizes prompts, runs a `Sampler`, and decodes the samples."""

    def __init__(self, engine: InferenceEngine) -> None:
        if engine.definition.head:
            raise UserError(f"{engine.name} has a scoring head. Only a causal LM can generate.")
        if MeshShape.of(engine.mesh).cp > 1:
            raise UserError(
                "A model can't generate on a mesh with cp. Put those devices on tp or dp."
            )
        self.engine = engine
        self.name = engine.name
        self.tokenization = engine.tokenization
        self.devices = engine.mesh.size
        self._end_ids = _end_ids(engine)
        self.sampler = Sampler(engine, self._end_ids)
        self._automata: dict[Stops, tuple[StopAutomaton, jax.Array]] = {}
        self._dummy_ids = self.tokenization.tokenizer.encode("a", add_special_tokens=False)
        self._decode = functools.partial(
            self.tokenization.tokenizer.backend_tokenizer.decode, skip_special_tokens=False
        )
        self._dummy_text = self._decode(self._dummy_ids)
        tokenizer = self.tokenization.tokenizer
        self._reasoning_tags = REASONING.of(
            f"{tokenizer.chat_template} {list(tokenizer.get_added_vocab())}"
        )

    def identity(self) -> dict[str, Any]:
        return self.engine.identity() | {"--matmul": self.engine.definition.config.matmul}

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        spec = self.engine.definition.spec
        stops = Stops(sampling.stop, separator, reasoning=self._reasoning_tags)
        automaton, table = self._automaton(stops) if stops else (None, None)
        texts = [r.prompt for r in requests if isinstance(r.prompt, Rendered)]
        encoded = iter(self.tokenization.encode_open(texts))
        fitting = {}
        prompts = [
            Prompt(next(encoded)) if isinstance(r.prompt, Rendered) else r.prompt for r in requests
        ]
        for i, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            limit = request.limit
            if spec.context_is_hard:
                limit = min(limit, spec.context - len(prompt.ids))
            if automaton:
                prompt = prompt._replace(stop_state=automaton.state_ids[stops.start(request)])
            if limit > 0:
                spec.check_tokens(len(prompt.ids), int(prompt.ids.max()))
                fitting[i] = request._replace(prompt=prompt, limit=limit)
        empty = Sample(
            "", "length", 0, no_room=f"the model's context holds {spec.context:,} tokens"
        )
        samples = [[empty] * request.samples for request in requests]
        if not fitting:
            return samples
        drawn = self.sampler.sample(
            list(fitting.values()),
            sampling,
            table,
            logprobs=logprobs,
            cache_outputs=bool(separator),
        )
        for i, outputs in zip(fitting, drawn, strict=True):
            samples[i] = [self._to_sample(output, stops, requests[i]) for output in outputs]
        return samples

    def _automaton(self, stops: Stops) -> tuple[StopAutomaton, jax.Array]:
        """Return the automaton for `stops`, and its table on the devices."""
        if stops not in self._automata:
            automaton = StopAutomaton(stops, self._token_texts)
            everywhere = NamedSharding(self.engine.mesh, P())
            self._automata[stops] = automaton, jax.device_put(automaton.table, everywhere)
        return self._automata[stops]

    @functools.cached_property
    def _token_texts(self) -> list[str]:
        return [self._text([i], joins=True) for i in range(self.engine.definition.spec.vocab)]

    def _text(self, ids: list[int], joins: bool) -> str:
        """Decode `ids`. `joins` puts a dummy token first, so that a leading space is kept."""
        if not joins:
            return self._decode(ids)
        return self._decode(self._dummy_ids + ids).removeprefix(self._dummy_text)

    def _pieces(self, ids: list[int]) -> Iterator[tuple[str, int]]:
        """Yield each token's text and the count so far. A split character joins its tokens."""
        start = 0
        for count, token in enumerate(ids, 1):
            is_alone = count == start + 1
            piece = self._token_texts[token] if is_alone else self._text(ids[start:count], True)
            if count == len(ids) or not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece, count
                start = count

    def _to_sample(self, drawn: SampledTokens, stops: Stops, request: Request) -> Sample:
        """Decode the sampled tokens, and cut them at the first stop text or step separator."""
        ids = drawn.ids
        has_ended = ids[-1] in self._end_ids
        text_ids = ids[:-1] if has_ended else ids
        finder = stops.finder(request)
        whole = self._text(text_ids, request.joins)
        for piece, count in self._pieces(text_ids) if stops else ():
            finder.read(piece, is_token=True)
            if finder.end:
                leading = len(self._text(text_ids, joins=True)) - len(whole)
                text, logprobs = finder.text[leading:], drawn.logprobs[:count]
                return Sample(text, finder.end, count, ids[:count], logprobs, finder.stop)
        return Sample(whole, "stop" if has_ended else "length", len(ids), ids, drawn.logprobs)


def _end_ids(engine: InferenceEngine) -> set[int]:
    """Return the ids that end a sample.

    They are those at which `transformers` stops, the chat template's end of turn, and for a model
    that jaxrm trained, the EOS that ended its training texts.
    """
    base = engine.definition.base
    path = base.folder / "generation_config.json"
    configured = (read_json(path) if path.exists() else {}).get(
        "eos_token_id", base.config.eos_token_id
    )
    trained_eos = base.tokenizer.eos_token_id if engine.trained.objective else None
    turn_end = base.tokenizer.get_added_vocab().get(end_of_turn(engine.tokenization))
    return {i for i in (*np.ravel(configured).tolist(), trained_eos, turn_end) if i is not None}
