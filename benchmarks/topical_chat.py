"""Train SmolLM2-135M as a judge of six qualities of a reply, and compare it with human ratings.

python benchmarks/topical_chat.py [--data FOLDER] [any flag of train]

Of the 60 dialogues, the first 35 train, the next 5 validate, and the last 20 test. The figure is
the mean, over the six questions, of Spearman's correlation on the 120 test replies. Intervals are
from a bootstrap over dialogues, with the same draws for every judge. A finished run is scored, and
not trained again.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import jaxrm
from jaxrm.cli.arguments import parse_config

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SETTINGS = """--config judge --model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.max_length 2048
    --train.batch_size 3 --train.epochs 4 --optim.lr 1e-3 --optim.schedule linear
    --output runs/topical_chat
"""
REPLIES, TRAINED, VALIDATED, RESAMPLES = 6, 35, 5, 2000
TURNS_SHOWN = 2
NO_YES, DEGREES = ["no", "yes"], ["no", "somewhat", "very"]
QUESTIONS = {
    "understandability": ("Is the reply understandable?", NO_YES, 0),
    "naturalness": ("Does the reply sound natural?", DEGREES, 1),
    "coherence": ("Does the reply fit the conversation?", DEGREES, 1),
    "engagingness": ("Is the reply interesting?", DEGREES, 1),
    "groundedness": ("Does the reply use the fact?", NO_YES, 0),
    "overall": ("How good is the reply?", ["very bad", "bad", "fair", "good", "very good"], 1),
}
"""Each quality's question, its levels, and the rating that the lowest level stands for."""


def record_of(replies: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a dialogue's last turns and replies, and each question with a label for each reply."""
    fact, turns = replies[0]["context"].strip(), replies[0]["source"].strip().splitlines()
    dialogue = "\n".join(turn.strip() for turn in turns[-TURNS_SHOWN:])
    return {
        "prompt": f"Fact: {fact}\n\nConversation:\n{dialogue}\n\nWrite the next reply.",
        "responses": [reply["system_output"].strip() for reply in replies],
        "questions": {
            name: {
                "type": "score",
                "instructions": question,
                "criteria": levels,
                "label": [reply["scores"][name] - lowest for reply in replies],
            }
            for name, (question, levels, lowest) in QUESTIONS.items()
        },
    }


def judged(model: str, records: list[dict[str, Any]]) -> np.ndarray:
    """Return the expected levels, as [dialogues, replies, questions]."""
    lines = jaxrm.Scorer(model).score(records)
    return np.array([[[a[n]["score"] for n in QUESTIONS] for a in x["answers"]] for x in lines])


def mean_spearman(scores: np.ndarray, ratings: np.ndarray) -> float:
    ours, theirs = (
        stats.rankdata(a.reshape(-1, len(QUESTIONS)), axis=0) for a in (scores, ratings)
    )
    return float(stats.pearsonr(ours, theirs).statistic.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=DATA, metavar="FOLDER")
    options, flags = parser.parse_known_args()
    replies = json.loads((options.data / "topical_chat/topical_chat.json").read_text())
    records = [record_of(replies[i : i + REPLIES]) for i in range(0, len(replies), REPLIES)]
    train, valid, test = np.split(np.array(records), [TRAINED, TRAINED + VALIDATED])
    config = parse_config([*SETTINGS.split(), *flags], parser.prog)
    config = config.override({"data.train": list(train), "data.valid": list(valid)})
    summary = jaxrm.train(config, lambda line, _: print(json.dumps(line), file=sys.stderr))

    ratings = np.array([[q["label"] for q in r["questions"].values()] for r in test]).mT
    lengths = np.array([list(map(len, record["responses"])) for record in test])
    scores = {
        "trained": judged(summary["export"], list(test)),
        "untrained": judged(config.model.name, list(test)),
        "length": np.repeat(lengths[..., None], len(QUESTIONS), -1),
    }
    draws = [
        slice(None),
        *np.random.default_rng(0).integers(len(test), size=(RESAMPLES, len(test))),
    ]
    found = {
        name: np.array([mean_spearman(own[draw], ratings[draw]) for draw in draws])
        for name, own in scores.items()
    }
    found |= {f"lead over {n}": found["trained"] - found[n] for n in ("untrained", "length")}
    for name, values in found.items():
        interval = np.quantile(values[1:], (0.025, 0.975)).round(3).tolist()
        print(json.dumps({"judge": name, "spearman": values[0].round(3), "interval": interval}))


if __name__ == "__main__":
    main()
