"""huggingface/transformers#25107: no process ever holds the whole model."""

import itertools
import json
import socket
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrm.hf.reading import four_bit
from jaxrm.hf.reading.tensors import open_safetensors
from jaxrm.hf.writing import shards
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.parallel import placement, runtime
from jaxrm.parallel.sharding import ParamSpec

DEEP = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
LARGEST = 256 * 1024 * 4
"""Bytes of one tensor. The model is 37 times that."""


@pytest.mark.slow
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
    monkeypatch.setattr(placement, "READ_THREADS", 8)
    monkeypatch.setattr(four_bit, "BAND_ENTRIES", LARGEST // 128)
    monkeypatch.setattr(shards, "BLOCK_VALUES", LARGEST // 128)
    monkeypatch.setattr(shards, "THREADS", 16)
    trained = open_trained(tiny("llama", **DEEP), quantize=quantize)
    param_specs, mesh = trained.definition.param_specs, runtime.start("fsdp=1", 1)
    on_import = peak_bytes(lambda: placement.place_all(param_specs, trained.readers, mesh))
    assert LARGEST <= on_import < 6 * LARGEST
    assert LARGEST <= peak_bytes(lambda: export(trained, tmp_path)) < 6 * LARGEST


@pytest.mark.parametrize("mesh", ["dp=2,fsdp=2", "fsdp=4,tp=2"])
def test_layers_are_read_side_by_side_and_widened_exactly(mesh, monkeypatch):
    """The second mesh pads the stack. Each of the first three layers waits for the other two."""
    param_spec = ParamSpec(
        (9, 5, 8), ("layers", "mlp", "embed"), np.dtype("float32"), layers=range(9)
    )
    monkeypatch.setattr(placement, "STAGING_BYTES", param_spec.nbytes // 9)
    monkeypatch.setattr(placement, "READ_THREADS", 8)
    stack = np.random.default_rng(0).normal(size=param_spec.shape).astype(ml_dtypes.bfloat16)
    together = threading.Barrier(3, timeout=120)

    def read(index):
        if index[0].start < together.parties:
            together.wait()
        return stack[index]

    devices = runtime.start(mesh, 4 if "dp=2" in mesh else 8)
    placed = placement.place_all({"stack": param_spec}, {"stack": read}, devices)["stack"]
    assert (
        placed.dtype == param_spec.dtype
        and placed.sharding == param_spec.abstract(devices).sharding
    )
    np.testing.assert_array_equal(placed[:, :5], stack.astype("float32"))
    assert not np.asarray(placed)[:, 5:].any()


def test_every_block_of_a_tensor_is_what_safetensors_reads(tmp_path):
    values, path = np.random.default_rng(0).normal(0, 9, (2, 3, 4)), tmp_path / "x.safetensors"
    types = ["bool", "uint8", "int8", "int32", "int64", "float16", "float64", ml_dtypes.bfloat16]
    arrays = {str(dtype): values.astype(dtype) for dtype in types}
    save_file(arrays | {"scalar": np.array(1.5, "float32")}, path)
    ours = open_safetensors(path)
    for name, theirs in load_file(path).items():
        cuts = (itertools.combinations(range(size + 1), 2) for size in theirs.shape)
        for ends in itertools.product(*cuts):
            index = tuple(itertools.starmap(slice, ends))
            np.testing.assert_array_equal(ours[name].read(index), theirs[index], strict=True)
