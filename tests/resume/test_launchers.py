"""What `jax.distributed.initialize` is asked for. It is a mock here, so nothing is contacted."""

import json
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
import yaml
from local_runs.processes import free_port

from jaxrm import HostsConfig, UserError, rewards
from jaxrm.parallel import launchers
from tests.manual.pages import ROOT, blocks

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
MPIRUN_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
MPIRUN_5 |= {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
MPIRUN_4 = MPIRUN_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://first.invalid:1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
TORCHRUN |= {"RANK": "11", "LOCAL_RANK": "3", "MASTER_ADDR": "first.invalid", "MASTER_PORT": "98"}
POD = {"KUBERNETES_SERVICE_HOST": "server.invalid", "JOB_COMPLETION_INDEX": "1"}
TPU = {"TPU_ML_PLATFORM": "JAX"}
COORDINATOR = "first.invalid:99"


def join(environment, emulated=False, **flags):
    """The launcher, coordinator, count, index and GPUs; or None for a process that stays alone."""
    signature = mock.create_autospec(jax.distributed.initialize)
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(jax.distributed, "initialize", signature) as initialize,
    ):
        launchers.join(HostsConfig(**flags), emulated)
    names = "cluster_detection_method coordinator_address num_processes process_id local_device_ids"
    return tuple(map(initialize.call_args.kwargs.get, names.split())) if initialize.called else None


@pytest.mark.parametrize(
    "environment",
    [
        {},
        POD,
        TORCHRUN | {"WORLD_SIZE": "1"},
        {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "first.invalid", "MASTER_PORT": "98"},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"TPU_WORKER_HOSTNAMES": "a.invalid,b.invalid"},
        TPU | {"TPU_WORKER_HOSTNAMES": "localhost"},
        TPU | {"TPU_SKIP_MDS_QUERY": "1"},
    ],
    ids=str,
)
def test_a_process_that_is_alone_contacts_nobody(environment):
    assert join(environment) is None


def test_a_count_of_one_and_emulation_leave_a_launcher_aside():
    assert join(SRUN, count=1) is join(TPU, count=1) is join(TPU, emulated=True) is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, ("slurm", None, 8, 5, [1])),
        (SRUN | {"SLURM_STEP_NUM_NODES": "8"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "0"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, ("slurm", None, 8, 5, None)),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "2,3"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_LOCALID": "3"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, ("slurm", None, 8, 5, [2, 3])),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x4)"}, ("slurm", None, 8, 5, [2, 3])),
        (SRUN | {"SLURM_GPUS_PER_TASK": "a100:4"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"SLURM_GPUS_ON_NODE": "16"}, ("slurm", None, 8, 5, [])),
        (SRUN | {"SLURM_GPUS_PER_TASK": "1"}, ("slurm", None, 8, 5, [1])),  # --gpu-bind=none
        (SRUN | MPIRUN_4, ("ompi", None, 4, 3, [1])),
        (MPIRUN_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, ("ompi", None, 4, 3, [])),
        (
            MPIRUN_5 | {"JAX_COORDINATOR_ADDRESS": COORDINATOR},
            ("deactivate", COORDINATOR, 4, 3, [1]),
        ),
        (TORCHRUN, ("deactivate", COORDINATOR, 16, 11, [3])),
        (SRUN | TORCHRUN, ("deactivate", COORDINATOR, 16, 11, [3])),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, ("deactivate", COORDINATOR, 16, 11, [])),
        (TORCHRUN | {"MASTER_ADDR": "::1"}, ("deactivate", "[::1]:99", 16, 11, [3])),
        (TORCHRUN | {"JAX_COORDINATOR_PORT": "7"}, ("deactivate", "first.invalid:7", 16, 11, [3])),
        (TPU, ("gcetpu", None, None, None, [])),
        (TPU | {"TPU_WORKER_HOSTNAMES": "a.invalid,b.invalid"}, ("gketpu", None, None, None, [])),
    ],
)
def test_a_launcher_is_found(environment, expected):
    assert join(environment) == expected


def test_flags_need_no_launcher_and_switch_detection_off():
    found = join(
        {"KUBERNETES_SERVICE_HOST": "x.invalid"}, coordinator=COORDINATOR, count=2, index=0
    )
    assert found == ("deactivate", COORDINATOR, 2, 0, [])


@pytest.mark.parametrize(
    ("environment", "flags", "words"),
    [
        (MPIRUN_5, {}, "needs --hosts.coordinator, which"),
        ({}, {"coordinator": COORDINATOR}, "needs --hosts.count and --hosts.index"),
        ({}, {"count": 2, "index": 0}, "needs --hosts.coordinator"),
        ({}, {"coordinator": "first"}, "HOST:PORT"),
        ({}, {"coordinator": "first:70000"}, "HOST:PORT"),
        ({}, {"count": 0}, "at least 1"),
        ({}, {"count": 2, "index": 2}, "counts from 0"),
    ],
)
def test_what_is_missing_or_wrong_is_named(environment, flags, words):
    with pytest.raises(UserError, match=words):
        join(environment, **flags)


def test_torchrun_itself_sets_what_is_read(tmp_path):
    script = tmp_path / "variables.py"
    script.write_text(
        "import json, os, pathlib\n"
        "pathlib.Path(os.environ['RANK']).write_text(json.dumps(dict(os.environ)))"
    )
    port = free_port()
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, script]
    subprocess.run(command, cwd=tmp_path, env={}, check=True, timeout=120)
    for rank in range(2):
        variables = json.loads((tmp_path / str(rank)).read_text())
        assert join(variables) == ("deactivate", f"127.0.0.1:{port + 1}", 2, rank, [rank])


def test_the_pods_of_the_manifest_join_at_the_first():
    service, job = yaml.safe_load_all(*blocks(ROOT / "docs/clusters.md", "yaml"))
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    flags = dict(flag.split("=") for flag in pod["containers"][0]["args"])
    found = join(POD, coordinator=flags["--hosts.coordinator"], count=int(flags["--hosts.count"]))
    first = f"{name}-0.{service['metadata']['name']}:8476"
    assert found == ("deactivate", first, job["spec"]["completions"], 1, [])
    assert job["spec"]["parallelism"] == job["spec"]["completions"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": name}


@pytest.mark.parametrize(
    ("environment", "options", "gpus"),
    [
        ({}, {}, None),
        (TORCHRUN, {}, [3]),
        (SRUN, {}, [1]),
        (SRUN | TORCHRUN, {}, [3]),
        ({"LOCAL_RANK": "-1"}, {}, None),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": "5"}, {}, None),
        (TORCHRUN | {"JAX_LOCAL_DEVICE_IDS": "6,7"}, {}, [6, 7]),
        (TORCHRUN, {"mesh": "fsdp=2"}, None),
    ],
)
def test_a_reward_takes_its_ranks_gpu(environment, options, gpus):
    """As JAX would tell its CUDA plugin, at the moment when the scorer starts it."""
    from jax._src.xla_bridge import _options_from_jax_configs

    def scorer(*args, **settings):
        told = _options_from_jax_configs("cuda").get("visible_devices")
        return mock.MagicMock(score_records=lambda records, **_: [{"score": told == gpus}])

    try:
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch("jaxrm.inference.engine.InferenceEngine", scorer),
        ):
            assert rewards.Reward("model", **options)(["a"], ["b"]) == [True]
    finally:
        for maker in ("cuda", "rocm"):
            jax.config.update(f"jax_{maker}_visible_devices", "all")
