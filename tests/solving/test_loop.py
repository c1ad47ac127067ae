"""`label`, `train`, `eval` and `search` together, with tiny models."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest
import safetensors.numpy

import jaxrm
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.solving.settings import SearchParams
from jaxrm.solving.verifier import open_verifier
from tests import runs, tiny_models
from tests.inference.servers import engine_of, serving, wait_until

PROBLEMS = [{"question": "One?", "answer": 1}, {"question": "<img src=x> two?", "answer": 2}]
SAMPLING = {"max_new_tokens": 12, "temperature": 1.0, "batch_size": 8, "step_separator": "e"}


@pytest.fixture(scope="module")
def folder(speller, tmp_path_factory):
    path = shutil.copytree(speller, tmp_path_factory.mktemp("loop") / "model")
    (path / "even.py").write_text("def check(record, text):\n    return len(text) % 2 == 0\n")
    runs.write_jsonl(path / "problems.jsonl", PROBLEMS)
    return path


@pytest.fixture(scope="module")
def policy(folder):
    return jaxrm.Generator(folder, cpu_devices=1)


def even(record, text):
    return len(text) % 2 == 0


@pytest.fixture(scope="module")
def verifier(folder, policy, tmp_path_factory):
    records = jaxrm.label(policy, PROBLEMS, check=even, **SAMPLING)
    changes = {"objective.name": "verifier", "objective.lm_weight": 0.0, "train.max_steps": 2}
    changes["data.terminator"] = "eos"
    return jaxrm.train(runs.config(folder, records, tmp_path_factory.mktemp("ovm"), changes))[
        "export"
    ]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("method", "objective"),
    [
        ("outcome", "verifier"),
        ("rollouts", "process"),
        ("bisect", "process"),
        ("rest_mcts", "regression"),
    ],
)
def test_training_reads_the_tokens_that_the_policy_saw(
    method, objective, chat, folder, policy, tmp_path, monkeypatch
):
    asked, sample = [], LocalPolicy.sample

    def watched(self, requests, *arguments):
        asked.extend(self.tokenization.encode_open([request.prompt for request in requests]))
        return sample(self, requests, *arguments)

    monkeypatch.setattr(LocalPolicy, "sample", watched)
    records = [PROBLEMS[0] | ({"system": "Be brief."} if chat else {})]
    lines = jaxrm.label(policy, records, check=even, method=method, rollouts=2, **SAMPLING)
    changes = {"objective.name": objective, "data.step_separator": "e"}
    file = runs.write_jsonl(tmp_path / "labels.jsonl", lines)
    job, _, _ = runs.start(runs.config(folder, file, tmp_path / "run", changes))
    trained = [text.ids.tolist() for example in job.splits.train for text in example.texts]
    assert len(asked) > (method != "outcome")
    for ids in asked:
        assert any(text[: len(ids)] == ids.tolist() for text in trained)


def test_eval_gives_best_of_n_with_soft_labels(tiny, policy):
    lines = jaxrm.label(policy, PROBLEMS, check=even, method="rollouts", rollouts=4, **SAMPLING)
    assert any(0 < (label or 0) < 1 for line in lines for label in line["labels"])
    curve = jaxrm.Scorer(tiny("llama", "token"), cpu_devices=1).evaluate(lines)["best_of_n"]
    outcomes = [line["outcome"] for line in lines]
    assert curve[0]["chance"] == pytest.approx(sum(outcomes) / len(outcomes))


def test_candidates_get_the_scores_of_their_texts_in_pytorch(policy, verifier):
    """A finished one has its EOS and no separator before it. An unfinished one has no EOS."""
    model, tokenizer = tiny_models.load(verifier), tiny_models.byte_tokenizer()
    options = SAMPLING | {"method": "beam", "samples": [1, 4], "max_new_tokens": 6}
    scorer = jaxrm.Scorer(verifier, cpu_devices=1)
    lines = jaxrm.search(policy, scorer, [{"question": "One?"}] * 8, **options)
    assert {"cut" in line for line in lines} == {False, True}
    for line in lines:
        ids = tokenizer.encode("One?\n" + line["response"]) + [2] * ("cut" not in line)
        assert line["score"] == pytest.approx(tiny_models.last_scores(model, ids).item(), abs=1e-4)


@pytest.mark.slow
def test_a_served_verifier_and_another_batch_choose_the_same(policy, verifier):
    options = SAMPLING | {"method": ["best_of_n", "beam", "dvts", "mcts"], "samples": 4, "width": 2}
    here = jaxrm.search(policy, jaxrm.Scorer(verifier, cpu_devices=1), PROBLEMS, **options)
    with serving(engine_of(verifier)) as client:
        there = jaxrm.search(policy, client.server.url, PROBLEMS, **options | {"batch_size": 2})
        served = open_verifier(client.server.url, SearchParams()).identity()
    assert served["weights"] == open_verifier(verifier, SearchParams()).identity()["weights"]
    assert there == [pytest.approx(line, abs=1e-5) for line in here]


def test_a_search_goes_on_only_with_the_same_models(folder, verifier, tmp_path):
    """One matrix of each is changed in place, as by retraining."""
    policy, scorer = (shutil.copytree(f, tmp_path / n) for f, n in ((folder, "p"), (verifier, "v")))

    def search(**loading):
        options = SAMPLING | {"samples": 1, "output": str(tmp_path / "picks.jsonl")}
        own = jaxrm.Scorer(scorer, cpu_devices=1, **loading)
        return jaxrm.search(jaxrm.Generator(policy, cpu_devices=1), own, PROBLEMS[:1], **options)

    assert search() == search(mesh="dp=1")
    with pytest.raises(jaxrm.UserError, match="another verifier's --max-length"):
        search(max_length=9)
    with pytest.raises(jaxrm.UserError, match="another verifier's --matmul"):
        search(matmul="fp8")
    for role, model in (("verifier", scorer), ("policy", policy)):
        tensors = safetensors.numpy.load_file(model / "model.safetensors")
        matrix = next(name for name in tensors if "mlp" in name and name.endswith("weight"))
        tensors[matrix] = tensors[matrix] + 0.01
        safetensors.numpy.save_file(tensors, model / "model.safetensors")
        with pytest.raises(jaxrm.UserError, match=f"another {role}'s weights"):
            search()


def flags(folder):
    sampling = [(f"--{name.replace('_', '-')}", value) for name, value in SAMPLING.items()]
    return ["--check", f"{folder}/even.py:check", "--cpu-devices", 1, *itertools.chain(*sampling)]


def test_search_prints_lines_a_summary_and_a_page(folder, verifier, tmp_path, capsys):
    argv = ["search", folder, verifier, folder / "problems.jsonl", *flags(folder)]
    argv += ["--method", "majority,beam", "--samples", "2,4", "--report", tmp_path / "page.html"]
    status, out, err = runs.command(capsys, *argv)
    assert status == 0, err
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(x["id"], x["method"], x["samples"]) for x in lines] == list(
        itertools.product((0, 1), ("majority", "beam"), (2, 4))
    )
    assert all(line["correct"] == even(None, line["response"]) for line in lines)
    share = (lines[3]["correct"] + lines[7]["correct"]) / 2
    assert f"beam, 4 samples: accuracy {share:.1%} (95% interval" in err
    page = (tmp_path / "page.html").read_text()
    assert ("<svg" in page, "&lt;img src=x&gt;" in page, "<img" in page) == (True, True, False)


@pytest.mark.slow
def test_label_resumes_after_a_kill(folder, tmp_path, capsys):
    problems = runs.write_jsonl(tmp_path / "many.jsonl", PROBLEMS * 100)
    argv, path = ["label", folder, problems, *flags(folder)], tmp_path / "labels.jsonl"
    _, unbroken, _ = runs.command(capsys, *argv)
    command = [sys.executable, "-m", "jaxrm", *map(str, argv), "--output", str(path)]
    with subprocess.Popen(command) as process:
        wait_until(lambda: process.poll() is not None or (path.exists() and path.stat().st_size))
        process.kill()
    assert 0 < path.stat().st_size < len(unbroken)
    status, out, err = runs.command(capsys, *argv, "--output", path)
    assert (status, out, path.read_text()) == (0, "", unbroken), err
