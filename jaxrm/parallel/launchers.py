"""Join the other processes of a run, as named by flags, Open MPI, Slurm or a TPU pod."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax

from jaxrm.errors import UserError
from jaxrm.parallel.hosts import HostsConfig

logger = logging.getLogger(__name__)

Environment = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a launcher has told this process."""

    method: str = "deactivate"
    """JAX's name for the launcher, if JAX can work out the coordinator from it."""
    count: int | None = None
    index: int | None = None
    alone_on_host: bool = False


def join(config: HostsConfig, emulated: bool) -> None:
    """Does nothing for a process that is alone, or whose program has joined the others itself."""
    arguments = None if jax.distributed.is_initialized() else _arguments(config, emulated)
    if arguments is None:
        return
    # The service would take SIGTERM over, also where the loop is not there to act on it.
    jax.config.update("jax_enable_preemption_service", False)
    if not arguments["process_id"]:
        logger.info("Waiting for the other processes.")
    try:
        jax.distributed.initialize(**arguments)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Can't join the other processes: {error} To train alone, pass --hosts.count 1."
        ) from None


def _arguments(config: HostsConfig, emulated: bool) -> dict[str, Any] | None:
    env = os.environ
    launch = _open_mpi(env) or _slurm(env) or (None if emulated else _tpu_pod(env))
    if config.count == 1 or (launch is None and config == HostsConfig()):
        return None
    launch = launch or Launch()
    settings = {
        "coordinator": config.coordinator or env.get("JAX_COORDINATOR_ADDRESS"),
        "count": config.count or launch.count,
        "index": launch.index if config.index is None else config.index,
    }
    missing = [f"--hosts.{name}" for name, value in settings.items() if value is None]
    if missing and launch.method == "deactivate":
        raise UserError(
            f"A run of several processes needs {' and '.join(missing)}, which no launcher has "
            "given. To train alone, pass --hosts.count 1."
        )
    arguments: dict[str, Any] = {
        "coordinator_address": settings["coordinator"],
        "num_processes": settings["count"],
        "process_id": settings["index"],
        # Always named: left to guess, JAX asks a Kubernetes server wherever it sees one.
        "cluster_detection_method": launch.method,
    }
    if "JAX_LOCAL_DEVICE_IDS" not in env:
        arguments["local_device_ids"] = _own_gpus(launch, env)
    if (config.coordinator or "").startswith(("localhost:", "127.0.0.1:")):
        arguments["coordinator_bind_address"] = config.coordinator  # Else on every interface.
    return arguments


def _own_gpus(launch: Launch, env: Environment) -> list[int]:
    """The GPU with this process's rank on its host; or an empty list, for all that it can see."""
    rank = env.get("OMPI_COMM_WORLD_LOCAL_RANK") or env.get("SLURM_LOCALID")
    given_one = "," not in env.get("CUDA_VISIBLE_DEVICES", ",")
    if launch.count is None or rank is None or launch.alone_on_host or given_one:
        return []
    return [int(rank)]


def _open_mpi(env: Environment) -> Launch | None:
    """Before Slurm, whose variables `mpirun` passes on from its own daemons."""
    if (count := int(env.get("OMPI_COMM_WORLD_SIZE", 1))) <= 1:
        return None
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in env else "deactivate"  # Version 5 has no ORTE.
    alone = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    return Launch(method, count, int(env["OMPI_COMM_WORLD_RANK"]), alone)


def _slurm(env: Environment) -> Launch | None:
    """By the step's tasks: a batch script that runs no `srun` has the job's variables too."""
    if (count := int(env.get("SLURM_STEP_NUM_TASKS", 1))) <= 1:
        return None
    alone = env.get("SLURM_STEP_NUM_NODES") == str(count)
    return Launch("slurm", count, int(env["SLURM_PROCID"]), alone)


def _tpu_pod(env: Environment) -> Launch | None:
    """JAX sets `TPU_ML_PLATFORM` on import where it finds TPU chips. No server is asked here."""
    if "TPU_ML_PLATFORM" not in env:
        return None
    if workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        several = "," in workers or int(env.get("MEGASCALE_NUM_SLICES", 1)) > 1
        return Launch("gketpu") if several else None
    return None if "TPU_SKIP_MDS_QUERY" in env else Launch("gcetpu")
