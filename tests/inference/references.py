"""What stock `transformers` makes of each text alone, and records to ask it about."""

import dataclasses
import functools
import random

import numpy as np
import torch
import transformers

from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.registry import make_objective
from tests import runs, tiny_models

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def as_trained_with(scorer, monkeypatch, name):
    engine, objective = scorer._engine, make_objective(ObjectiveConfig(name))
    trained = dataclasses.replace(engine.trained, objective={"name": name})
    monkeypatch.setattr(engine, "trained", trained)
    monkeypatch.setattr(engine, "score_spec", objective.score_spec(("score",)))


@functools.cache
def stock(folder):
    return tiny_models.load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def stock_scores(folder, texts):
    """Of plain texts and chats."""
    model, tokenizer = stock(folder)

    def encode(text):
        if isinstance(text, str):
            return tokenizer.encode(text)
        return tokenizer.apply_chat_template(text, return_dict=False)

    return np.array([tiny_models.last_scores(model, encode(text)).item() for text in texts])


def stock_logits(folder, text):
    """A token classifier's, at every token."""
    model, tokenizer = stock(folder)
    with torch.no_grad():
        return model(**tokenizer(text, return_tensors="pt")).logits[0]


def stock_steps(folder, record):
    """The probability that each step of a ProcessBench record is right, on TRL's tokens."""
    parts = [record["problem"], *(step + "\n" for step in record["steps"])]
    right = stock_logits(folder, "".join(parts)).softmax(-1)[:, 1]
    return right.numpy()[np.cumsum([len(part) for part in parts])[1:]]


def some_texts(count):
    rng = random.Random(0)
    starts = [runs.words(rng, 5, 9) for _ in range(5)]
    return [f"{rng.choice(starts)} {runs.words(rng, 1, 20)}" for _ in range(count)]


def solutions(count):
    """In ProcessBench's layout, from two of its subsets."""
    rng = random.Random(0)
    return [
        {
            "id": f"{('gsm8k', 'math')[i % 2]}-{i}",
            "problem": f"P{i}: {runs.words(rng, 2, 4)}",
            "steps": [runs.words(rng, 1, 3) for _ in range(3)],
            "label": rng.choice([-1, -1, 0, 1, 2]),
        }
        for i in range(count)
    ]
