"""How often a checkpoint's chunks are read."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxrm
from jaxrm.checkpoints import arrays
from jaxrm.checkpoints.opening import find_checkpoint, load_trained
from jaxrm.hf.writing.export import export
from jaxrm.json_files import DamagedFile
from tests.resume import states


@pytest.fixture
def reads(monkeypatch):
    """Counts the reads of each chunk."""
    counts, read = collections.Counter(), arrays._DiskArray.read_chunk

    def counting(array, index):
        counts[array._store.kvstore.path, repr(index)] += 1
        return read(array, index)

    monkeypatch.setattr(arrays._DiskArray, "read_chunk", counting)
    return counts


def test_an_export_reads_each_chunk_of_the_weights_once(stopped, reads):
    export(load_trained(find_checkpoint(stopped.path, 7)), stopped.export)
    assert list(reads.values()) == [1] * len(list(stopped.checkpoints.glob("7/weights/*/[0-9]*")))


def test_a_run_exports_its_last_step_from_the_devices(config, run, reads, tmp_path):
    """The mesh pads the table, and has replicas."""
    changes = {"mesh": "dp=2,fsdp=2,tp=2", "cpu_devices": 8, "train.max_steps": 2}
    jaxrm.train(config.override(changes))
    assert not reads
    export(load_trained(find_checkpoint(run.path)), again := tmp_path / "again")
    first, second = ([*sorted(states.contents(f).items())] for f in (run.export, again))
    assert [(p.name, held) for p, held in first] == [(p.name, held) for p, held in second]


def test_no_thread_gets_a_row_before_the_other_rows_are_checked(stopped):
    saved, name = states.latest(stopped.path), "decoder.embed"
    rows = [(slice(i, i + 1), slice(0, 16)) for i in range(8)]
    expected = states.arrays(saved)[f"weights/{name}"][:8]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(saved.readers()[name], rows))
        np.testing.assert_array_equal(np.concatenate(found), expected)
        chunk = saved.folder / "weights" / name / "1.0"
        chunk.write_bytes(chunk.read_bytes()[::-1])
        read = saved.readers()[name]
        for attempt in [threads.submit(read, row) for row in rows]:
            assert isinstance(attempt.exception(), DamagedFile)
