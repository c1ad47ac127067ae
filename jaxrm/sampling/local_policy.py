"""A causal LM on this machine's mesh, from texts to texts."""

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
from jaxrm.sampling.sampler import Drawn, Sampler
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import Automaton, Stops, end_of_turn


class LocalPolicy:
    def __init__(self, engine: InferenceEngine) -> None:
        if engine.has_head:
            raise UserError(f"{engine.name} has a scoring head. Only a causal LM can generate.")
        if MeshShape.of(engine.mesh).cp > 1:
            raise UserError(
                "A model can't generate on a mesh with cp. Put those devices on tp or dp."
            )
        self.engine, self.name, self.tokenization = engine, engine.name, engine.tokenization
        self.devices = engine.mesh.size
        self._end_ids = _end_ids(engine)
        self.sampler = Sampler(engine, self._end_ids)
        self._automata: dict[Stops, tuple[Automaton, jax.Array]] = {}
        self._before = self.tokenization.tokenizer.encode("a", add_special_tokens=False)
        self._decode = functools.partial(
            self.tokenization.tokenizer.backend_tokenizer.decode, skip_special_tokens=False
        )
        self._before_text = self._decode(self._before)
        tokenizer = self.tokenization.tokenizer
        self._marks = REASONING.of(f"{tokenizer.chat_template} {list(tokenizer.get_added_vocab())}")

    def identity(self) -> dict[str, Any]:
        return self.engine.identity()

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        spec, stops = self.engine.model.spec, Stops(sampling.stop, separator, reasoning=self._marks)
        automaton, table = self._automaton(stops) if stops else (None, None)
        texts = [r.prompt for r in requests if isinstance(r.prompt, Rendered)]
        encoded, with_room = iter(self.tokenization.encode_open(texts)), {}
        prompts = [
            Prompt(next(encoded)) if isinstance(r.prompt, Rendered) else r.prompt for r in requests
        ]
        for i, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            limit = request.limit
            if spec.context_is_hard:
                limit = min(limit, spec.context - len(prompt.ids))
            if automaton:
                prompt = prompt._replace(stop_state=automaton.numbers[stops.start(request)])
            if limit > 0:
                spec.check_tokens(len(prompt.ids), int(prompt.ids.max()))
                with_room[i] = request._replace(prompt=prompt, limit=limit)
        empty = Sample(
            "", "length", 0, no_room=f"the model's context holds {spec.context:,} tokens"
        )
        found = [[empty] * request.samples for request in requests]
        if not with_room:
            return found
        drawn = self.sampler.sample(
            list(with_room.values()), sampling, table, logprobs=logprobs, keep=bool(separator)
        )
        for i, own in zip(with_room, drawn, strict=True):
            found[i] = [self._sample(one, stops, requests[i]) for one in own]
        return found

    def _automaton(self, stops: Stops) -> tuple[Automaton, jax.Array]:
        """With its table on the devices."""
        if stops not in self._automata:
            automaton = Automaton(stops, self._token_texts)
            everywhere = NamedSharding(self.engine.mesh, P())
            self._automata[stops] = automaton, jax.device_put(automaton.table, everywhere)
        return self._automata[stops]

    @functools.cached_property
    def _token_texts(self) -> list[str]:
        return [self._text([i], joins=True) for i in range(self.engine.model.spec.vocab)]

    def _text(self, ids: list[int], joins: bool) -> str:
        if not joins:
            return self._decode(ids)
        return self._decode(self._before + ids).removeprefix(self._before_text)

    def _pieces(self, ids: list[int]) -> Iterator[tuple[str, int]]:
        """The text of each token, or of those that share a character; and the tokens so far."""
        start = 0
        for count, token in enumerate(ids, 1):
            is_alone = count == start + 1
            piece = self._token_texts[token] if is_alone else self._text(ids[start:count], True)
            if count == len(ids) or not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece, count
                start = count

    def _sample(self, drawn: Drawn, stops: Stops, request: Request) -> Sample:
        ids, has_ended = drawn.ids, drawn.ids[-1] in self._end_ids
        said, finder = ids[: len(ids) - has_ended], stops.finder(request)
        whole = self._text(said, request.joins)
        for piece, count in self._pieces(said) if stops else ():
            finder.read(piece, is_token=True)
            if finder.end:
                leading = len(self._text(said, joins=True)) - len(whole)
                kept = ids[:count], drawn.logprobs[:count]
                return Sample(finder.text[leading:], finder.end, count, *kept, finder.stop)
        return Sample(whole, "stop" if has_ended else "length", len(ids), *drawn)


def _end_ids(engine: InferenceEngine) -> set[int]:
    """Those that `transformers` stops at, a turn's end, and that of a text in jaxrm's training."""
    base = engine.model.base
    path = base.folder / "generation_config.json"
    named = (read_json(path) if path.exists() else {}).get("eos_token_id", base.config.eos_token_id)
    own = base.tokenizer.eos_token_id if engine.trained.objective else None
    of_turn = base.tokenizer.get_added_vocab().get(end_of_turn(engine.tokenization))
    return {i for i in (*np.ravel(named).tolist(), own, of_turn) if i is not None}
