"""Join the other processes of a run, as named by flags, torchrun, Open MPI, Slurm or a TPU pod."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrm.errors import UserError
from jaxrm.parallel.hosts import HostsConfig

logger = logging.getLogger(__name__)

Environment = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Launch:
    """This is what a launcher has told this process."""

    method: str = "deactivate"
    """JAX's name for the launcher, if JAX can work out the coordinator from it."""
    count: int | None = None
    index: int | None = None
    gpus: Sequence[int] = ()
    """The indices of this process's GPUs, among those that it sees. If empty, it takes all."""
    coordinator: str | None = None


def join(config: HostsConfig, emulated: bool) -> None:
    """Start `jax.distributed` with the run's other processes.

    This does nothing if the process is alone, or if its program has joined the others itself.
    """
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


def take_own_gpu() -> None:
    """Limit JAX to this process's GPU, where the process is a rank of another library's trainer.

    This has no effect once JAX has started.
    """
    env = os.environ
    if jax.config.values["jax_cuda_visible_devices"] != "all":
        return
    launch = _open_mpi(env) or _slurm(env) or Launch()
    rank = env.get("LOCAL_RANK", "")  # Accelerate and DeepSpeed set it too, and -1 means none.
    gpus = _one_gpu(int(rank), env) if rank.isdecimal() else launch.gpus
    ids = env.get("JAX_LOCAL_DEVICE_IDS") or ",".join(map(str, gpus))
    if ids:
        for platform in ("cuda", "rocm"):
            jax.config.update(f"jax_{platform}_visible_devices", ids)


def _arguments(config: HostsConfig, emulated: bool) -> dict[str, Any] | None:
    """Return the arguments of `jax.distributed.initialize`, or None if this process is alone."""
    env = os.environ
    launch = _torchrun(env) or _open_mpi(env) or _slurm(env)
    if launch is None and not emulated:
        launch = _tpu_pod(env)
    if config.count == 1 or (launch is None and config == HostsConfig()):
        return None
    launch = launch or _indexed_job(env)
    coordinator = config.coordinator or env.get("JAX_COORDINATOR_ADDRESS") or launch.coordinator
    settings = {
        "coordinator": coordinator,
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
        "coordinator_address": coordinator,
        "num_processes": settings["count"],
        "process_id": settings["index"],
        # Always named: left to guess, JAX asks a Kubernetes server wherever it sees one.
        "cluster_detection_method": launch.method,
    }
    if "JAX_LOCAL_DEVICE_IDS" not in env:
        arguments["local_device_ids"] = list(launch.gpus)
    named = coordinator if coordinator == launch.coordinator else config.coordinator
    if (named or "").startswith(("localhost:", "127.0.0.1:")):
        arguments["coordinator_bind_address"] = named  # JAX's default is every interface.
    return arguments


def _visible_gpus(env: Environment) -> int | None:
    named = env.get("CUDA_VISIBLE_DEVICES")
    return None if named is None else len(named.split(","))


def _one_gpu(rank: int, env: Environment) -> Sequence[int]:
    """Return the GPU with this process's rank on its host, or none if it was given its own."""
    visible = _visible_gpus(env)
    return [rank] if visible is None or visible > max(rank, 1) else ()


def _torchrun(env: Environment) -> Launch | None:
    """Detect torchrun, which comes before the launchers that may have started it.

    Other scripts export `RANK` too, but no run id.
    """
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    count = int(env.get("WORLD_SIZE", 1))
    if count <= 1:
        return None
    on_host = int(env["LOCAL_WORLD_SIZE"])
    host = "127.0.0.1" if on_host == count else env["MASTER_ADDR"]
    # torchrun's own store listens on MASTER_PORT.
    port = env.get("JAX_COORDINATOR_PORT") or int(env["MASTER_PORT"]) + 1
    return Launch(
        count=count,
        index=int(env["RANK"]),
        gpus=_one_gpu(int(env["LOCAL_RANK"]), env) if on_host > 1 else (),
        coordinator=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
    )


def _open_mpi(env: Environment) -> Launch | None:
    """Detect Open MPI. It comes before Slurm, whose variables `mpirun` passes on too."""
    count = int(env.get("OMPI_COMM_WORLD_SIZE", 1))
    if count <= 1:
        return None
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in env else "deactivate"  # Version 5 has no ORTE.
    rank = int(env.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    gpus = _one_gpu(rank, env) if env.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1") != "1" else ()
    return Launch(method, count, int(env["OMPI_COMM_WORLD_RANK"]), gpus)


def _slurm(env: Environment) -> Launch | None:
    """Detect Slurm by its step's tasks, since a script without `srun` has the job's variables."""
    count = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if count <= 1:
        return None
    return Launch("slurm", count, int(env["SLURM_PROCID"]), _gpus_of_task(count, env))


def _gpus_of_task(tasks: int, env: Environment) -> Sequence[int]:
    """Return this task's share of the node's GPUs, or none if Slurm has bound GPUs to tasks."""
    by_node = re.findall(r"(?:^|,)(\d+)", env.get("SLURM_STEP_TASKS_PER_NODE", ""))  # As 4(x2),3
    evenly = math.ceil(tasks / int(env.get("SLURM_STEP_NUM_NODES", 1)))
    on_node = max(map(int, by_node), default=evenly)
    visible = _visible_gpus(env) or on_node
    per_task = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # As a100:2
    is_bound = str(visible) == per_task or visible < max(
        on_node, int(env.get("SLURM_GPUS_ON_NODE", 0))
    )
    if on_node == 1 or is_bound:
        return ()
    rank = int(env.get("SLURM_LOCALID", 0))
    share = visible // on_node
    return range(rank * share, (rank + 1) * share)


def _indexed_job(env: Environment) -> Launch:
    """Read the index of a Kubernetes indexed job.

    Kubernetes numbers the pods of a sweep too, so this is used only if a `--hosts` flag is given.
    """
    index = env.get("JOB_COMPLETION_INDEX")
    return Launch(index=int(index) if index else None)


def _tpu_pod(env: Environment) -> Launch | None:
    """Detect a TPU pod, without asking any server.

    JAX sets `TPU_ML_PLATFORM` on import where it finds TPU chips.
    """
    if "TPU_ML_PLATFORM" not in env:
        return None
    workers = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if workers:
        several = "," in workers or int(env.get("MEGASCALE_NUM_SLICES", 1)) > 1
        return Launch("gketpu") if several else None
    return None if "TPU_SKIP_MDS_QUERY" in env else Launch("gcetpu")
