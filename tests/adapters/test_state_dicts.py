"""The state dicts of PyTorch scripts. Each class here has one script's layout."""

import json

import pytest
import safetensors.torch
import torch

import jaxrm
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from tests import peft_models, runs, tiny_models
from tests.hf import folders, scores


class ValueModel(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.base_model, self.LN = lm, torch.nn.Linear(263, 1)

    def forward(self, ids):
        return self.LN(self.base_model(ids).logits)


class Pairwise(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.transformer, self.v_head = lm.base_model, torch.nn.Linear(32, 1, bias=False)

    def forward(self, ids):
        return self.v_head(self.transformer(ids).last_hidden_state)


class PairwiseWithLm(Pairwise):
    def __init__(self, lm):
        super().__init__(lm)
        self.model = lm


class Verifier(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.backbone, self.vscore_head = lm, torch.nn.Linear(32, 1, bias=False)
        self.gain, self.bias = (torch.nn.Parameter(torch.randn(1)) for _ in range(2))

    def forward(self, ids):
        hidden = self.backbone(ids, output_hidden_states=True).hidden_states[-1]
        return self.vscore_head(self.gain * hidden + self.bias)


class ValueHead(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.pretrained_model = lm
        self.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})

    def forward(self, ids):
        hidden = self.pretrained_model(ids, output_hidden_states=True).hidden_states[-1]
        return self.v_head["summary"](hidden)


@torch.no_grad()
def last_scores(model, sequences=scores.IDS):
    return [model(torch.tensor([ids]))[0, -1].item() for ids in sequences]


@torch.no_grad()
def tuned(layout, base):
    """Its backbone is no longer the base's."""
    torch.manual_seed(2)
    model = layout(tiny_models.load(base))
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def head_of(model):
    state = model.state_dict()
    return {n: t for n, t in state.items() if not n.startswith(("backbone.", "pretrained_model."))}


@pytest.mark.parametrize(
    ("layout", "family", "dtype", "wrapper"),
    [
        (ValueModel, "mistral", torch.bfloat16, ""),
        (ValueModel, "gpt_neox", torch.float64, "module."),
        (Pairwise, "gpt_neo", torch.float32, ""),
        (PairwiseWithLm, "gpt_neo", torch.float16, ""),
        (PairwiseWithLm, "llama", torch.float8_e4m3fn, "_orig_mod."),
        (Verifier, "llama", torch.float32, ""),
        (ValueHead, "llama", torch.float32, ""),
    ],
)
def test_a_whole_state_dict_scores_the_same(layout, family, dtype, wrapper, tiny, tmp_path):
    model = tuned(layout, tiny(family))
    state = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    model.load_state_dict(state)
    torch.save({wrapper + name: tensor for name, tensor in state.items()}, tmp_path / "model.pt")
    trained = open_trained(tmp_path / "model.pt", base=str(tiny(family)))
    scores.assert_close(scores.ours(trained), last_scores(model))


def nested(state, path):
    torch.save({"vscore_head": {"weight": state.pop("vscore_head.weight")}} | state, path)


@pytest.mark.parametrize(
    ("layout", "file", "save"),
    [
        (Verifier, "verifier.pth", torch.save),
        (Verifier, "verifier.pth", nested),
        (ValueHead, "value_head.bin", torch.save),
        (ValueHead, "value_head.safetensors", safetensors.torch.save_file),
    ],
)
def test_a_head_beside_a_model_is_found(layout, file, save, tiny, tmp_path):
    folder = folders.changed(tiny("llama"), tmp_path / "model")
    model = layout(tiny_models.load(folder))
    save(head_of(model), folder / file)
    scores.assert_close(scores.ours(open_trained(folder)), last_scores(model))


def test_a_value_head_beside_an_adapter_is_found(tiny, tmp_path):
    model = ValueHead(peft_models.save_adapter(tmp_path, tiny("llama"), "CAUSAL_LM"))
    safetensors.torch.save_file(head_of(model), tmp_path / "value_head.safetensors")
    scores.assert_close(scores.ours(open_trained(tmp_path)), last_scores(model))


def test_a_value_head_among_the_models_own_tensors_is_found(tiny, tmp_path):
    model = ValueHead(tiny_models.load(tiny("llama")))
    folder = folders.changed(tiny("llama"), tmp_path / "model", tensors=head_of(model))
    scores.assert_close(scores.ours(open_trained(folder)), last_scores(model))


def test_the_score_command_wraps_texts_as_the_pairwise_script_did(tiny, tmp_path, capsys):
    model = tuned(Pairwise, tiny("gpt2"))
    torch.save(model.state_dict(), path := tmp_path / "pytorch_model.bin")
    file = runs.write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in scores.TEXTS])
    status, _, err = runs.command(capsys, "score", path, file)
    assert status == 2 and "--base" in err

    _, out, _ = runs.command(
        capsys, "score", path, file, "--base", tiny("gpt2"), "--cpu-devices", 1
    )
    encode = tiny_models.byte_tokenizer().encode
    sequences = [encode(f"<|startoftext|>{text}<|endoftext|>") for text in scores.TEXTS]
    found = [json.loads(line)["score"] for line in out.splitlines()]
    scores.assert_close(found, last_scores(model, sequences))


