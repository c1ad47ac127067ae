"""Start a real S3 server or a GCS emulator on this machine, with one bucket named `bucket`."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from local_runs.processes import free_port

KEY, SECRET = "dummy-key", "dummy-secret"
_PORTS = ("port", "port.grpc")


class Server:
    """This is a running server. Its `environment` points a client at it, and nowhere else."""

    def __init__(self, command: list[str], log: Path, environment: dict[str, str]) -> None:
        self._command, self._log, self.environment = command, log, environment

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._log.parent
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def await_port(self, host: str, port: int) -> None:
        for _ in range(900):
            with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
                return
            time.sleep(0.1)
        self.kill()
        raise TimeoutError(self._log.read_text()[-2000:])


def seaweed(folder: Path, host: str = "127.0.0.1") -> tuple[Server, Server]:
    """Start SeaweedFS's store and its S3 gateway, which can be killed and restarted separately."""
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    ports = {f"{part}.{p}": free_port() for part in ("master", "volume", "filer") for p in _PORTS}
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-filer", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=40"]
    flags += ["-master.raftHashicorp", "-master.electionTimeout=1s"]
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *flags]
    store = Server(command, folder / "store.log", {})
    store.start()
    store.await_port("127.0.0.1", ports["filer.port.grpc"])

    port, filer = free_port(), f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
    flags = [f"-port={port}", f"-port.grpc={free_port()}", "-port.iceberg=0", f"-ip.bind={host}"]
    environment = {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }
    command = ["weed", "s3", f"-filer={filer}", "-config=s3.json", *flags]
    gateway = Server(command, folder / "s3.log", environment)
    gateway.start()
    gateway.await_port(host, port)
    import s3fs

    client = s3fs.S3FileSystem(endpoint_url=f"http://{host}:{port}", key=KEY, secret=SECRET)
    client.mkdir("bucket")
    # A new store takes about 15 s for its first overwrite, which would outlast a test's lease.
    for _ in range(2):
        client.pipe_file("bucket/warm-up", b"x")
    client.rm("bucket/warm-up")
    return store, gateway


def gcs_emulator(folder: Path) -> Server:
    port = free_port()
    environment = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GCS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "no_proxy": "*",
    }
    flags = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket", "--in-memory"]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--quiet", *flags]
    server = Server(command, folder / "gcs.log", environment)
    server.start()
    server.await_port("127.0.0.1", port)
    return server
