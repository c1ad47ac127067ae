"""Small pretrained models from the hub, against `transformers`."""

import pytest
import torch
import transformers

from jaxrm import UserError
from jaxrm.hf.reading.hub import fetch
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from tests.hf import scores

TEXT = "Natalia sold 48 clips in April, and half as many in May. How many did she sell in all?"
# Pythia's attention logits are so large that PyTorch's float32 is 2e-3 from its own float64.
TOLERANCES = {
    "distilbert/distilgpt2": 5e-4,
    "EleutherAI/gpt-neo-125m": 5e-4,
    "EleutherAI/pythia-70m": 1e-2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 5e-4,
}


def reachable(name):
    try:
        fetch(name, ["config.json"])
    except UserError:
        pytest.skip(f"the hub does not serve {name}")
    return name


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLERANCES)
def test_logits_equal_transformers(name):
    trained = open_trained(reachable(name))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    ids = scores.ids_of(trained, TEXT)
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    scores.assert_logits_equal(trained, model, [ids], atol=TOLERANCES[name])


def test_an_adapter_of_a_hub_model_whose_only_special_token_is_eos(tmp_path):
    """GPT-2's files don't name its tokenizer's class, and its table has no row to spare."""
    name = reachable("distilbert/distilgpt2")
    trained = scores.as_if_trained(name, {"model.tune": "lora", "model.lora_rank": 2})
    export(trained, tmp_path)
    card = scores.assert_card_scores_equal(tmp_path, trained, atol=1e-3)
    assert card["tokenizer"].pad_token_id == 50257
    assert open_trained(tmp_path).tokenization.terminator == "<|endoftext|>"
    assert f'base_model: "{name}"' in (tmp_path / "README.md").read_text()
