"""Splits, mixtures and the cache."""

import collections
import concurrent.futures
import os
import subprocess
import sys
import time

import pytest

from jaxrm.data import cache
from jaxrm.data.store import Store
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError


def pairs(name, prompts, each=1):
    return [
        {"prompt": f"{name} {i}: ", "chosen": f"yes {j}", "rejected": "no"}
        for j in range(each)
        for i in range(prompts)
    ]


def prompts(data, examples):
    return collections.Counter(data.texts(example)[0].split(":")[0] for example in examples)


@pytest.fixture
def tokenized(monkeypatch):
    """Grows by one for each text that is tokenized."""
    texts, tokenize = [], Tokenization.tokenize

    def counting(self, rendered):
        texts.extend(rendered)
        return tokenize(self, rendered)

    monkeypatch.setattr(Tokenization, "tokenize", counting)
    return texts


def test_an_automatic_split_is_seeded_and_keeps_a_prompt_on_one_side(data):
    path = data.write("a.jsonl", pairs("a", 50, each=3))
    first, again, other = (
        data.splits(train=path, valid_fraction=0.1, **seeds)
        for seeds in ({}, {"seed": 1}, {"split_seed": 1})
    )
    train, valid = prompts(data, first.train), prompts(data, first.valid["valid"])
    assert (train.total(), valid.total(), set(train) & set(valid)) == (135, 15, set())
    assert first.train.fingerprint == again.train.fingerprint != other.train.fingerprint
    assert data.splits(train=path, valid="", valid_fraction=0.1).valid == {}


def test_the_step_prefixes_of_a_problem_stay_on_one_side(data):
    records = [
        {"prompt_answer": f"Problem {i}: ?\nSolution:\n" + "Step 1: a\n" * k, "label": 1}
        for i in range(10)
        for k in (1, 2, 3)
    ]
    held = data.splits(train=records, valid_fraction=0.2).valid["valid"]
    assert list(prompts(data, held).values()) == [3, 3]


def test_sources_mix_by_weight_and_validation_sets_have_names(data):
    a, b = (data.write(f"{name}.jsonl", pairs(name, 10)) for name in "ab")
    splits = data.splits(train=f"{a}@2, {b}@0.5", valid=f"hard={b},easy={a}", test=f"{a},{b}")
    seen = collections.Counter((text[3], n) for text, n in prompts(data, splits.train).items())
    assert seen == {("a", 2): 10, ("b", 1): 5}
    assert (list(splits.valid), len(splits.test)) == (["hard", "easy"], 20)
    assert data.texts(splits.valid["hard"][-1])[0].startswith("<s>b 9")


def test_a_repeated_source_does_not_leak_into_its_held_out_part(data):
    splits = data.splits(train=data.write("a.jsonl", pairs("a", 10)) + "@3", valid_fraction=0.2)
    train, valid = prompts(data, splits.train), prompts(data, splits.valid["valid"])
    assert (train.total(), valid.total(), set(train) & set(valid)) == (24, 2, set())


def test_mistakes_in_naming_data(data, tokenized):
    a, value = data.write("a.jsonl", pairs("a", 1)), [{"text": "a", "label": 1}]
    with pytest.raises(UserError, match=r"no file or folder b\.jsonl"):
        data.splits(train=a, test="b.jsonl")
    assert not tokenized
    for fields, message in [
        ({}, "no training data"),
        ({"train": f"{a}@0"}, "weight .* above 0"),
        ({"train": a, "valid": f"{a}@2"}, "Only training data can have a weight"),
        ({"train": a, "valid": value}, "holds pairs or rankings, but the input holds labelled"),
        ({"train": a, "valid_fraction": 0.5}, "only one prompt"),
        ({"train": a, "valid_fraction": 10}, "below 1"),
        ({"train": a, "cache_dir": a}, "Cannot write .*--data.cache_dir"),
    ]:
        with pytest.raises(UserError, match=message):
            data.splits(**fields)


def test_sizes(data):
    short = {"prompt": " one two", "chosen": " three", "rejected": " is right"}
    examples = data.load([short, short | {"chosen": " is wrong is"}])
    assert (examples.tree_sizes.tolist(), examples.longest_text) == ([8, 9], 7)
    assert examples.max_id == max(data.tokenizer(" one two three is right wrong").input_ids)


