"""Models that the tests of scoring, evaluating and serving share, with their compiled shapes."""

import pytest

import jaxrm
from jaxrm.planning import sizes
from tests import runs


@pytest.fixture(scope="module", autouse=True)
def _short_rows():
    """Rows of 256, 128 and 64 slots, which a few short records fill."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "CPU_TOKENS", 256)
        yield


@pytest.fixture(scope="session")
def stranger(tiny):
    """A reward model that was trained elsewhere."""
    return tiny("llama", "sequence")


@pytest.fixture(scope="session")
def run(tiny, tmp_path_factory):
    """A finished run on pairs, with its data beside it."""
    folder = tmp_path_factory.mktemp("pairs")
    changes = {
        "data.valid": runs.write_jsonl(folder / "valid.jsonl", runs.pairs(20, seed=1)),
        "eval.every": 2,
        "train.max_steps": 4,
    }
    train = runs.write_jsonl(folder / "train.jsonl", runs.pairs(28))
    jaxrm.train(runs.config(tiny("llama"), train, folder / "run", changes))
    return folder / "run"


@pytest.fixture(scope="session")
def step_rater(tiny):
    """A process reward model from elsewhere, whose outputs are (wrong, right)."""
    return tiny("llama", "token", num_labels=2)


@pytest.fixture(scope="module")
def scorer(stranger, _short_rows):
    return jaxrm.Scorer(stranger, cpu_devices=1, max_length=256)
