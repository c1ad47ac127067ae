"""Which output is the score, which reply is the chosen, and which model a folder holds."""

import pickle

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.hf.writing.export import export
from jaxrm.rewards import Reward, compute_score
from tests import runs
from tests.hf.scores import as_if_trained
from tests.inference.references import stock, stock_scores

HERE = {"cpu_devices": 1, "max_length": 256}


def test_two_outputs_are_wrong_and_right_until_the_user_weighs_them(tiny):
    folder, pairs = tiny("llama", "sequence", num_labels=2), runs.pairs(20)
    model, tokenizer = stock(folder)

    @torch.no_grad()
    def outputs(side):
        texts = [pair.get("prompt", "") + pair[side] for pair in pairs]
        return np.concatenate([model(**tokenizer(t, return_tensors="pt")).logits for t in texts])

    chosen, leads = outputs("chosen"), outputs("chosen") - outputs("rejected")
    for asked, weights in [(None, [-1, 1]), ({"LABEL_1": 0.5, "LABEL_0": 2}, [2, 0.5])]:
        scorer = jaxrm.Scorer(folder, weights=asked, **HERE)
        loss = np.logaddexp(0, -leads @ weights).mean()
        assert scorer.evaluate(pairs)["loss"] == pytest.approx(loss, abs=1e-5)
        found = [line["chosen_score"] for line in scorer.score(pairs)]
        np.testing.assert_allclose(found, chosen @ weights if asked else chosen, atol=1e-5)

    reward = Reward(folder, weights="LABEL_1=1", **HERE)
    found = reward([pairs[0].get("prompt", "")], [pairs[0]["chosen"]])
    np.testing.assert_allclose(found, chosen[:1, 1], atol=1e-5)

    def named(*names):
        return jaxrm.Scorer(
            tiny("llama", "sequence", num_labels=2, id2label=dict(enumerate(names))), **HERE
        )

    loss = np.logaddexp(0, -leads @ [1, -1]).mean()
    assert named("POSITIVE", "NEGATIVE").evaluate(pairs)["loss"] == pytest.approx(loss, abs=1e-5)
    with pytest.raises(jaxrm.UserError, match="--weights unsafe=1"):
        named("safe", "unsafe").evaluate(pairs)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ("c=1", "The outputs are a, b"),
        ("a", "as in b=1"),
        ("a=1,a=2", "at most once"),
        ("a=much", "'much', which is no number"),
        ({"a": float("nan")}, "no number"),
        ("a=0", "all 0"),
    ],
)
def test_weights_that_mean_nothing_are_refused(weights, words):
    with pytest.raises(jaxrm.UserError, match=words):
        ScoreSpec(("a", "b")).weighted(weights)


def test_the_chosen_score_is_the_winners(scorer, stranger):
    replies = ["A brick.", "A pear."]
    asked = {"role": "user", "content": "Name a fruit."}
    chats = [[asked, {"role": "assistant", "content": reply}] for reply in replies]
    first, second = stock_scores(stranger, chats)
    record = {"input": asked["content"], "output_1": replies[0], "output_2": replies[1]}
    lines = scorer.score([record | {"label": label} for label in (1, 2, None)])
    found = [[line["chosen_score"], line["rejected_score"]] for line in lines]
    np.testing.assert_allclose(
        found, [[first, second], [second, first], [first, second]], atol=1e-5
    )


def test_a_reward_is_that_of_the_model_now_in_its_folder(tiny, tmp_path):
    seen = []
    for changes in ({}, {"model.tune": "head"}):
        export(as_if_trained(tiny("llama"), changes), tmp_path)
        stock.cache_clear()
        (expected,) = stock_scores(tmp_path, ["Hi you</s>"])
        reward = Reward(tmp_path, **HERE)
        verl = {"model": str(tmp_path), "chat": False, "options": HERE}
        found = [
            *reward(["Hi"], [" you"]),
            compute_score("", " you", "", {"question": "Hi"}, **verl),
        ]
        np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)
        seen.append(expected)
    assert abs(seen[0] - seen[1]) > 1e-3
    assert len(pickle.dumps(reward)) < 1000
