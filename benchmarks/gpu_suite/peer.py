"""Run TRL and `transformers` as their users do, with helpers for every PyTorch side."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_suite import workloads
from gpu_suite.figures import Figures
from gpu_suite.workloads import Ids, Workload

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_STEPS = 3
"""The number of TRL's first steps that are not timed. They include texts of every length."""


def load(
    work: Workload,
    dtype: torch.dtype,
    kind: Any = transformers.AutoModelForSequenceClassification,
    **options: Any,
) -> Any:
    if not (work.tiny or ON_GPU):
        raise RuntimeError("PyTorch finds no GPU.")
    return kind.from_pretrained(work.model, dtype=dtype, device_map=DEVICE, **options)


def waited(action: Callable[[], object]) -> Callable[[], None]:
    """Return a function that calls `action` and waits for the GPU."""

    def call() -> None:
        action()
        torch.get_device_module(DEVICE).synchronize()

    return call


def mean_tokens(batches: list[list[list[Ids]]]) -> float:
    """Return how many tokens the two texts of a pair have on average."""
    sizes = [sum(map(len, pair)) for batch in batches for pair in batch]
    return sum(sizes) / len(sizes)


def trl_defaults(work: Workload) -> Iterator[Figures]:
    yield {"side": "TRL's defaults"} | _time_trl(work, load(work, torch.float32), 2 * WARM_STEPS)


def trl_tuned(work: Workload) -> Iterator[Figures]:
    """Time TRL with Liger's kernels, grouping by length, and no gradient checkpointing."""
    model = load(work, torch.float32)
    if ON_GPU:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    settings = {
        "per_device_train_batch_size": 16,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "group_by_length",
        "remove_unused_columns": False,  # The sampler needs the column of lengths.
    }
    yield {"side": "TRL tuned"} | _time_trl(work, model, workloads.STEPS, **settings)


def _time_trl(work: Workload, model: Any, steps: int, **settings: Any) -> Figures:
    """Time TRL's steps. It orders the data itself, so a step counts in pairs of mean length."""
    logs, loss = _run_trl(work, model, steps, **settings)
    seconds, tokens = (
        (logs[-1][key] - logs[WARM_STEPS - 1][key]) / (steps - WARM_STEPS)
        for key in ("time", "num_tokens")
    )
    return {
        "what": "steps",
        "seconds": [seconds],
        "work": tokens / mean_tokens(work.left()),
        "unit": "pairs",
        "results": {"loss": loss},
    }


def trl_first_step(work: Workload) -> Iterator[Figures]:
    """Time TRL's defaults with LoRA on bfloat16 weights, from the start of this process."""
    import peft

    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS")
    (log,), loss = _run_trl(work, load(work, torch.bfloat16), 1, lora)
    yield {
        "side": "TRL's defaults",
        "what": "first step",
        "seconds": [log["time"] - psutil.Process().create_time()],
        "results": {"loss": loss},
    }


def _run_trl(
    work: Workload, model: Any, steps: int, lora: Any = None, **settings: Any
) -> tuple[list[Figures], float]:
    """Return the log of each step with its time, and the loss on jaxrm's first batch."""
    import datasets
    import trl

    logs = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **given: Any) -> None:
            if "loss" in given["logs"]:  # Reading the loss has waited for the step.
                logs.append(given["logs"] | {"time": time.time()})

    pairs = datasets.Dataset.from_list(
        [
            {"chosen_ids": a, "rejected_ids": b, "length": max(len(a), len(b))}
            for batch in work.left()
            for a, b in batch
        ]
    )
    at_once = settings.setdefault("per_device_train_batch_size", 8)
    config = trl.RewardConfig(
        f"{work.scratch}/trl",
        max_steps=steps,
        learning_rate=workloads.LR,
        gradient_accumulation_steps=work.batch_size // at_once,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not ON_GPU,
        **settings,
    )
    trainer = trl.RewardTrainer(
        model,
        config,
        train_dataset=pairs,
        eval_dataset=pairs.select(range(work.batch_size)),
        callbacks=[Clock()],
        peft_config=lora,
    )
    trainer.train()
    return logs, trainer.evaluate()["eval_loss"]


@torch.no_grad()
def generate(work: Workload) -> Iterator[Figures]:
    """Time `transformers`' `generate`, and compute the log-probabilities of jaxrm's sample."""
    model = load(work, torch.bfloat16, transformers.AutoModelForCausalLM)
    prompt, sample = work.left()
    logits = model(torch.tensor([prompt + sample], device=DEVICE)).logits[0, len(prompt) - 1 : -1]
    logprobs = logits.float().log_softmax(-1)[range(len(sample)), sample].tolist()

    def draw(prompts: list[Ids], each: int, tokens: int) -> int:
        ids = torch.tensor(prompts, device=DEVICE)
        # cuDNN's attention would build a graph for each new length.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends):
            drawn = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_p=workloads.TOP_P,
                top_k=0,
                num_return_sequences=each,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
            )
        return drawn[:, ids.shape[1] :].cpu().numel()

    draw([prompt], 2, 4)
    for name, prompts, each in work.prompts(seed=2):
        start, count = time.perf_counter(), draw(prompts, each, work.new_tokens)
        yield {
            "side": "transformers",
            "what": name,
            "seconds": [time.perf_counter() - start],
            "work": count,
            "unit": "new_tokens",
            "results": {"logprobs": logprobs},
        }
