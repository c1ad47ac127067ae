"""A causal LM on this machine's mesh, from texts to texts."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from jaxrm.data.tokenization.texts import Rendered
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.json_files import read_json
from jaxrm.sampling.policy import Request, Sample
from jaxrm.sampling.sampler import Order, Prompt, Sampler, Tokens
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import Stops


class LocalPolicy:
    def __init__(self, engine: InferenceEngine) -> None:
        if engine.has_head:
            raise UserError(f"{engine.name} has a scoring head. Only a causal LM can generate.")
        self.engine, self.name, self.tokenization = engine, engine.name, engine.tokenization
        self._end_ids = _end_ids(engine)
        self.sampler = Sampler(engine, self._end_ids)
        self._automata: dict[Stops, np.ndarray | None] = {Stops(): None}
        self._before = self.tokenization.tokenizer.encode("a", add_special_tokens=False)
        self._decode = functools.partial(
            self.tokenization.tokenizer.backend_tokenizer.decode, skip_special_tokens=False
        )
        self._before_text = self._decode(self._before)

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        separator: str = "",
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        spec, stops = self.engine.model.spec, Stops(sampling.stop, separator)
        if stops not in self._automata:
            self._automata[stops] = stops.automaton(self._token_texts)
        texts = [r.prompt for r in requests if isinstance(r.prompt, Rendered)]
        encoded, orders = iter(self.tokenization.encode_open(texts)), {}
        for i, (prompt, record, samples, limit, draw, _) in enumerate(requests):
            prompt = Prompt(next(encoded)) if isinstance(prompt, Rendered) else prompt
            limit = min(limit, spec.context - len(prompt.ids)) if spec.context_is_hard else limit
            if limit > 0:
                orders[i] = Order(prompt, record, samples, limit, draw)
        found = [[Sample("", "length", 0)] * request.samples for request in requests]
        if not orders:
            return found
        prompts = [order.prompt.ids for order in orders.values()]
        spec.check_tokens(max(map(len, prompts)), max(int(ids.max()) for ids in prompts))
        drawn = self.sampler.sample(
            list(orders.values()),
            sampling,
            self._automata[stops],
            logprobs=logprobs,
            keep=bool(separator),
        )
        for i, own in zip(orders, drawn, strict=True):
            found[i] = [self._sample(tokens, stops, requests[i].joins) for tokens in own]
        return found

    @functools.cached_property
    def _token_texts(self) -> list[str]:
        return [self._text([i], joins=True) for i in range(self.engine.model.spec.vocab)]

    def _text(self, ids: list[int], joins: bool) -> str:
        if not joins:
            return self._decode(ids)
        return self._decode(self._before + ids).removeprefix(self._before_text)

    def _sample(self, tokens: Tokens, stops: Stops, joins: bool) -> Sample:
        ids, has_ended = tokens.ids, tokens.ids[-1] in self._end_ids
        said = ids[: len(ids) - has_ended]
        if not (cut := stops.cut(self._text(said, joins=True))):
            return Sample(
                self._text(said, joins), "stop" if has_ended else "length", len(ids), *tokens
            )

        def holds_a_stop(count: int) -> bool:
            return stops.cut(self._text(ids[:count], joins=True)) is not None

        count = len(said)
        if holds_a_stop(count - 1):  # The device misses a stop that is spelt in bytes.
            count = bisect.bisect_left(range(count), True, key=holds_a_stop)
        text, end = cut
        if not joins:
            text = text[len(self._text(said, True)) - len(self._text(said, False)) :]
        return Sample(text, end, count, ids[:count], tokens.logprobs[:count])


def _end_ids(engine: InferenceEngine) -> set[int]:
    """Those that `transformers` stops at, and the one that jaxrm's training ends texts with."""
    base = engine.model.base
    path = base.folder / "generation_config.json"
    named = (read_json(path) if path.exists() else {}).get("eos_token_id", base.config.eos_token_id)
    own = base.tokenizer.eos_token_id if engine.trained.objective else None
    return {i for i in (*np.ravel(named).tolist(), own) if i is not None}
