"""A model from elsewhere is read where its trainer read it."""

import itertools
import shutil
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import trl

import jaxrm
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.solving.settings import SearchParams
from jaxrm.solving.verifier import open_verifier
from tests import runs, tiny_models
from tests.hf import scores
from tests.hf.test_published import save_tokenizer

HERE = {"cpu_devices": 1, "max_length": 256}
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def chat(*said):
    return [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), said)]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trls_reward_model_is_read_before_the_eos_that_is_its_pad(tiny, tmp_path, lora):
    """Llama 3.1's template ends in EOS, and its tokenizer has no pad."""
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|eot_id|>"})
    tokenizer.pad_token = None
    tokenizer.chat_template = (TEMPLATES / "llama3_1.jinja").read_text()
    pairs = [{"chosen": chat("Hi", "Yes."), "rejected": chat("Hi", "No")}]
    trainer = trl.RewardTrainer(
        tiny_models.load(tiny("llama", "sequence")),
        trl.RewardConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="SEQ_CLS") if lora else None,
    )
    trainer.train()
    trainer.save_model(tmp_path / "trl")
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert all(tokenizer.eos_token_id == ids[-1] for ids in trainer.train_dataset["chosen_ids"])
    with torch.no_grad():
        expected = trainer.model.eval()(batch["input_ids"], batch["attention_mask"]).logits[:, 0]

    export(open_trained(tmp_path / "trl"), tmp_path / "export")
    options = HERE | {"max_length": 512}
    for folder in ("trl", "export"):
        scorer = jaxrm.Scorer(tmp_path / folder, **options)
        (line,) = scorer.score(pairs)
        scores.assert_close([line["chosen_score"], line["rejected_score"]], expected)
    card = scores.run_card(tmp_path / "export")
    scores.assert_close(card["score"](list(pairs[0].values())), expected)
    assert card["model"].config.pad_token_id == tokenizer.eos_token_id

    loss = torch.nn.functional.softplus(expected[1] - expected[0]).item()
    assert scorer.evaluate(pairs)["loss"] == pytest.approx(loss, abs=1e-5)
    (line,) = scorer.score([{"messages": chat("Hi", "No", "Sure?", "Yes")}], turns=True)
    np.testing.assert_allclose(line["turn_scores"], [expected[1], line["score"]], atol=1e-5)

    further = runs.config(tmp_path / "export", pairs, tmp_path / "run", {"data.max_length": 512})
    jaxrm.train(further.override({"train.micro_batch_tokens": None, "optim.lr": 0}))
    assert runs.metrics(tmp_path / "run") == [pytest.approx(loss, abs=1e-5)]
    card = scores.run_card(tmp_path / "run/export")
    scores.assert_close(card["score"](list(pairs[0].values())), expected)


@pytest.mark.parametrize("separator", [None, "\n\n"])
def test_trls_process_model_gets_trls_tokens(tiny, tmp_path, separator):
    """The installed TRL has no `PRMTrainer`. These are the ids that its source puts together."""
    folder = shutil.copytree(tiny("qwen2", "token", num_labels=2), tmp_path / "prm")
    tokenizer, prompt, steps = save_tokenizer(folder), "Sum 2 and 3.", ["It is 2+3.", "So 5."]
    after = tokenizer.encode(separator or "\n")
    pieces = [[tokenizer.bos_token_id, *tokenizer.encode(prompt)]]
    pieces += [tokenizer.encode(step) + after for step in steps]
    ids, ends = [*itertools.chain(*pieces)], np.cumsum([len(piece) for piece in pieces])[1:] - 1
    assert ids != tokenizer.encode(tokenizer.decode(ids)), "one piece would do"
    with torch.no_grad():
        expected = tiny_models.load(folder)(torch.tensor([ids])).logits[0, ends].softmax(-1)[:, 1]

    typed = separator and separator.replace("\n", "\\n")
    scorer = jaxrm.Scorer(folder, step_separator=typed, **HERE)
    for record in (
        {"prompt": prompt, "completions": steps},
        {"prompt": prompt, "response": (separator or "\n").join(steps)},
        {"problem": prompt, "steps": steps, "label": -1},
    ):
        (line,) = scorer.score([record], ids=True)
        assert line["input_ids"] == ids
        scores.assert_close(line["step_scores"], expected)
    loss = -expected.log().mean().item()
    assert scorer.evaluate([record])["loss"] == pytest.approx(loss, abs=1e-5)

    told = open_verifier(folder, SearchParams(step_separator=separator), cpu_devices=1)
    assert told._about["step_separator"] == (separator or "\n")
