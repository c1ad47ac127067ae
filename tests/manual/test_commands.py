"""Every block of the manual is run, in its page's order, whatever its fence says."""

import ast
import contextlib
import functools
import importlib
import json
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pytest
import yaml

import jaxrm
from jaxrm.parallel import runtime
from jaxrm.planning import sizes
from tests import runs, tiny_models
from tests.manual import outputs, pages, stand_ins
from tests.manual.pages import ROOT, Block
from tests.manual.reader import ONE_STEP, PROGRAMS, Reader, rewritten


def prints_scores(reader, block):
    (line,) = ast.literal_eval(reader.python(block.text)[1])
    outputs.assert_scored(line)


def starts_the_file(reader, block):
    assert Path("pairs.jsonl").read_text().startswith(block.text)


def is_one_of_many_rubrics(reader, block):
    record = json.loads(block.text)
    runs.write_jsonl(Path("rubrics.jsonl"), [record | {"prompt": f"Q{n}"} for n in range(10)])


def is_a_ticket(reader, block):
    Path("tickets.jsonl").write_text(block.text)


def prints_a_probability(reader, block):
    assert 0 < ast.literal_eval(reader.python(block.text)[1].strip("[]\n")) < 1


def shows_real_tokens(reader, block):
    """This alone has the real tokenizer in the place of its stand-in, and the figures count."""
    (argv,) = pages.calls(block.text)
    Path("real").mkdir()
    shutil.copy("pairs.jsonl", "real")
    with contextlib.chdir("real"):
        assert outputs.missing_lines(block.shown, reader.call(argv), form=str.strip) == []


def gives_the_scores_of_the_command(reader, block):
    scores = json.loads(re.search(r'{"scores".*', reader.printed)[0])["scores"]
    reader.shell(block)
    assert reader.replies[0]["scores"] == pytest.approx(scores, abs=1e-5) and any(scores)


def has_the_marks_of_inspect(reader, block):
    record = {"prompt": "Q", "completions": [*"abc"], "labels": [1, 0, None]}
    runs.write_jsonl(Path("marked.jsonl"), [record])
    shown = reader.jaxrm(["inspect", "marked.jsonl", "--model.name=Qwen/Qwen3-8B", "--show=1"])
    assert block.text.rpartition("|<")[0] in shown


def is_a_won_game(reader, block):
    check = runpy.run_path("rules.py")["check"]
    assert check({"question": "2 3 5 9"}, block.text.strip())


def is_the_file_of_a_run(reader, block):
    Path("rm.yaml").write_text(block.text)
    reader.jaxrm(["train", "--config", "rm.yaml", "--output", "runs/yaml"])


def sweeps(reader, block):
    assert len(reader.python(block.text)[1].splitlines()) == 3


def is_an_optimizer(reader, block):
    optim = reader.python(block.text)[0]["optim"]
    changes = {"optim.transformation": optim.transformation}
    job, _, _ = runs.start(runs.config("Qwen/Qwen3-8B", "pairs.jsonl", "runs/own", changes))
    assert all(name.endswith("trace") for name in job.stepper.optimizer.param_specs)


def prints_a_shape(reader, block):
    assert reader.python(block.text)[1] == "(263, 64)\n"


def lists_a_runs_files(reader, block):
    there = " ".join(str(path) + "/" * path.is_dir() for path in Path("runs/vm").rglob("*"))
    names = re.findall(r"[\w.]*(?:/|\.json\w*|\.zarray)", rewritten(block.text).replace("NAME", ""))
    assert [name for name in names[1:] if name not in there] == []


def is_requeued_after_a_stop(reader, block):
    reader.shell(block)
    job = "SLURM_JOB_ID=7\n" + block.text
    assert pages.calls(job, failing="srun")[1:] == [["scontrol", "requeue", "7"]]


def has_a_pod_that_trains(reader, block):
    """tests/resume/test_launchers.py checks how the pods join."""
    _, job = yaml.safe_load_all(rewritten(block.text))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    flags = [flag for flag in container["args"] if not flag.startswith("--hosts.")]
    reader.call([*container["command"], *flags])


def is_a_request(reader, block):
    reader.call(["curl", "-s", "127.0.0.1:8000/score", "-d", block.text])
    assert len(reader.replies[-1]["step_scores"]) == 2


