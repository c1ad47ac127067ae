"""huggingface/transformers#25107: no process ever holds the whole model."""

import json
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from jaxrm.hf.writing import shards
from jaxrm.hf.writing.export import export
from jaxrm.inference.loading import open_trained
from jaxrm.parallel import placement, runtime

DEEP = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
LARGEST = 256 * 1024 * 4
"""Bytes of one tensor. The model is 37 times that."""


def test_each_of_two_processes_reads_half_of_each_matrix(tiny):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    argv = [sys.executable, Path(__file__).with_name("read_slices.py"), tiny("mistral"), str(port)]
    children = [subprocess.Popen([*argv, index], stdout=subprocess.PIPE) for index in "01"]
    try:
        outputs = [child.communicate(timeout=600)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    for output in outputs:
        assert list(json.loads(output.splitlines()[-1]).values()) == [0.5] * 16


def peak_bytes(action):
    action()  # Imports and compilation are not staging.
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_import_and_export_stage_a_few_tensors(quantize, tiny, tmp_path, monkeypatch):
    """The limits stand to this model's tensors as they do to those of a model of 7B."""
    monkeypatch.setattr(placement, "STAGING_BYTES", LARGEST // 8)
    monkeypatch.setattr(shards, "SHARD_BYTES", 4 * LARGEST)
    trained = open_trained(tiny("llama", **DEEP), quantize=quantize)
    slots, mesh = trained.model.slots, runtime.start("fsdp=1", 1)
    on_import = peak_bytes(lambda: placement.place_all(slots, trained.readers, mesh))
    assert LARGEST <= on_import < 6 * LARGEST
    assert LARGEST <= peak_bytes(lambda: export(trained, tmp_path)) < 10 * LARGEST