def test_a_second_start_does_not_tokenize(data, tokenized):
    path = data.write("a.jsonl", pairs("a", 5))
    first = data.load(path)
    assert len(tokenized) == 10
    assert data.load(path, max_group=2).fingerprint == first.fingerprint
    assert len(tokenized) == 10


def test_whatever_changes_the_examples_misses_the_cache(data, make_tokenizer):
    records = [{"prompt": "q", "response": "one two", "label": 1, "other": 0}]
    path = data.write("a.jsonl", records)
    changes = [{}, {"max_length": 4}, {"prefix": "p"}, {"terminator": "none"}, {"as_chat": True}]
    changes += [{"columns": "label=other"}, {"layout": "text"}, {"attributes": ("other", "label")}]
    loaded = [data.load(path, **change) for change in changes]
    loaded.append(data.using(make_tokenizer("$A")).load(path))
    loaded.append(data.using(make_tokenizer(template="{{ messages }}")).load(path, as_chat=True))
    stamp = os.stat(path)
    data.write("a.jsonl", [records[0] | {"label": 2}])
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    loaded.append(data.load(path))
    assert len({examples.fingerprint for examples in loaded}) == len(loaded)


def test_records_from_python_leave_nothing_on_disk(data):
    assert len(data.load(pairs("a", 3))) == 3
    assert not list(data.folder.iterdir())


def test_an_interrupted_build_leaves_no_cache(data, monkeypatch):
    path, write = data.write("a.jsonl", pairs("a", 5)), Store.write

    def interrupted(batches, summary, folder):
        write([next(batches)[:2]], summary, folder)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "write", interrupted)
        data.load(path)
    assert not list(data.folder.glob("cache/examples/*/"))
    assert len(data.load(path)) == 5


@pytest.mark.parametrize("file", ["ids", "summary.json", "sorted.npy", None])
def test_a_damaged_cache_or_a_killed_build_is_built_again(data, file):
    path = data.write("a.jsonl", pairs("a", 5))
    expected = [data.texts(example) for example in data.load(path)]
    (folder,) = data.folder.glob("cache/examples/*/")
    if file:
        os.truncate(folder / file, 10)
    else:
        folder.rename(folder.with_suffix(".partial"))
    assert [data.texts(example) for example in data.load(path)] == expected


@pytest.mark.parametrize("file", ["ids", "examples", "summary.json", "sorted.npy", "checksum"])
def test_a_changed_byte_in_the_cache_is_noticed(data, caplog, file):
    path = data.write("a.jsonl", pairs("a", 5))
    data.load(path)
    (changed,) = data.folder.glob(f"cache/examples/*/{file}")
    sound = changed.read_bytes()
    changed.write_bytes(sound[:-4] + bytes([sound[-4] ^ 1]) + sound[-3:])
    data.load(path)
    assert changed.read_bytes() == sound and "is damaged" in caplog.text


def test_a_full_cache_loses_what_is_idle_and_was_used_longest_ago(data, monkeypatch, tokenized):
    paths = {name: data.write(f"{name}.jsonl", pairs(name, 5)) for name in "abcd"}
    foreign = data.write("cache/examples/notes/mine.txt", "mine")
    held = data.load(paths["a"])
    size = sum(file.stat().st_size for file in data.folder.glob("cache/examples/*/*"))
    monkeypatch.setattr(cache, "MAX_BYTES", 3.5 * size)
    for name in "bcbd":
        time.sleep(0.02)
        data.load(paths[name])
    tokenized.clear()
    for name in "abd":
        data.load(paths[name])
    assert not tokenized and len(held) == 5 and os.path.exists(foreign)
    data.load(paths["c"])
    assert tokenized


def test_compiled_programs_are_cached_under_a_cap(tmp_path):
    code = (
        "import jax; from jaxrm.parallel import runtime; runtime.start('auto', 1); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); "
        "jax.jit(lambda x: x + 1)(1); assert jax.config.jax_compilation_cache_max_size > 0"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_MAX_SIZE"], environment["JAX_COMPILATION_CACHE_DIR"]
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list((tmp_path / "jaxrm").glob("*/*-cache"))


def test_concurrent_starts_build_once(data, tokenized):
    path = data.write("a.jsonl", pairs("a", 300))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(data.load, [path] * 4))
    assert ([len(examples) for examples in loaded], len(tokenized)) == ([300] * 4, 600)


def test_reading_data_imports_no_heavy_library():
    code = "import sys, jaxrm.data.prepare, jaxrm.data.order; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "datasets", "transformers", "pyarrow"} & set(imported)