def makes_a_trainer(reader, block):
    import trl

    on_cpu = trl.GRPOConfig("grpo", use_cpu=True, bf16=False, report_to="none")
    given = {"policy": "Qwen/Qwen3-8B", "prompts": datasets.Dataset.from_dict({"prompt": ["a"]})}
    library = mock.Mock(GRPOTrainer=functools.partial(trl.GRPOTrainer, args=on_cpu))
    (reward,) = reader.python(block.text, trl=library, **given)[0]["trainer"].reward_funcs
    assert reward(["Is ice cold?"], [" Yes."]) == pytest.approx(reader.replies[0]["scores"][:1])


def names_a_reward_function(reader, block):
    """It is found and called as verl would."""
    lines = reader.addressed(block.text.replace("pkg://", "")).splitlines()
    named = dict(line.split("custom_reward_function.")[1].split("=") for line in lines)
    function = getattr(importlib.import_module(named.pop("path")), named.pop("name"))
    options = {name.removeprefix("reward_kwargs."): value for name, value in named.items()}
    reward = function("", " Yes.", None, {"question": "Is ice cold?"}, chat=False, **options)
    assert reward == pytest.approx(reader.replies[0]["scores"][0])


def updates_a_critic(reader, block):
    with mock.patch.object(runtime, "start", lambda mesh, devices: START(mesh, 8)):
        names, _ = reader.python(block.text, jaxrm=jaxrm, rollouts=stand_ins.ROLLOUTS)
    assert [len(values) for values in names["values"]] == [2, 2] and names["metrics"]["loss"] > 0
    assert tiny_models.load("critic-hf").config.num_labels == 1


def continues_the_program(reader, block):
    """The page's Python blocks are one program. One that starts with a file's name is that file."""
    if file := re.match(r"# (\w+\.py)\n", block.text):
        return Path(file[1]).write_text(block.text)
    devices = 8 if "fsdp=8" in block.text else 1
    with mock.patch.object(runtime, "start", lambda mesh, _: START(mesh, devices)):
        reader.names, printed = reader.python(block.text, **reader.names)
    assert np.isfinite(list(map(float, printed.split()))).all() and printed


START = runtime.start
SPECIAL = {
    ("api.md", "jaxrm.Scorer("): prints_scores,
    ("clusters.md", "#SBATCH"): is_requeued_after_a_stop,
    ("clusters.md", "kind: Job"): has_a_pod_that_trains,
    ("critic.md", "jaxrm.Critic("): updates_a_critic,
    ("data.md", "{step=?}"): has_the_marks_of_inspect,
    ("game24.md", "9 - 5 = 4"): is_a_won_game,
    ("gpu.md", "jaxrm doctor --mesh"): "tests/doctor/test_command.py",
    ("judges.md", '"criterion": "Is rude"'): is_one_of_many_rubrics,
    ("judges.md", '"type": "choice"'): is_a_ticket,
    ("judges.md", "TypeSafeClient("): prints_a_probability,
    ("judges.md", "Reward("): prints_a_probability,
    ("resuming.md", "StandardCheckpointer"): prints_a_shape,
    ("resuming.md", "state.json"): lists_a_runs_files,
    ("search.md", "--method rollouts"): "tests/solving/test_manual_loop.py",
    ("search.md", "--only-right"): "tests/solving/test_manual_loop.py",
    ("serving.md", '"reduce": "product"'): is_a_request,
    ("serving.md", "GRPOTrainer"): makes_a_trainer,
    ("serving.md", "custom_reward_function"): names_a_reward_function,
    ("training.md", "extends: rm_llama"): is_the_file_of_a_run,
    ("training.md", "for lr in"): sweeps,
    ("training.md", "optax.sgd"): is_an_optimizer,
    ("tutorial.md", "My guitar got wet"): starts_the_file,
    ("tutorial.md", "--show 1"): shows_real_tokens,
    ("tutorial.md", "-d @new.jsonl"): gives_the_scores_of_the_command,
}
"""By a page and some words of a block: what runs that block, or the file of the test that does.
Any other block must be a shell's or Python's."""


