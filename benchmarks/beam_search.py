"""Time a beam search with and without the verifier's prefix cache.

python benchmarks/beam_search.py [--model NAME] [--prompt 500] [--steps 8] [--samples 16]

The policy and the verifier are both --model, in float32, and the verifier's head is random. So that
every search does the same work, a step is always --step-tokens tokens long. Each pair of searches
gets a prompt that neither model has seen. The first pair compiles, and is timed separately. A
search's time varies by about a quarter.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import transformers

import jaxrm
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Request, Sample
from jaxrm.sampling.rescoring import Rescorer
from jaxrm.sampling.sampler import Sampler
from jaxrm.sampling.settings import SamplingParams
from jaxrm.solving.verifier import Verifier

WORDS = "the sum of each number is then added to one half and we take what remains".split()  # noqa: SIM905
NEVER = "\N{SECTION SIGN}" * 9
"""A step separator that the policy never writes."""


def in_even_steps(policy: LocalPolicy, tokens: int) -> None:
    """Make every step of the policy `tokens` tokens long, and keep it from ending a solution."""
    policy._end_ids, policy.sampler = set(), Sampler(policy.engine, end_ids=())
    draw = policy.sample

    def sample(requests: Sequence[Request], *settings: SamplingParams | str) -> list[list[Sample]]:
        short = [request._replace(limit=min(tokens, request.limit)) for request in requests]
        return [[one._replace(end="step") for one in own] for own in draw(short, *settings)]

    policy.sample = sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    counts = {"prompt": 500, "steps": 8, "step-tokens": 16, "samples": 16, "width": 4, "repeats": 3}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    search = {"method": "beam", "samples": options.samples, "width": options.width}
    search |= {"max_new_tokens": options.steps * options.step_tokens, "step_separator": NEVER}
    rating, rate = [], Verifier.rate

    def timed_rate(*arguments: Any) -> None:
        start = time.perf_counter()
        rate(*arguments)
        rating.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Verifier, "rate", timed_rate):
        torch.manual_seed(0)
        classifier = transformers.AutoModelForSequenceClassification
        classifier.from_pretrained(options.model, num_labels=1).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
        verifier = jaxrm.Scorer(folder, dtype="float32", as_chat=False)
        # Each side has a policy of its own, or the second would find the first one's cache.
        policies = {
            side: jaxrm.Generator(options.model, dtype="float32") for side in ("cached", "anew")
        }
        for generator in policies.values():
            in_even_steps(generator._policy, options.step_tokens)
        seconds: dict[str, list[float]] = {side: [] for side in policies}
        of_verifier: dict[str, list[float]] = {side: [] for side in policies}
        for repeat in range(options.repeats + 1):
            problem = {"question": " ".join(random.Random(repeat).choices(WORDS, k=options.prompt))}
            lines = []
            for side, policy in policies.items():
                without = mock.patch.object(Rescorer, "serves", return_value=False)
                with without if side == "anew" else contextlib.nullcontext():
                    start = time.perf_counter()
                    lines += jaxrm.search(policy, verifier, [problem], **search)
                seconds[side].append(round(time.perf_counter() - start, 2))
                of_verifier[side].append(round(sum(rating), 2))
                print(f"{side}: {seconds[side][-1]} s, rating {sum(rating):.1f} s", flush=True)
                assert len(rating) == options.steps
                rating.clear()
            assert lines[0]["response"] == lines[1]["response"]
            assert abs(lines[0]["score"] - lines[1]["score"]) < 1e-3

    def lead(times: dict[str, list[float]]) -> float:
        return round(
            statistics.median(times["anew"][1:]) / statistics.median(times["cached"][1:]), 2
        )

    report = {"seconds": seconds, "lead": lead(seconds)}
    print(
        json.dumps(report | {"verifier_seconds": of_verifier, "verifier_lead": lead(of_verifier)})
    )


if __name__ == "__main__":
    main()