def test_a_run_starts_from_a_value_model_and_gives_one_back(tiny, tmp_path, capsys):
    model, (record,) = tuned(ValueModel, tiny("mistral")), runs.values(1)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    ids = [tiny_models.byte_tokenizer().encode(record["prompt_answer"])]
    changes = {"model.warm_start": str(tmp_path / "model.pt"), "data.terminator": "none"}
    jaxrm.train(runs.config(tiny("mistral"), [record], run := tmp_path / "run", changes))
    error = last_scores(model, ids)[0] - record["label"]
    assert runs.metrics(run) == pytest.approx([error**2], abs=1e-5)

    before = last_scores(model)
    assert runs.command(capsys, "export", run, "--format", "state_dict")[0] == 0
    model.load_state_dict(torch.load(run / "state_dict.pt"), strict=True)
    scores.assert_close(last_scores(model), scores.theirs(tiny_models.load(run / "export")))
    assert last_scores(model) != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_value_model_loads_strictly_with_a_tied_or_renamed_lm_head(family, tiny, tmp_path):
    trained = scores.as_if_trained(tiny(family), {"model.head": "vocabulary", "model.tune": "lora"})
    export(trained, tmp_path / "model.pt", form="state_dict")
    model = ValueModel(tiny_models.load(tiny(family)))
    model.load_state_dict(torch.load(tmp_path / "model.pt"), strict=True)
    export(trained, tmp_path / "merged", form="merged")
    scores.assert_close(
        last_scores(model), scores.theirs(tiny_models.load(tmp_path / "merged")), 1e-4
    )


def test_a_verifier_is_exported_with_its_scripts_file(tiny, tmp_path):
    trained = scores.as_if_trained(tiny("llama"), {"model.head": "verifier", "model.tune": "head"})
    export(trained, tmp_path)
    model = Verifier(tiny_models.load(tiny("llama")))
    model.load_state_dict(model.state_dict() | torch.load(tmp_path / "verifier.pth"), strict=True)
    scores.assert_close(last_scores(model), scores.theirs(tiny_models.load(tmp_path)))


@pytest.mark.parametrize(
    ("layout", "name", "value", "message"),
    [
        (ValueModel, "base_model.model.norm.weight", None, "lacks the tensor {}"),
        (ValueModel, "base_model.lm_head.weight", None, "lacks the tensor {}"),
        (ValueModel, "LN.bias", None, "lacks the tensor {}"),
        (ValueModel, "LN.weight", torch.ones(1, 259), r"{} has the shape \(1, 259\)"),
        (Pairwise, "v_head.weight", None, "lacks the tensor {}"),
        (Pairwise, "v_head.bias", torch.ones(1), "holds the tensor {}"),
        (PairwiseWithLm, "model.extra.weight", torch.ones(1), "holds the tensor {}"),
        (Verifier, "gain", None, "lacks the tensor {}"),
        (ValueHead, "v_head.dense.weight", torch.ones(1), "holds the tensor {}"),
        (ValueHead, "epoch", 3, "{} is no tensor"),
    ],
)
def test_a_missing_or_unknown_tensor_is_named(layout, name, value, message, tiny, tmp_path):
    state = layout(tiny_models.load(tiny("mistral"))).state_dict() | {name: value}
    torch.save({n: t for n, t in state.items() if t is not None}, tmp_path / "model.pt")
    with pytest.raises(jaxrm.UserError, match=message.format(name)):
        open_trained(tmp_path / "model.pt", base=str(tiny("mistral")))