def runner_of(name, block, folder):
    """Return what runs a block of the page with this name, and fail if nothing can."""
    for (page, words), runner in SPECIAL.items():
        if page == name and words in block.text:
            return runner
    if (name, block.language) == ("extending.md", "python"):
        return continues_the_program
    if block.language in ("python", "py"):
        return lambda reader, block: reader.python(block.text)
    assert block.language in pages.SHELLS, f"Nothing runs this block. Add it to SPECIAL:\n{block}"
    unknown = {argv[0] for argv in pages.calls(block.text, folder)} - PROGRAMS.keys()
    assert not unknown, f"Nothing runs {unknown}. Add it to PROGRAMS."
    return Reader.shell


@pytest.fixture(scope="module")
def belongings(tiny, tmp_path_factory):
    """What the pages take for granted: data, models and earlier runs."""
    folder, model = tmp_path_factory.mktemp("manual"), tiny(hidden_size=64, intermediate_size=64)
    with contextlib.chdir(folder):
        stand_ins.save_data()
        stand_ins.save_models(model, tiny("llama", "token", num_labels=2))
    shutil.copytree(ROOT / "configs", folder / "configs")
    changes = ONE_STEP | {"data.valid": str(folder / "valid.jsonl")}
    jaxrm.train(runs.config(model, str(folder / "train.jsonl"), folder / "runs/rm", changes))
    for name in ("a", "b", "old", "vm"):
        shutil.copytree(folder / "runs/rm", folder / "runs" / name)
    shutil.copytree(folder / "runs/rm/export", folder / "MODEL")
    return folder


@pytest.fixture
def workplace(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    # Each mesh and each shape of micro-batch is compiled. So most pages have the same one of each.
    monkeypatch.setattr(sizes, "CPU_TOKENS", 256)
    monkeypatch.setattr(sizes, "ROW_MULTIPLE", 256)
    monkeypatch.setattr(runtime, "start", lambda mesh, devices: START(mesh, devices or 1))
    train = jaxrm.train
    monkeypatch.setattr(jaxrm, "train", lambda config: train(config.override(ONE_STEP)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in pages.ALL if pages.blocks_in(page.read_text())], ids=lambda p: p.name
)
def test_the_blocks_of(page, workplace, tmp_path, capsys):
    with Reader(capsys) as reader:
        for block in pages.blocks_in(page.read_text()):
            if callable(runner := runner_of(page.name, block, tmp_path)):
                runner(reader, block)


def test_each_special_case_is_one_block_and_another_test_asks_for_its_own():
    for (page, words), runner in SPECIAL.items():
        pages.block_with(ROOT / "docs" / page, words)
        assert callable(runner) or f'block_with(PAGE, "{words}")' in (ROOT / runner).read_text()


@pytest.mark.parametrize(
    "added",
    [
        *(f"```{fence}\njaxrm score a b\n```\n" for fence in ("", "text", "console", "yaml")),
        "- Or:\n  ~~~\n  jaxrm score a b\n  ~~~\n",
        "    jaxrm score a b\n",
        "```bash\njaxrm score a b | sbatch\n```\n",
    ],
)
def test_a_block_that_nothing_runs_is_noticed(added, tmp_path):
    (block,) = pages.blocks_in(f"Some words.\n\n{added}\nMore words.\n")
    with pytest.raises(AssertionError, match="Nothing runs"):
        runner_of("api.md", block, tmp_path)


def test_a_command_does_not_pass_for_shown_output(capsys):
    with pytest.raises(AssertionError):
        Reader(capsys).shell(Block("sh", "pip install '.[s3]'", shown="jaxrm score a b"))


def test_other_figures_pass_and_other_words_do_not():
    shown = 'step 2/20  loss 0.69  1,394 tokens/s\n...\nweights 6.75 GiB\n{"scores": [0.1, -2]}'
    printed = 'step 1/1  loss 1e-05  7 tokens/s\nmore\nweights  3 KiB\n{"scores": [-0.5, 3]}'
    assert outputs.missing_lines(shown, printed) == []
    for word in ("loss", "weights", "scores"):
        assert len(outputs.missing_lines(shown, printed.replace(word, "other"))) == 1
    assert outputs.missing_lines(shown, "\n".join(reversed(printed.splitlines())))
