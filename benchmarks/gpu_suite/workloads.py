"""The models, pairs and rows that the sides share, at full size and at a size for a CPU."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
TINY = dict(zip(LLAMA_1B, (512, 64, 128, 2, 4, 2, 16), strict=True))
EXPERTS = LLAMA_1B | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForSequenceClassification"],
    "vocab_size": 32768,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5TextForSequenceClassification"],
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
TINY_PARTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
LR = 1e-6
WARM_UPS = 2
"""Calls of attention that are not timed. JAX compiles a process's first Pallas program twice."""

# Token counts in 500 pairs of hh-rlhf's helpful-base set, at these quantiles.
QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 1)
HH_LENGTHS = (
    (14, 19, 43, 103, 185, 291, 409, 577, 793),
    (3, 12, 24, 44, 73, 128, 227, 258, 476),
    (1, 9, 17, 31, 61, 96, 163, 214, 349),
)
PARTS = ("prompt", "chosen", "rejected")


def hh_lengths(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(round(np.interp(rng.random(), QUANTILES, part)) for part in HH_LENGTHS)


class Batching(NamedTuple):
    pairs: int
    by_length: bool = False

    def __str__(self) -> str:
        return f"transformers, {self.pairs} at a time" + ", sorted by length" * self.by_length


@dataclasses.dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    """Its `config.json`."""
    lengths: tuple[int, ...] | None
    """Of every pair's parts. None draws them as in hh-rlhf."""
    max_length: int
    batch: int
    steps: int
    peers: tuple[Batching, ...]
    loss_tolerance: float
    """What bfloat16 may move the first loss by, which is more over fewer pairs."""
    also: tuple[str, ...] = ()
    """Other sides of jaxrm's own."""


WORKLOADS = {
    "hh": Workload(
        LLAMA_1B, None, 1024, 128, 6, (Batching(8), Batching(16, True), Batching(4)), 0.01
    ),
    "long": Workload(LLAMA_1B, (6000, 2000, 2000), 8000, 4, 3, (Batching(1),), 0.03),
    "experts": Workload(
        EXPERTS, None, 1024, 128, 3, (Batching(16, True),), 0.03, also=("ours.train_portably",)
    ),
    "hybrid": Workload(HYBRID, (6000, 2000, 2000), 8000, 4, 2, (Batching(1),), 0.03),
}


def workload(name: str, tiny: bool) -> Workload:
    full = WORKLOADS[name]
    if not tiny:
        return full
    lengths = full.lengths and tuple(length // 40 for length in full.lengths)
    model = full.model | TINY | TINY_PARTS.get(full.model.get("model_type"), {})
    return dataclasses.replace(full, model=model, lengths=lengths, batch=4, steps=2)


class Row(NamedTuple):
    positions: np.ndarray
    subtree_end: np.ndarray


def rows(length: int) -> dict[str, Row]:
    """One pair whose texts share three quarters, and as many pairs like hh-rlhf's as fit."""
    rng, reply = np.random.default_rng(0), length // 5
    return {
        "one pair": _row(length, [(length - 2 * reply, reply, reply)]),
        "hh pairs": _row(length, [hh_lengths(rng) for _ in range(length // 16)]),
    }


def _row(length: int, pairs: list[tuple[int, ...]]) -> Row:
    row, at = Row(np.zeros(length, np.int32), np.arange(1, length + 1, dtype=np.int32)), 0
    for prompt, *replies in pairs:
        size = prompt + sum(replies)
        if at + size <= length:
            for depth, count, reach in [(0, prompt, size), *((prompt, n, n) for n in replies)]:
                row.positions[at : at + count] = depth + np.arange(count)
                row.subtree_end[at : at + count] = at + reach
                at += count
    return row


def attention_inputs(length: int, tiny: bool) -> list[np.ndarray]:
    """Queries, keys, values and the cotangent, as (row, token, head, size)."""
    rng, model = np.random.default_rng(0), TINY if tiny else LLAMA_1B
    heads, kv_heads = model["num_attention_heads"], model["num_key_value_heads"]
    shapes = [(1, length, n, LLAMA_1B["head_dim"]) for n in (heads, kv_heads, kv_heads, heads)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def sample(arrays: list[np.ndarray]) -> list[list[float]]:
    """Enough of each result to tell whether two sides computed the same."""
    return [array.ravel()[:: array.size // 997 | 1].tolist() for array in arrays]
