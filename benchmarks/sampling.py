"""Many samples of one prompt: jaxrm against `transformers`' `generate`, in turn, in float32.

python benchmarks/sampling.py [--model NAME] [--prompt 500] [--samples 16] [--tokens 48]

Neither side may stop early, and each call has a prompt that it has not seen. A first call, which
compiles, is timed apart.
"""

import argparse
import json
import statistics
import time

import numpy as np
import torch
import transformers

from jaxrm.inference.engine import InferenceEngine
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.sampler import Sampler
from jaxrm.sampling.settings import Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"prompt": 500, "samples": 16, "tokens": 48, "repeats": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sampler = Sampler(InferenceEngine(options.model, dtype="float32"), end_ids=())
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    count, most = options.samples, options.tokens

    def ours(ids: np.ndarray) -> int:
        sampling = Sampling(max_new_tokens=most, temperature=0.8, batch_size=count)
        (samples,) = sampler.sample([Request(Prompt(ids), 0, count, most)], sampling)
        return sum(len(sample.ids) for sample in samples)

    def theirs(ids: np.ndarray) -> int:
        lengths = {"min_new_tokens": most, "max_new_tokens": most, "num_return_sequences": count}
        prompt = torch.tensor(ids, dtype=torch.long)[None]
        found = model.generate(prompt, do_sample=True, temperature=0.8, top_k=0, **lengths)
        return found[:, len(ids) :].numel()

    rng, seconds = np.random.default_rng(0), {"jaxrm": [], "transformers": []}
    for _ in range(options.repeats + 1):
        ids = rng.integers(100, 1000, options.prompt, np.int32)
        for times, side in zip(seconds.values(), (ours, theirs), strict=True):
            start = time.perf_counter()
            assert side(ids) == count * most
            times.append(round(time.perf_counter() - start, 2))
    medians = [statistics.median(times[1:]) for times in seconds.values()]
    print(json.dumps(seconds | {"lead": round(medians[1] / medians[0], 2)}))


if __name__ == "__main__":
    main()
