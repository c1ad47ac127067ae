"""Write a random Llama and random pairs, without torch."""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
WORDS = "abcdefghijklmnopqrstuvwxyz"


def save_model(
    folder: Path, hidden: int = 16, mlp: int = 22, layers: int = 1, vocab: int = 31, heads: int = 4
) -> Path:
    """Write a random Llama. Few of its default sizes are divisible by 3, 4 or 6."""
    folder.mkdir(parents=True)
    keys = hidden // 2
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {"embed_tokens": (vocab, hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        return (2 * rng.random(shape, np.float32) - 1) * hidden**-0.5 + (len(shape) == 1)

    tensors = {f"model.{name}.weight": draw(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))

    ids = {token: i for i, token in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_pairs(path: Path, count: int, seed: int = 0) -> Path:
    """Write pairs with something to learn: the chosen text mostly ends in an earlier letter."""
    rng = random.Random(seed)

    def words(most: int, ending: str = WORDS) -> str:
        return " " + " ".join([*rng.choices(WORDS, k=rng.randint(1, most)), rng.choice(ending)])

    prompts = [words(12) for _ in range(count // 2 + 1)]
    with path.open("w") as file:
        for _ in range(count):
            replies = {"chosen": words(6, WORDS[:18]), "rejected": words(6, WORDS[8:])}
            print(json.dumps({"prompt": rng.choice(prompts), **replies}), file=file)
    return path


def small_run(folder: Path) -> dict[str, object]:
    """Return the settings of a run with epochs of 5 steps, dropout, decay and validation."""
    return {
        "model.name": str(save_model(folder / "model")),
        "model.head_init": "normal",
        "model.head_dropout": 0.1,
        "data.train": str(save_pairs(folder / "train.jsonl", 23)),
        "data.valid": str(save_pairs(folder / "valid.jsonl", 3, seed=1)),
        "data.max_length": 64,
        "objective.name": "bradley_terry",
        "train.batch_size": 5,
        "train.micro_batch_tokens": 64,
        "optim.lr": 1e-3,
        "optim.warmup": 2,
        "optim.weight_decay": 0.1,
        "eval.every": 4,
        "checkpoint.every": 3,
    }
