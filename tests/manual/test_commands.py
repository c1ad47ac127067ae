"""Each page's commands, in order, and what they print.

Folders with the hub's names stand in for its models and data.
"""

import ast
import concurrent.futures
import json
import math
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import jaxrm
from jaxrm.inference import sizes
from jaxrm.parallel import runtime
from jaxrm.server.run import Server
from tests import runs, tiny_models
from tests.inference.servers import wait_until
from tests.manual import outputs, pages
from tests.manual.pages import ROOT, blocks

LANGUAGE_MODELS = (
    "EleutherAI/pythia-14m",
    "EleutherAI/pythia-70m",
    "EleutherAI/gpt-neo-2.7B",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3.5-9B",
    "meta-llama/Llama-2-7b-chat-hf",
    "meta-llama/Llama-3.1-8B-Instruct",
    "meta-math/MetaMath-Mistral-7B",
)
REWRITES = {
    r"\b1200\b": "1",
    r"\b8000\b": "0",
    r" --log.wandb \S+": "",
    r" > \S*scores.jsonl": "",
    r"\b(s3|gs)://(\w+)/(?=runs)": r"\2/",
    r"\b(s3|gs)://\w+/": "",  # tests/resume/test_buckets.py has the servers.
    r"--gpu \w+": "--memory 80GB",  # And tests/cuda has the cards' compiler.
    r"tokens No Yes": "tokens N Y",  # The stand-ins have a token for each byte.
    r"python bin/(\w+).py": r"jaxrm \1",
}


def steps(page):
    for lines, shown in pages.steps(page):
        for old, new in REWRITES.items():
            lines = [re.sub(old, new, line) for line in lines]
        yield lines, shown


def commands(page, program):
    return [line for lines, _ in steps(page) for line in lines if line.split()[0] == program]


PAGES = [page for page in pages.ALL if commands(page, "jaxrm")]


def save_data():
    for folder in ("data", "trl-lib/ultrafeedback_binarized"):
        Path(folder).mkdir(parents=True)
        runs.write_jsonl(Path(folder, "train.jsonl"), runs.pairs(10))
    runs.write_jsonl(Path("pairs.jsonl"), runs.pairs(10))
    for name in ("train", "valid", "test"):
        runs.write_jsonl(Path(f"{name}.jsonl"), runs.pairs(10))
        runs.write_jsonl(Path(f"data/{name}_en.json"), runs.values(8))
    runs.write_jsonl(Path("texts.jsonl"), [{"text": "red cat"}])
    question = {"question": "Who?", "short_answers": ["cat"], "document": ["red cat"]}
    runs.write_jsonl(Path("questions.jsonl"), [question, question | {"document": ["blue cat"]}])
    asked = [{"role": "user", "content": "Book it."}]
    trials = [
        {"task_id": task, "reward": reward, "traj": [*asked, {"role": "assistant", "content": x}]}
        for task in range(10)
        for reward, x in enumerate((f"No {task}", f"Done {task}"))
    ]
    Path("gpt-4o-airline.json").write_text(json.dumps(trials))
    runs.write_jsonl(Path("runs.jsonl"), trials)
    steps = [{"problem": "Sum?", "steps": ["one", "two"], "label": n} for n in (-1, 1)]
    first = [pair | {"subset": "math-prm", "chosen_model": "a"} for pair in runs.pairs(4)]
    second = {"prompt": "Sum?", "chosen": ["one"], "rejected": ["two", "up", "x"], "subset": "Math"}
    for name, splits in {
        "allenai/reward-bench": {"filtered": first},
        "allenai/reward-bench-2": {"test": [second]},
        "Qwen/ProcessBench": {"gsm8k": steps, "math": steps},
    }.items():
        tables = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        datasets.DatasetDict(tables).save_to_disk(name)


def save_models(language_model):
    for name in LANGUAGE_MODELS:
        shutil.copytree(language_model, name)
    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    transformers.BertTokenizer(words).save_pretrained("FacebookAI/roberta-base")
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 5}
    tokenization = transformers.BertModel(transformers.BertConfig(**sizes))
    tokenization.save_pretrained("FacebookAI/roberta-base")
    backbone = tiny_models.load(language_model).model
    head = torch.nn.Linear(backbone.config.hidden_size, 1, bias=False)
    Path("old").mkdir()
    old = torch.nn.ModuleDict({"transformer": backbone, "v_head": head})
    torch.save(old.state_dict(), "old/model.pt")


@pytest.fixture(scope="module")
def belongings(tiny, tmp_path_factory):
    """What the pages take for granted: data, models and earlier runs."""
    folder, model = tmp_path_factory.mktemp("manual"), tiny(hidden_size=64, intermediate_size=64)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        save_data()
        save_models(model)
    shutil.copytree(ROOT / "configs", folder / "configs")
    changes = {"data.valid": str(folder / "valid.jsonl"), "train.max_steps": 1}
    changes |= {"train.micro_batch_tokens": 256}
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
    start = runtime.start
    monkeypatch.setattr(runtime, "start", lambda mesh, devices: start(mesh, devices or 1))


