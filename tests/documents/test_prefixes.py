"""The encoder against `transformers`, and the prefix path against PEFT's `AdaptionPrompt`."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from jax.sharding import PartitionSpec as P

from jaxrm.documents.answer import Answer
from jaxrm.documents.bert import Bert
from jaxrm.documents.bert_files import BertFolder, map_encoder_weight
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import FLOAT32, WeightFactory, bind, param_specs_of
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all, whole
from tests import runs, tiny_models
from tests.documents.conftest import VECTORS


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"]
)
def test_real_encoders_equal_transformers_with_padding(name):
    found = BertFolder(name)
    batch = found.tokenizer(["A cat.", "The sun rose over the quiet harbour."], padding=True)
    ids, real = np.array(batch.input_ids), np.array(batch.attention_mask, bool)
    module, mesh = Bert(WeightFactory(False), found.spec), runtime.start("fsdp=2,tp=2", 4)
    param_specs = param_specs_of(module)
    encode = jax.shard_map(
        lambda weights, ids: bind(module, weights)(ids, Execution(FLOAT32)),
        mesh=mesh,
        in_specs=(
            {name: param_spec.partition_spec for name, param_spec in param_specs.items()},
            P("fsdp"),
        ),
        out_specs=P("fsdp"),
        check_vma=False,
    )
    ours = jax.jit(encode)(
        place_all(param_specs, found.readers(param_specs), mesh), np.where(real, ids, -1)
    )
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name)(torch.tensor(ids), torch.tensor(real))
    np.testing.assert_allclose(np.asarray(ours)[real], theirs[0].numpy()[real], atol=5e-4)


class Reference:
    """PEFT's prefixes, with those of layer 0 pooled from a `transformers` BERT."""

    def __init__(self, job, lm, bert):
        readers = job.definition.initial_readers(job.config.train.seed)
        self.own = {
            name: torch.tensor(readers[name](whole(param_spec.shape))).float().requires_grad_()
            for name, param_spec in job.definition.trainable.items()
            if ".encoder." not in name
        }
        self.bert = transformers.BertModel.from_pretrained(bert).eval()
        config = peft.AdaptionPromptConfig(adapter_len=VECTORS, adapter_layers=3)
        self.lm = peft.get_peft_model(tiny_models.load(lm), config).eval()
        self.layers = [m for m in self.lm.modules() if "adaption_gate" in m._parameters]
        for layer in self.layers:
            del layer.adaption_gate, layer.adaption_prompt

    def log_probabilities(self, ids, passage):
        own = {name.removeprefix("prefixes."): value for name, value in self.own.items()}
        states = self.bert(torch.tensor(passage[passage >= 0])[None].long())[0][0]
        states = states @ own["projection.kernel"].T + own["projection.bias"]
        pooled = (own["queries"] @ states.T / states.shape[1] ** 0.5).softmax(-1) @ states
        for i, layer in enumerate(self.layers):
            layer.adaption_gate = own["gates"][i]
            layer.adaption_prompt = (own["learned"][i] if i else pooled)[None]
        return self.lm(ids[None], use_cache=False).logits[0].log_softmax(-1)


def test_losses_and_gradients_equal_peft(configure, lm, bert, plain_lm, tmp_path):
    job, figures, gradients = runs.first_gradients(
        configure(tmp_path, {"objective.plain_epochs": 0})
    )
    reference, losses, divergences = Reference(job, lm, bert), [], []
    for item in job.items(0):
        ids, first = torch.tensor(item.example.texts[0].ids).long(), item.predict[0][0]
        ours = reference.log_probabilities(ids, item.side_input.ids)[first - 1 : -1]
        plain = plain_lm(ids[None]).logits[0, first - 1 : -1].log_softmax(-1).detach()
        losses.append(-ours.gather(1, ids[first:, None])[:, 0])
        divergences.append((plain.exp() * (plain - ours)).sum(-1))
    answer_loss, kl = torch.cat(losses).mean(), torch.cat(divergences).mean()
    (answer_loss + 0.1 * kl).backward()

    assert kl > 0.01
    assert figures["answer_loss"] == pytest.approx(answer_loss.item(), abs=1e-5)
    assert figures["kl"] == pytest.approx(kl.item(), abs=1e-5)
    expected = {name: value.grad for name, value in reference.own.items()}
    for name, ours in gradients.items():
        if name in expected:
            np.testing.assert_allclose(ours, expected[name], atol=1e-5, err_msg=name)
            continue
        for theirs, part in map_encoder_weight(name, job.definition.param_specs[name]).hf_tensors(
            ours.__getitem__
        ):
            grad = reference.bert.get_parameter(theirs).grad
            np.testing.assert_allclose(part, grad, atol=1e-5, err_msg=theirs)
    assert np.abs(gradients["prefixes.encoder.embed"]).max() > 1e-3


@pytest.mark.parametrize("changes", [{"model.warm_start": ""}, {"model.use_prefix": False}])
def test_zero_gates_or_no_prefix_is_the_plain_lm(changes, configure, plain_lm, tmp_path):
    job, state, frozen = runs.start(configure(tmp_path, changes))
    item = job.objective.readouts(job.splits.train[0])
    (result,) = job.forward.run(state.weights | frozen, [item])
    ids, first = torch.tensor(item.example.texts[0].ids).long(), item.predict[0][0]
    logits = plain_lm(ids[None]).logits[0, first - 1 : -1].detach()
    expected = torch.nn.functional.cross_entropy(logits, ids[first:], reduction="none")
    np.testing.assert_allclose(result.token_losses[0], expected, atol=1e-5)


def test_a_document_is_encoded_once_and_shares_nodes_with_no_other(configure, tmp_path):
    changes = {"objective.plain_epochs": 0, "train.batch_size": 14, "train.micro_batch_tokens": 512}
    config = configure(tmp_path, changes)
    job = runs.TrainingJob(config, runtime.start(config.mesh, 1))
    packing, batches = job.prepare(0)
    encoded = [ids.tobytes() for b in batches for ids in b.side_inputs.ids[0] if ids[0] >= 0]
    assert sorted(encoded) == sorted({item.side_key for item in packing.items})
    assert packing.tokens < packing.text_tokens
    for (i, _), place in packing.places.items():
        batch = batches[place.batch]
        node = batch.targets.nodes[place.row, place.targets][-1]
        seen = (np.arange(batch.ids.shape[1]) <= node) & (batch.subtree_end[place.row] > node)
        (number,) = set(batch.side_inputs.of_node[place.row, seen])
        assert batch.side_inputs.ids[place.row, number].tobytes() == packing.items[i].side_key


def test_passages_are_drawn_by_score_from_the_seed_the_epoch_and_the_record(configure, tmp_path):
    config = configure(tmp_path)
    examples = runs.TrainingJob(config, runtime.start(config.mesh, 1)).splits.train
    objective, example = Answer().for_data(examples), examples[0]

    def draws(seed, index):
        best = objective.readouts(example).side_key
        return [
            objective.training_readouts(example, seed, e, index).side_key == best
            for e in range(1, 2000)
        ]

    assert objective.training_readouts(example, 0, 0, 0).side_input is None
    assert np.mean(draws(0, 0)) == pytest.approx(1 / (1 + np.exp(-0.5)), abs=0.03)
    assert draws(0, 0) == draws(0, 0) != draws(1, 0) != draws(1, 1)
