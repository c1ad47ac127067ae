"""Models with random weights, for families that have no small pretrained one."""

from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B's layers at half their width, and 16 of its 24.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    # Qwen3-30B-A3B's layers at a quarter of their width, with 32 of its 128 experts, 4 chosen.
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "moe_intermediate_size": 192,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
}
"""Fields of a `config.json`. Each takes SmolLM2's tokenizer, and so the same batches."""
