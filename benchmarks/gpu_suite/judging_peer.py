"""Run `transformers` on the token ids that jaxrm has left for the stage `judge`.

Each side is timed with several batch sizes, and the fastest counts. Separate texts cost the same
each, so only the first few are timed. No side renders or tokenizes.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from gpu_suite import workloads
from gpu_suite.figures import Figures, timed
from gpu_suite.peer import DEVICE, ON_GPU, waited
from gpu_suite.workloads import Ids, Workload

BATCH_TOKENS = (8192, 32768, 131072) if ON_GPU else (800, 1600, 6400)


def _load(work: Workload) -> Any:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype).to(DEVICE)


def _logits(model: Any, texts: list[Ids], labels: Ids, cache: Any = None) -> torch.Tensor:
    """Return the labels' logits after each text. Padding on the right needs no mask."""
    longest = max(map(len, texts))
    ids = torch.tensor([text + [0] * (longest - len(text)) for text in texts], device=DEVICE)
    hidden = model.get_decoder()(ids, past_key_values=cache, use_cache=cache is not None)[0]
    last = hidden[range(len(texts)), [len(text) - 1 for text in texts]]
    return last.float() @ model.get_output_embeddings().weight[labels].float().T


def _fastest(actions: dict[int, Callable[[], object]]) -> Figures:
    """Time each action, which does so many questions, and return the best for each question."""
    each = {}
    for count, action in actions.items():
        each[count] = min(timed(waited(action), repeats=2, warm_ups=int(ON_GPU))) / count
    best = min(each, key=each.__getitem__)
    return {"seconds": [each[best] * best], "work": best, "unit": "questions", "batch": best}


def _batch_sizes(texts: list[Ids]) -> list[int]:
    return [min(max(tokens // len(texts[0]), 1), len(texts)) for tokens in BATCH_TOKENS]


@torch.no_grad()
def separate(work: Workload) -> Iterator[Figures]:
    model, left = _load(work), work.left()
    score = functools.partial(_logits, model, labels=left["labels"])
    for name, by_response in left["texts"].items():
        texts = [text for response in by_response for text in response]
        first = score(texts[: workloads.CHECKED_QUESTIONS]).softmax(-1)[:, 1].tolist()
        batches = {size: functools.partial(score, texts[:size]) for size in _batch_sizes(texts)}
        side = {"side": "transformers, separate texts", "what": name}
        yield side | _fastest(batches) | {"results": {"probabilities": first}}


def _common_start(texts: list[Ids]) -> Ids:
    columns = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*texts, strict=False))
    return [ids[0] for ids in columns]


def _extended(model: Any, cache: Any, ids: Ids) -> Any:
    """Return a copy of `cache` that also holds `ids`."""
    cache = copy.deepcopy(cache)
    if ids:
        model.get_decoder()(torch.tensor([ids], device=DEVICE), past_key_values=cache)
    return cache


@torch.no_grad()
def with_kv_cache(work: Workload) -> Iterator[Figures]:
    """Compute the prompt once and each response once, and then its criteria in batches."""
    model, left = _load(work), work.left()

    def score(by_response: list[list[Ids]], size: int) -> torch.Tensor:
        starts = [_common_start([text[:-1] for text in texts]) for texts in by_response]
        prompt = _common_start(starts)
        of_prompt = _extended(model, transformers.DynamicCache(config=model.config), prompt)
        logits = []
        for start, texts in zip(starts, by_response, strict=True):
            of_response = _extended(model, of_prompt, start[len(prompt) :])
            for first in range(0, len(texts), size):
                batch = [text[len(start) :] for text in texts[first : first + size]]
                cache = copy.deepcopy(of_response)
                cache.batch_repeat_interleave(len(batch))
                logits.append(_logits(model, batch, left["labels"], cache))
        return torch.cat(logits).softmax(-1)[: workloads.CHECKED_QUESTIONS, 1]

    for name, by_response in left["texts"].items():
        count, seconds, results = len(by_response[0]), {}, {}

        def run(size: int, by_response: Any = by_response, results: Any = results) -> None:
            results["probabilities"] = score(by_response, size).tolist()

        for size in {min(size, count) for size in ((16, 200) if ON_GPU else (4, 16))}:
            seconds[size] = timed(functools.partial(run, size), repeats=1, warm_ups=int(ON_GPU))
        best = min(seconds, key=seconds.__getitem__)
        yield {
            "side": "transformers, KV cache",
            "what": name,
            "seconds": seconds[best],
            "work": count * len(by_response),
            "unit": "questions",
            "batch": best,
            "results": results,
        }


def training(work: Workload) -> Iterator[Figures]:
    """Time the gradient of separate texts with LoRA. The optimizer's update is left out."""
    import peft

    model, left = _load(work), work.left()
    peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    texts, targets = left["trained"], torch.tensor(left["targets"], device=DEVICE)

    def loss(size: int) -> torch.Tensor:
        logits = _logits(model, texts[:size], left["labels"])
        return torch.nn.functional.cross_entropy(logits, targets[:size])

    with torch.no_grad():
        results = {"loss": loss(len(texts)).item()}
    sizes = [min(size, 16 if ON_GPU else 4) for size in _batch_sizes(texts)]
    batches = {size: lambda size=size: loss(size).backward() for size in sizes}
    side = {"side": "PyTorch, separate texts", "what": "a step", "results": results}
    yield side | _fastest(batches)
