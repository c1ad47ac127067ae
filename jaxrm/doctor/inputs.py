"""This module makes a random model whose tokens are numbers, without torch or a download."""

import concurrent.futures
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.reading.initial import dense_mappings

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
"""The special tokens, which have the first ids. Every other token is its id in digits."""


def save_model(folder: Path, settings: Mapping[str, Any], dtype: np.dtype) -> None:
    """Save a classifier with one output. It is a Llama, unless `settings` change its config."""
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForSequenceClassification"],
        "id2label": {"0": "score"},
        "tie_word_embeddings": True,
        "max_position_embeddings": 16384,
        "pad_token_id": 0,
        "eos_token_id": 1,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_weights(folder, dtype)
    words = [*SPECIAL.values(), *map(str, range(len(SPECIAL), settings["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))


def save_weights(folder: Path, dtype: np.dtype) -> None:
    """Save random weights for the causal LM or the classifier whose config is in `folder`."""
    model = ModelFolder(str(folder))
    links = dense_mappings(model, 0, with_logits=model.task == "causal").values()
    shapes = {name: link.hf_shape for link in links for name in link.names}
    if model.task == "sequence":
        shapes["score.weight"] = (model.config.num_labels, model.spec.hidden)

    def draw(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, dtype)
        uniform = np.random.default_rng(seed).random(shape, np.float32)
        return ((uniform - 0.5) * (3 * shape[-1] ** -0.5)).astype(dtype)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        tensors = threads.map(draw, range(len(shapes)), shapes.values())
        save_file(dict(zip(shapes, tensors, strict=True)), folder / "model.safetensors")


def text(ids: np.ndarray) -> str:
    """Return the text that the random model's tokenizer reads as `ids`."""
    return "".join(f" {i}" for i in ids)
