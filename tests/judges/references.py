"""Records with questions, and what stock `transformers` answers to each question alone.

The tiny models' tokens are bytes, so their words for no and yes are N and Y.
"""

import random

import numpy as np
import torch

from tests import runs
from tests.inference.references import stock

HERE = {"cpu_devices": 1, "max_length": 256}
STATE = "The parcel came late."
QUESTIONS = {
    "damage": {"type": "noul", "instructions": "Broken?", "label": True},
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"billing": None, "shipping": "Late"},
        "label": "shipping",
    },
    "anger": {"type": "score", "instructions": "Upset?", "criteria": [*"abc"], "label": 1.25},
}
WORDINGS = {
    "damage": ("Broken?\nAnswer Y or N.", "NY"),
    "team": ("Who?\nA. billing\nB. shipping: Late\nAnswer with the label of one option.", "AB"),
    "anger": ("Upset?\n0. a\n1. b\n2. c\nAnswer with a number from 0 to 2.", "012"),
}
TARGETS = {"damage": [0, 1], "team": [0, 1], "anger": [0, 0.75, 0.25]}
RUBRIC = [{"criterion": "Is kind", "points": 3}, {"criterion": "Is rude", "points": -2}, "Is long"]
CRITERIA = ["Is kind", "Is rude", "Is long"]


def assert_close(found, expected, atol=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def user(text):
    return {"role": "user", "content": text}


def exchange(prompt, response):
    return [user(prompt), {"role": "assistant", "content": response}]


def criterion(text, what="the last response"):
    return f"Does {what} meet this criterion? Answer Y or N.\n\nCriterion: {text}"


def ids_of(tokenizer, chat, question):
    asked = [*chat, user(question)]
    return tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)


def logits_of(model, tokenizer, chat, question, labels="NY"):
    logits = model(torch.tensor([ids_of(tokenizer, chat, question)])).logits[0, -1]
    return logits[tokenizer.convert_tokens_to_ids(list(labels))]


@torch.no_grad()
def probabilities(folder, chat, question, labels="NY", temperature=1.0):
    return (logits_of(*stock(folder), chat, question, labels) / temperature).softmax(0).numpy()


def met(folder, chat):
    return np.array([probabilities(folder, chat, criterion(text))[1] for text in CRITERIA])


def reward(folder, chat):
    return met(folder, chat) @ [3, -2, 1] / 4


def shares(answer):
    """The probabilities of an answer in the API's form."""
    if answer["type"] == "noul":
        return [1 - answer["noul"], answer["noul"]]
    return list(answer["probabilities"].values())


def distinct_tokens(sequences):
    return len({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids) + 1)})


def labelled(count, seed=0):
    """Records whose labels are random, and sometimes missing."""
    rng = random.Random(seed)

    def record():
        labels = {
            "damage": rng.choice([True, False, 0.8]),
            "team": rng.choice(["billing", "shipping", None]),
            "anger": rng.choice([0, 1, 2, 0.25]),
        }
        questions = {name: QUESTIONS[name] | {"label": labels[name]} for name in QUESTIONS}
        return {"state": runs.words(rng, 2, 6), "questions": questions}

    return [record() for _ in range(count)]


def targets_of(record):
    """Yield the name and the targets of each question that has a label."""
    for name, question in record["questions"].items():
        if (label := question["label"]) is None:
            continue
        if name == "damage":
            yield name, [1 - label, label]
        elif name == "team":
            yield name, [label == "billing", label == "shipping"]
        else:
            yield name, [0.75, 0.25, 0] if label == 0.25 else np.eye(3)[label].tolist()
