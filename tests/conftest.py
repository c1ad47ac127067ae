"""Tests run on 8 emulated devices, with caches in a folder of their own."""

import functools
import gc
import importlib.metadata
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

# xdist's workers and the tests' child processes inherit all of this, and so share the caches.
if "JAXRM_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxrm-tests-")
    os.environ["JAXRM_TEST_CACHE"] = _cache.name
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
os.environ["XDG_CACHE_HOME"] = os.environ["JAXRM_TEST_CACHE"]
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"  # Under a cap, each save lists the folder.
# Named, so that runs of several processes use it too.
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["JAXRM_TEST_CACHE"] + "/jaxrm/programs"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A test that names a bucket and starts no server reaches this port, where nothing listens, and
# no cloud or metadata server.
_closed = socket.socket()
_closed.bind(("127.0.0.1", 0))
for _name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST"):
    os.environ[_name] = f"http://127.0.0.1:{_closed.getsockname()[1]}"
os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", FSSPEC_GCS_TOKEN="anon")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report to the hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not os.environ.get("JAXRM_TEST_GPU"):
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Tiny models take far longer to compile than to run.
    _flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # 0.12 refuses the flag.
        _flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(_flags))
# Tracing makes many small objects, and each full collection walks all of torch and transformers.
gc.set_threshold(100_000, 20, 100)
# For `local_runs`. Child processes are given this path too.
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Each worker gets one long stretch, so few fixtures and programs are made in both."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getvalue("dist") == "load" else None


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless the command chooses tests by a path, `-k` or `-m`."""
    if any(map(config.getoption, ("file_or_dir", "keyword", "markexpr"))):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
    items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # The imports are done, and no collection need walk them again.


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, task, **config)` is the folder of a tiny random `transformers` model."""
    from tests import tiny_models

    @functools.cache
    def folder(description):
        return tmp_path_factory.mktemp("model")

    def make(family="llama", task="causal", **config):
        path = folder(repr((family, task, config)))
        if not (path / "config.json").exists():
            tiny_models.save(path, family, task, **config)
        return path

    return make


@pytest.fixture(scope="session")
def speller(tmp_path_factory):
    """The folder of a tiny GPT-2 that writes the letters a to e, and stops now and then."""
    from tests import tiny_models

    tiny_models.save_speller(folder := tmp_path_factory.mktemp("speller"))
    return folder


@pytest.fixture(scope="session", autouse=True)
def _fix_the_device_count():
    """Or the first test that asks for fewer devices would decide for all."""
    import jax

    jax.devices()
