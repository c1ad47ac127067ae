"""What `jax.distributed.initialize` is asked for. It is a mock here, so nothing is contacted."""

import os
from unittest import mock

import jax
import pytest

from jaxrm import HostsConfig, UserError
from jaxrm.parallel import launchers

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
MPIRUN_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
MPIRUN_5 |= {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
MPIRUN_4 = MPIRUN_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://first.invalid:1"}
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
        {"KUBERNETES_SERVICE_HOST": "server.invalid"},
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
        (SRUN | MPIRUN_4, ("ompi", None, 4, 3, [1])),
        (MPIRUN_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, ("ompi", None, 4, 3, [])),
        (
            MPIRUN_5 | {"JAX_COORDINATOR_ADDRESS": COORDINATOR},
            ("deactivate", COORDINATOR, 4, 3, [1]),
        ),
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
