"""Lose one of two hosts in a save to S3, resume on one, and compare with an unbroken run.

Each host is a network namespace with its own name, home and temporary folder, and reads the model
and the data from the bucket. Everything is inside a namespace with no route out. It needs root,
`ip` and SeaweedFS's `weed`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from local_runs import servers
from local_runs.inputs import small_run

from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.checkpoints.opening import find_checkpoint
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.parallel.placement import whole
from jaxrm.storage import buckets
from jaxrm.storage.paths import locate

STEPS, LOST_STEP = 12, 6


def shell(*lines: str) -> None:
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def start_host(number: int, disk: Path, settings: dict[str, object]) -> subprocess.Popen:
    """Start a host with an empty file system over `disk`, which hides the server's files."""
    name, address = f"host{number}", f"10.0.0.{number + 2}"
    shell(
        f"ip netns add {name}",
        f"ip link add {name} type veth peer name eth0 netns {name}",
        f"ip link set {name} master switch up",
        f"ip -n {name} address add {address}/24 dev eth0",
        f"ip -n {name} link set eth0 up",
        f"ip -n {name} link set lo up",
    )
    boot = f'hostname {address}; mount -t tmpfs disk "$HOME"; cd "$HOME"; exec "$@"'
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = ["sh", "-ec", boot, "sh", sys.executable, "-m", "jaxrm", "train", *flags]
    home = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(disk))
    return subprocess.Popen(
        ["ip", "netns", "exec", name, "unshare", "--uts", *command], env=os.environ | home
    )


def trial(disk: Path, stack: contextlib.ExitStack) -> dict[str, object]:
    store, gateway = servers.seaweed(disk, "10.0.0.1")
    for server in (store, gateway):
        stack.callback(server.kill)
    os.environ.update(gateway.environment)
    inputs, bucket = disk / "inputs", locate("s3://bucket")
    local = small_run(inputs) | {"train.max_steps": STEPS}
    buckets.upload(inputs, bucket, buckets.local_names(inputs))
    settings = {key: str(value).replace(str(inputs), str(bucket)) for key, value in local.items()}
    run, unbroken = RunFolder(bucket / "run"), RunFolder(bucket / "unbroken")

    def start(number: int, folder: RunFolder, **flags: object) -> subprocess.Popen:
        host = start_host(number, disk, settings | {"output": folder.path} | flags)
        stack.callback(host.kill)
        return host

    pair = {"hosts.coordinator": "10.0.0.2:7000", "hosts.count": 2, "mesh": "dp=2,fsdp=2"}
    hosts = [start(i, run, cpu_devices=2, **pair, **{"hosts.index": i}) for i in range(2)]
    while not buckets.listing(run.checkpoints / str(LOST_STEP)):
        if any(host.poll() is not None for host in hosts):
            sys.exit("A host ended before it was killed.")
        time.sleep(0.02)
    hosts[1].kill()
    reference = start(2, unbroken, cpu_devices=1)
    with contextlib.suppress(subprocess.TimeoutExpired):  # Then the scheduler ends the job.
        hosts[0].wait(20)
    hosts[0].kill()
    left = saved_steps(run.checkpoints)
    statuses = [start(3, run, cpu_devices=3, mesh="fsdp=3").wait(), reference.wait()]

    ends = [find_checkpoint(folder.path, STEPS) for folder in (run, unbroken)]
    weights = [
        [end.readers()[n](whole(s.shape)) for n, s in end.param_specs.items()] for end in ends
    ]
    lines = [[(x["step"], *x) for x in folder.read_metrics()] for folder in (run, unbroken)]
    return {
        "committed_at_the_loss": left,
        "statuses": statuses,
        "same_lines": lines[0] == lines[1],
        "difference": max(float(np.abs(a - b).max()) for a, b in zip(*weights, strict=True)),
    }


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, __file__, "--inside"])
    shell(
        "mount -t tmpfs run /run",
        "ip link set lo up",
        "ip link add switch type bridge",
        "ip address add 10.0.0.1/24 dev switch",
        "ip link set switch up",
    )
    with tempfile.TemporaryDirectory() as disk, contextlib.ExitStack() as stack:
        result = trial(Path(disk), stack)
    print(json.dumps(result))
    cut_short = LOST_STEP not in result["committed_at_the_loss"]
    sound = result["statuses"] == [0, 0] and result["same_lines"] and result["difference"] < 1e-5
    sys.exit(0 if cut_short and sound else 1)


if __name__ == "__main__":
    main()
