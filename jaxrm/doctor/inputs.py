"""A random Llama whose tokens are numbers, made without torch or a download."""

import concurrent.futures
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.initial import plain_links

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
"""These have the first ids. Every other id is written as itself."""


def save_llama(folder: Path, sizes: Mapping[str, int], dtype: np.dtype) -> None:
    """A classifier with one output. `sizes` are fields of its `config.json`, with `head_dim`."""
    folder.mkdir(parents=True)

    config = {
        "model_type": "llama",
        "architectures": ["LlamaForSequenceClassification"],
        "id2label": {"0": "score"},
        "tie_word_embeddings": True,
        "max_position_embeddings": 16384,
        "pad_token_id": 0,
        "eos_token_id": 1,
        **sizes,
    }
    (folder / "config.json").write_text(json.dumps(config))

    links = plain_links(ModelFolder(str(folder)), 0, with_logits=False).values()
    shapes = {name: link.their_shape for link in links for name in link.names}
    shapes["score.weight"] = (1, sizes["hidden_size"])

    def draw(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, dtype)
        uniform = np.random.default_rng(seed).random(shape, np.float32)
        return ((uniform - 0.5) * (3 * shape[1] ** -0.5)).astype(dtype)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        tensors = threads.map(draw, range(len(shapes)), shapes.values())
        save_file(dict(zip(shapes, tensors, strict=True)), folder / "model.safetensors")

    words = [*SPECIAL.values(), *map(str, range(len(SPECIAL), sizes["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def text(ids: np.ndarray) -> str:
    """What that model's tokenizer reads as `ids`."""
    return "".join(f" {i}" for i in ids)
