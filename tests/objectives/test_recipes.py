"""Each recipe and objective from the command line: on two meshes, and in stock classes."""

import contextlib
import functools
import io
import itertools
import json
import math
import types
from unittest import mock

import numpy as np
import pytest
import sklearn.metrics
import torch

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.main import main
from jaxrm.config.inputs import load_data
from tests import runs, tiny_models
from tests.hf.scores import run_card
from tests.objectives import records, references
from tests.objectives.cases import CASES, COMMON


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    @functools.cache
    def train(case):
        folder = tmp_path_factory.mktemp("recipe")
        flags = f"{CASES[case](tiny, folder)} {COMMON}".split()
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            main(["train", *flags])
        config = parse_config(flags, "train")
        return types.SimpleNamespace(
            config=config,
            summary=json.loads(printed.getvalue()),
            folder=folder / "run",
            examples=list(load_data(config)[1].valid["valid"]),
        )

    return train


@functools.cache
def stock_scores(export):
    """From ids to the outputs at every token, in `transformers` or PEFT as the card loads it."""
    # On a CPU that has bfloat16, bitsandbytes would compute in that type.
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=False):
        model = run_card(export)["model"]

    @torch.no_grad()
    def scores(ids):
        batch = torch.tensor([ids.tolist()])
        logits = model(input_ids=batch).logits[0]
        if logits.ndim == 2:
            return logits
        earlier = model.score(model.base_model(batch).last_hidden_state[0, :-1])
        return torch.cat([earlier, logits[None]])

    return scores


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_losses_equal_on_eight_devices_with_dropout_on(case, trained, tmp_path):
    run = trained(case)
    mesh = runs.on_mesh("dp=2,fsdp=2,tp=2") | {"output": str(tmp_path)}
    job, state, frozen = runs.start(run.config.override(mesh))
    losses, norms = [], []
    for step, lr in enumerate(runs.metrics(run.folder, "lr")):
        state, report = job.stepper.step(state, frozen, job.prepare(step), lr)
        losses.append(sum(float(part["loss"]) for part in report.sums))
        norms.append(float(report.grad_norm))
    assert len(set(losses)) == 3
    np.testing.assert_allclose(losses, runs.metrics(run.folder), rtol=1e-5)
    np.testing.assert_allclose(norms, runs.metrics(run.folder, "grad_norm"), rtol=1e-4)

    # A validation has the next step's weights and records, and so differs only by its dropout.
    plain = pytest.approx(runs.metrics(run.folder, "valid/loss")[:-1], rel=1e-5)
    assert (losses[1:] == plain) == (case == "clm_gpt_neo")
    if case in ("all pairs", "plackett-luce"):
        assert len(job.prepare(0).packing.needing_scores()) > 1


@pytest.mark.parametrize(
    ("case", "metric", "reference"),
    [
        ("rm_gpt_neo", "loss", functools.partial(references.bradley_terry, per_token=True)),
        ("verifier_qlora", "v_loss", references.value_loss),
        ("prm_qwen", "loss", references.process),
        ("all pairs", "loss", references.bradley_terry),
        ("plackett-luce", "loss", references.plackett_luce),
        ("attributes", "loss", references.regression),
        ("outcomes", "loss", references.binary),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_export_has_the_validation_loss_in_stock_classes(case, metric, reference, trained):
    run = trained(case)
    loss = reference(run.examples, stock_scores(run.folder / "export")).item()
    assert run.summary[f"valid/{metric}"] == pytest.approx(loss, rel=2e-5)


def test_a_language_model_reports_perplexity_and_predictions(trained):
    run = trained("clm_gpt_neo")
    model, tokenizer = tiny_models.load(run.folder / "export"), tiny_models.byte_tokenizer()
    blocks = [torch.tensor([example.texts[0].ids.tolist()]) for example in run.examples]
    outputs = [model(ids, labels=ids) for ids in blocks]
    loss = np.average([o.loss.item() for o in outputs], weights=[b.numel() - 1 for b in blocks])
    assert run.summary["valid/perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert runs.metrics(run.folder, "perplexity") == pytest.approx(np.exp(runs.metrics(run.folder)))
    assert json.loads((run.folder / "predictions.json").read_text())[0] == {
        "text": tokenizer.decode(blocks[0][0]),
        "predicted": tokenizer.decode(outputs[0].logits[0, :-1].argmax(-1)),
    }


def test_the_verifier_logs_both_losses_and_ranks_solutions(trained):
    run = trained("verifier_qlora")
    parts = [runs.metrics(run.folder, name) for name in ("v_loss", "llm_loss")]
    assert runs.metrics(run.folder) == pytest.approx(np.sum(parts, 0))
    assert (run.folder / "export" / "verifier.pth").exists()

    texts, scores = [e.texts[0] for e in run.examples], stock_scores(run.folder / "export")
    last = np.reshape([scores(text.ids)[-1].item() for text in texts], (2, 4))
    labels = np.reshape([text.labels[0] for text in texts], (2, 4))
    assert run.summary["valid/accuracy"] == pytest.approx(np.mean((last > 0.5) == labels))
    for n in (1, 2, 4):
        draws = np.array(list(itertools.combinations(range(4), n)))
        picks = np.take_along_axis(labels[:, draws], last[:, draws].argmax(2)[..., None], 2)
        assert run.summary[f"valid/best_of_{n}"] == pytest.approx(picks.mean())


def test_each_attribute_has_its_name_and_its_own_loss(trained):
    run = trained("attributes")
    config = json.loads((run.folder / "export" / "config.json").read_text())
    assert tuple(config["id2label"].values()) == records.ATTRIBUTES
    texts, scores = [e.texts[0] for e in run.examples], stock_scores(run.folder / "export")
    for i, name in enumerate(records.ATTRIBUTES):
        expected = sklearn.metrics.mean_squared_error(
            [text.labels[i] for text in texts],
            [scores(text.ids)[-1, i].item() for text in texts],
            sample_weight=[e.weight * e.texts[0].labels_known[i] for e in run.examples],
        )
        assert run.summary[f"valid/{name}_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "reduce"), [("min", min), ("product", math.prod), ("last", lambda steps: steps[-1])]
)
def test_step_scores_equal_the_stock_token_classifier(name, reduce, trained, capsys):
    run = trained("prm_qwen")
    flags = ("--reduce", name, "--cpu-devices", 1)
    status, out, err = runs.command(capsys, "score", run.folder, run.config.data.valid, *flags)
    assert status == 0, err
    scores = stock_scores(run.folder / "export")
    for line, example in zip(map(json.loads, out.splitlines()), run.examples, strict=True):
        (text,) = example.texts
        steps = scores(text.ids)[text.step_ends.tolist(), 0].sigmoid().tolist()
        assert line["step_scores"] == pytest.approx(steps, abs=1e-5)
        assert line["score"] == pytest.approx(reduce(steps), abs=1e-5)
