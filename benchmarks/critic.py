"""Time `Critic.update` against a PyTorch loop at its best batching, on the CPU.

python benchmarks/critic.py [--model NAME] [--prompts 4 --responses 8]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import jaxrm

LR, CLIP = 1e-6, 0.5
MICRO_BATCHES = (1, 2, 4)
"""The micro-batch sizes that PyTorch tries. All rollouts are equally long, so none is padded."""
Rollout = dict[str, np.ndarray]


def make_rollouts(sizes: argparse.Namespace, vocabulary: int) -> list[Rollout]:
    rng = np.random.default_rng(0)
    return [
        {
            "prompt_ids": prompt,
            "response_ids": rng.integers(vocabulary, size=sizes.response_tokens),
            "returns": rng.random(sizes.response_tokens, np.float32),
            "old_values": rng.random(sizes.response_tokens, np.float32),
        }
        for prompt in rng.integers(vocabulary, size=(sizes.prompts, sizes.prompt_tokens))
        for _ in range(sizes.responses)
    ]


def backward(model: Any, rollouts: list[Rollout], at_once: int) -> float:
    total = 0.0
    for start in range(0, len(rollouts), at_once):
        some = rollouts[start : start + at_once]
        batch = {key: torch.tensor(np.stack([one[key] for one in some])) for key in some[0]}
        ids = torch.cat([batch["prompt_ids"], batch["response_ids"][:, :-1]], dim=1)
        returns, old = batch["returns"], batch["old_values"]
        values = model(ids, use_cache=False).logits[:, -returns.shape[1] :, 0]
        held = values.clamp(old - CLIP, old + CLIP)
        errors = torch.maximum((values - returns) ** 2, (held - returns) ** 2)
        loss = errors.mean() / 2 * len(some) / len(rollouts)
        loss.backward()
        total += loss.item()
    return total


def timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def time_pytorch(model: Any, rollouts: list[Rollout]) -> tuple[float, float]:
    """Return the seconds and the loss of one update, at the micro-batch size that is fastest.

    That size is chosen by a trial on a few rollouts.
    """
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    backward(model, rollouts[:1], 1)
    trial = rollouts[: max(MICRO_BATCHES)]
    tried = {size: timed(backward, model, trial, size)[0] for size in MICRO_BATCHES}
    print(f"PyTorch on {len(trial)} rollouts, seconds by micro-batch: {tried}", flush=True)

    def update() -> float:
        optimizer.zero_grad()
        loss = backward(model, rollouts, min(tried, key=tried.__getitem__))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return timed(update)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    defaults = {"prompts": 4, "prompt-tokens": 500, "responses": 8, "response-tokens": 100}
    for name, default in (defaults | {"repeats": 2}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        arguments.model, num_labels=1, dtype=torch.float32, attn_implementation="sdpa"
    ).eval()
    rollouts = make_rollouts(arguments, model.config.vocab_size)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)
        theirs, their_loss = time_pytorch(model, rollouts)
        del model
        critic = jaxrm.Critic(folder, lr=LR, value_clip=CLIP)
        first, metrics = timed(critic.update, rollouts)
        if abs(metrics["loss"] - their_loss) > 1e-3 * their_loss:
            sys.exit(f"The loss is {metrics['loss']}, but PyTorch's is {their_loss}.")
        ours = statistics.median(
            timed(critic.update, rollouts)[0] for _ in range(arguments.repeats)
        )
    tokens = len(rollouts) * (arguments.prompt_tokens + arguments.response_tokens - 1)
    print(f"PyTorch: {theirs:.2f} s an update, for {tokens} tokens")
    print(f"jaxrm: {ours:.2f} s ({first:.2f} s with compiling), for {metrics['tokens']} tokens")
    print(f"speed-up: {theirs / ours:.2f}; sharing alone gives {tokens / metrics['tokens']:.2f}")


if __name__ == "__main__":
    main()
