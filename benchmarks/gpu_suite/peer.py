"""PyTorch's sides."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.attention import flex_attention

from gpu_suite import workloads
from gpu_suite.child import Figures

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

Pairs = list[list[list[int]]]


def train(folder: str, name: str, tiny: bool, steps: int) -> Iterator[Figures]:
    """A plain `transformers` loop with fused attention and fused AdamW, in each batching."""
    _require_gpu(tiny)
    batches = json.loads(Path(folder, "batches.json").read_text())
    for batching in workloads.workload(name, tiny).peers:
        try:
            yield _train(Path(folder, "model"), batches[0], batches[steps:], batching)
        except torch.OutOfMemoryError:
            yield {"side": str(batching), "skipped": "it does not fit in the GPU's memory"}


def _train(folder: Path, first: Pairs, timed: list[Pairs], batching: workloads.Batching) -> Figures:
    import transformers

    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="sdpa"
    ).to(DEVICE)
    model.float().train()
    optimizer = torch.optim.AdamW(model.parameters(), workloads.LR, weight_decay=0, fused=True)

    def step(pairs: Pairs) -> float:
        if batching.by_length:
            pairs = sorted(pairs, key=lambda pair: max(map(len, pair)))
        total = torch.zeros((), device=DEVICE)
        for start in range(0, len(pairs), batching.pairs):
            some = pairs[start : start + batching.pairs]
            texts = [torch.tensor(ids) for pair in some for ids in pair]
            padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(DEVICE)
            # Padding on the right needs no mask, which lets SDPA take its causal flash kernel.
            # A CPU without bfloat16 instructions would take minutes over the tiny model.
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
                scores = model(padded, use_cache=False).logits.float().view(-1, 2)
            loss = -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).sum() / len(pairs)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    first_loss, seconds = step(first), []
    for pairs in timed:
        start = time.perf_counter()
        step(pairs)
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    return {"side": str(batching), "first_loss": first_loss, "seconds": seconds, "peak_gib": peak}


def attention(length: int, tiny: bool, repeats: int) -> Iterator[Figures]:
    """FlexAttention with the trees as a block mask, whose making is not timed.

    On a CPU it has no backward pass, so there the forward pass alone is run, uncompiled.
    """
    _require_gpu(tiny)
    *qkv, cotangent = (
        torch.from_numpy(x).to(DEVICE, torch.bfloat16).transpose(1, 2).contiguous()
        for x in workloads.attention_inputs(length, tiny)
    )
    qkv = [x.requires_grad_(ON_GPU) for x in qkv]
    attend = flex_attention.flex_attention
    attend = torch.compile(attend, dynamic=False) if ON_GPU else attend
    for name, row in workloads.rows(length).items():
        mask, seconds = _block_mask(torch.from_numpy(row.subtree_end).to(DEVICE)), []
        for _ in range(workloads.WARM_UPS + repeats):
            start = time.perf_counter()
            results = [attend(*qkv, block_mask=mask, enable_gqa=True)]
            if ON_GPU:
                results += torch.autograd.grad(results[0], qkv, cotangent)
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        arrays = [x.detach().transpose(1, 2).float().cpu().numpy() for x in results]
        yield {
            "side": "FlexAttention" if ON_GPU else "FlexAttention, forward only",
            "row": name,
            "seconds": seconds[workloads.WARM_UPS :],
            "sample": workloads.sample(arrays),
        }


def _block_mask(subtree_end: torch.Tensor) -> flex_attention.BlockMask:
    def sees(row: int, head: int, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < subtree_end[key])

    length = len(subtree_end)
    return flex_attention.create_block_mask(sees, None, None, length, length, device=DEVICE)


def _require_gpu(tiny: bool) -> None:
    if not tiny and not ON_GPU:
        raise RuntimeError("PyTorch finds no GPU. --tiny runs on a CPU.")
