"""Our scores and PyTorch's, for models that need no training run."""

import contextlib
import io
import re

import numpy as np
import torch

from jaxrm.config.inputs import make_model, make_tokenization, objective_of
from jaxrm.data.example import Example, Text
from jaxrm.data.forms import Plain
from jaxrm.data.tokenization.examples import to_score
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.trained import TrainedModel
from jaxrm.models.forward import ShardedForward
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all, whole
from tests import runs, tiny_models

TEXTS = ["Short.", "A text that is a good deal longer than the window.", "One of middle length."]
IDS = [np.random.default_rng(n).integers(3, 259, n).tolist() for n in (5, 40, 17)]

_forwards = {}


def as_if_trained(base, changes=(), names=("score",)):
    """What a run would leave, with random values for its training. Nothing is compiled."""
    config = runs.config(base, runs.pairs(1), "unused", changes)
    pretrained, objective = ModelFolder(str(base)), objective_of(config)
    model = make_model(config, pretrained, objective, names, FLOAT32)
    readers, rng = model.initial_readers(), np.random.default_rng(0)
    for name, param_spec in model.trainable.items():
        start = readers[name](whole(param_spec.shape))
        readers[name] = np.float32(start + rng.normal(0, 0.1, param_spec.shape)).__getitem__
    tokenization = make_tokenization(config, pretrained)
    settings = {"name": config.objective.name}
    return TrainedModel(model, readers, tokenization, objective.score_spec(names), settings)


def weights(trained):
    return {name: np.float32(trained.read(name)) for name in trained.definition.param_specs}


def compute(trained, items, mesh="fsdp=1"):
    """Models of one shape share a program."""
    mesh = runtime.start(**runs.on_mesh(mesh))
    model = trained.definition.for_inference(FLOAT32, mesh.shape["tp"])
    key = (mesh, model.spec, model.head, model.quant_type, *model.param_specs.items())
    if key not in _forwards:
        _forwards[key] = ShardedForward(
            model.network, mesh, Execution(FLOAT32), [BatchShape(1, 128)]
        )
    return list(_forwards[key].run(place_all(model.param_specs, trained.readers, mesh), items))


def ours(trained, sequences=IDS, mesh="fsdp=1"):
    """The head's outputs at the last token of each sequence."""
    items = [Readouts(Example((Text(np.int32(s)),)), (np.int32([len(s) - 1]),)) for s in sequences]
    return np.squeeze([result.scores[0] for result in compute(trained, items, mesh)])


@torch.no_grad()
def theirs(model, sequences=IDS):
    """The same from a stock classifier, or from PEFT's wrapping of one."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return np.squeeze([tiny_models.last_scores(model, ids).numpy() for ids in sequences])


def assert_close(found, expected, atol=1e-5):
    expected = np.squeeze(np.asarray(expected))
    assert np.ptp(expected) > 100 * atol, "the reference does not tell the texts apart"
    np.testing.assert_allclose(np.squeeze(np.asarray(found)), expected, atol=atol, rtol=1e-5)


def assert_logits_equal(trained, model, sequences=IDS, mesh="fsdp=1", atol=1e-5):
    """Through the log-probability of every next token, and the likeliest token at each place."""
    items = [
        Readouts(Example((Text(np.int32(s)),)), predict=(np.arange(1, len(s)),)) for s in sequences
    ]
    for ids, result in zip(sequences, compute(trained, items, mesh), strict=True):
        ids = torch.tensor(ids)
        logits = model(ids[None]).logits[0, :-1].detach()
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        np.testing.assert_allclose(result.token_losses[0], losses, atol=atol, rtol=1e-5)
        np.testing.assert_array_equal(result.predictions[0], logits.argmax(-1))


def run_card(folder):
    """Run the program in an export's model card, as its reader would. Returns its names."""
    card = (folder / "README.md").read_text(encoding="utf-8")
    ((_, program),) = re.findall(r"(?s)(```+)python\n(.*?)\1\n", card)
    assert "jaxrm" not in program
    names = {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(program, names)
    return names


def assert_card_scores_equal(folder, trained, atol=1e-5):
    """The card's program, on a padded batch, gives the ids and the scores of `trained`."""
    card = run_card(folder)
    sequences = [ids_of(trained, text) for text in TEXTS]
    assert [card["encode"](text) for text in TEXTS] == sequences
    assert_close(card["score"](TEXTS), ours(trained, sequences), atol)
    return card


def ids_of(trained, text):
    return to_score(trained.tokenization, [("", Plain("", text))])[0].texts[0].ids.tolist()