def shortened(argv):
    """One small step, on as many devices as the mesh names."""
    if argv[0] == "train":
        mesh = argv[argv.index("--mesh") + 1] if "--mesh" in argv else "fsdp=1"
        devices = math.prod(map(int, re.findall(r"\d+", mesh)))
        flags = "--train.max_steps 1 --train.micro_batch_tokens 256"
        return [*argv, *flags.split(), "--cpu-devices", devices]
    if argv[0] in ("label", "search"):
        stops = [f"--stop={letter}" for letter in string.ascii_letters]  # Or all would be cut.
        return [*argv, *stops, "--max-new-tokens", 4, "--batch-size", 16]
    if argv[0] == "serve":
        return [*argv, "--max-length", 256, "--row-tokens", 256]
    return argv


def run(line, capsys):
    """What a line prints, once that has passed its command's check."""
    program, *argv = shlex.split(line, comments=True)
    if program == "echo":
        subprocess.run(["bash", "-c", line], check=True)
    if program != "jaxrm" or argv[0] == "doctor":  # tests/doctor compares that with its page.
        return ""
    status, out, err = runs.command(capsys, *shortened(argv))
    print(f"$ {line}\n{err}{out}")  # For the report of a failure.
    assert status == 0 and "Traceback" not in err
    outputs.CHECKS[argv[0]](argv, out, err)
    return (err + out).replace(f"{Path.cwd()}/", "")


def prepare(page, capsys, monkeypatch):
    """What the page has its reader do in other ways than by a line that starts with `jaxrm`."""
    if page.name == "README.md":
        run("jaxrm train --config quickstart", capsys)
    if page.name == "tutorial.md":
        exec(blocks(page, "python")[0], {})
        assert Path("pairs.jsonl").read_text().startswith(blocks(page, "json")[0])
    if page.name == "game24.md":
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        monkeypatch.setattr(sys, "argv", ["game24.py", "--prepare", "--quick"])
        runpy.run_module("game24")["main"]()
        monkeypatch.chdir("runs/game24")


@pytest.fixture
def replies(page, monkeypatch):
    """`jaxrm serve` answers the page's requests, and then stops."""
    found, serve = [], Server.run

    def serve_the_pages_requests(server):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(serve, server)
            try:
                wait_until(lambda: server.service.batcher.ready or running.done())
                for line in commands(page, "curl"):
                    argv = shlex.split(re.sub(r"\S+:0(?=/)", server.url, line))
                    found.append(json.loads(subprocess.check_output([*argv, "--noproxy", "*"])))
            finally:
                server.stop()

    monkeypatch.setattr(Server, "run", serve_the_pages_requests)
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of(page, workplace, replies, capsys, monkeypatch):
    prepare(page, capsys, monkeypatch)
    everything = ""
    for lines, shown in steps(page):
        printed = "".join(run(line, capsys) for line in lines)
        everything += printed
        if printed and " --show " not in lines[-1]:  # Tokens need the real tokenizer: see below.
            assert outputs.missing_lines(shown, printed) == []
    assert len(replies) == len(commands(page, "curl"))
    for reply in replies:
        outputs.assert_scored(reply)
    if page.name == "tutorial.md":  # It says that the server gives the scores of `score`.
        scores = json.loads(re.search(r'{"scores".*', everything)[0])["scores"]
        assert replies[0]["scores"] == pytest.approx(scores, abs=1e-5) and any(scores)


def test_the_tutorial_shows_its_real_tokens_and_counts(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/tutorial.md"
    prepare(page, capsys, monkeypatch)
    (line,), shown = next(steps(page))
    assert outputs.missing_lines(shown, run(line, capsys), form=str.strip) == []


def test_other_figures_pass_and_other_words_do_not():
    shown = 'step 2/20  loss 0.69  1,394 tokens/s\n...\nweights 6.75 GiB\n{"scores": [0.1, -2]}'
    printed = 'step 1/1  loss 1e-05  7 tokens/s\nmore\nweights  3 KiB\n{"scores": [-0.5, 3]}'
    assert outputs.missing_lines(shown, printed) == []
    for word in ("loss", "weights", "scores"):
        assert len(outputs.missing_lines(shown, printed.replace(word, "other"))) == 1
    assert outputs.missing_lines(shown, "\n".join(reversed(printed.splitlines())))


def test_the_program_of_the_public_api(workplace, capsys):
    (program,) = blocks(ROOT / "docs/api.md", "python")
    exec(program, {})
    (line,) = ast.literal_eval(capsys.readouterr().out)
    outputs.assert_scored(line)
