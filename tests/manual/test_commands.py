"""Each page's commands, in order. Folders with the hub's names stand in for its models and data."""

import concurrent.futures
import math
import re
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
from jaxrm.server.run import Server
from tests import runs, tiny_models
from tests.inference.servers import wait_until

ROOT = Path(__file__).parents[2]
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
    r"\b1200\b": "2",
    r"\b8000\b": "0",
    r" --log.wandb \S+": "",
    r" > scores.jsonl": "",
    r"\b(s3|gs)://(\w+)/(?=runs)": r"\2/",
    r"\b(s3|gs)://\w+/": "",  # tests/resume/test_buckets.py has the servers.
    r"--gpu \w+": "--memory 80GB",  # And tests/cuda has the cards' compiler.
    r"python bin/(\w+).py": r"jaxrm \1",
}


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for name, text in fenced if name == language]


def commands(page, *programs):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    for pattern, replacement in REWRITES.items():
        lines = [re.sub(pattern, replacement, line) for line in lines]
    return [line for line in lines if line.split()[0] in programs]


PAGES = [p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands(p, "jaxrm")]


def save_data():
    for folder in ("data", "trl-lib/ultrafeedback_binarized"):
        Path(folder).mkdir(parents=True)
        runs.write_jsonl(Path(folder, "train.jsonl"), runs.pairs(20))
    runs.write_jsonl(Path("pairs.jsonl"), runs.pairs(20))
    for name in ("train", "valid", "test"):
        runs.write_jsonl(Path(f"{name}.jsonl"), runs.pairs(20))
        runs.write_jsonl(Path(f"data/{name}_en.json"), runs.values(8))
    runs.write_jsonl(Path("texts.jsonl"), [{"text": "red cat"}])
    question = {"question": "Who?", "short_answers": ["cat"], "document": ["red cat"]}
    runs.write_jsonl(Path("questions.jsonl"), [question, question | {"document": ["blue cat"]}])
    steps = [{"problem": "Sum?", "steps": ["one", "two"], "label": n} for n in (-1, 1)]
    for name, splits in {
        "allenai/reward-bench": {"filtered": runs.pairs(4)},
        "allenai/reward-bench-2": {"test": runs.pairs(4)},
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
    changes = {"data.valid": str(folder / "valid.jsonl"), "train.max_steps": 2}
    jaxrm.train(runs.config(model, str(folder / "train.jsonl"), folder / "runs/rm", changes))
    for name in ("a", "b", "old", "vm"):
        shutil.copytree(folder / "runs/rm", folder / "runs" / name)
    shutil.copytree(folder / "runs/rm/export", folder / "MODEL")
    return folder


@pytest.fixture
def workplace(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    monkeypatch.setattr(sizes, "CPU_TOKENS", 256)


def shortened(argv):
    """Two small steps, on as many devices as the mesh names."""
    if argv[0] == "train":
        mesh = argv[argv.index("--mesh") + 1] if "--mesh" in argv else "fsdp=1"
        devices = math.prod(map(int, re.findall(r"\d+", mesh)))
        flags = "--train.max_steps 2 --train.micro_batch_tokens 256"
        return [*argv, *flags.split(), "--cpu-devices", devices]
    if argv[0] in ("label", "search"):
        stops = [f"--stop={letter}" for letter in string.ascii_letters]  # Or all would be cut.
        return [*argv, *stops, "--cpu-devices", 1, "--max-new-tokens", 4, "--batch-size", 16]
    if argv[0] in ("score", "eval", "generate", "serve"):
        return [*argv, "--cpu-devices", 1]
    return argv


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of(page, workplace, capsys, monkeypatch):
    replies, serve = [], Server.run

    def serve_the_pages_requests(server):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(serve, server)
            try:
                wait_until(lambda: server.service.batcher.ready or running.done())
                for line in commands(page, "curl"):
                    argv = shlex.split(re.sub(r"\S+:0(?=/)", server.url, line))
                    replies.append(subprocess.check_output([*argv, "--noproxy", "*"], text=True))
            finally:
                server.stop()

    monkeypatch.setattr(Server, "run", serve_the_pages_requests)
    lines = commands(page, "jaxrm", "echo")
    if page.name in ("README.md", "training.md"):
        lines.insert(0, "jaxrm train --config quickstart")
    if page.name == "tutorial.md":
        (make_pairs,) = blocks(page, "python")
        exec(make_pairs, {})
        first_pair = blocks(page, "json")[0]
        assert Path("pairs.jsonl").read_text().startswith(first_pair)
    if page.name == "game24.md":
        prepare = [sys.executable, ROOT / "benchmarks/game24.py", "--prepare", "--quick"]
        subprocess.run(prepare, check=True)
        monkeypatch.chdir("runs/game24")
    for line in lines:
        program, *argv = shlex.split(line, comments=True)
        if program == "echo":
            subprocess.run(["bash", "-c", line], check=True)
        else:
            status, _, err = runs.command(capsys, *shortened(argv))
            assert status == 0, f"{line}\n{err}"
    assert len(replies) == len(commands(page, "curl"))
    assert all('"scores"' in reply for reply in replies)


def test_the_program_of_the_public_api(workplace, capsys):
    (program,) = blocks(ROOT / "docs/api.md", "python")
    exec(program, {})
    assert "'score':" in capsys.readouterr().out
