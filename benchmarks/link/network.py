"""Two Ray nodes in network namespaces of their own, joined by a shaped veth pair and by nothing else."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, BenchmarkError
from offbeat.actors.cluster import private_home

_PORT = 6379
_START_TIMEOUT = 120.0  # seconds
_PROBE_BYTES = 125_000_000  # a second's worth
_NODE = """
import json, pathlib, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = json.loads(sys.argv[1])
node = Node(RayParams(**parameters), head="gcs_address" not in parameters)
pathlib.Path(sys.argv[2]).touch()
signal.pause()
"""
_SINK = """
import socket, sys, time

server = socket.create_server((sys.argv[1], 0))
print(server.getsockname()[1], flush=True)
line, buffer, count = server.accept()[0], bytearray(1 << 20), 0
began = time.monotonic()
while size := line.recv_into(buffer):
    count += size
print(count * 8e-9 / (time.monotonic() - began))
"""
_SOURCE = "import socket, sys; socket.create_connection(sys.argv[1:3]).sendall(bytes(int(sys.argv[3])))"


@dataclass(frozen=True)
class Host:
    name: str  # also a Ray resource that only its node has
    ip: str

    @property
    def namespace(self) -> str:
        return f"offbeat-{os.getpid()}-{self.name}"


NEAR, FAR = Host("near", "10.77.0.1"), Host("far", "10.77.0.2")


@dataclass(frozen=True)
class Network:
    environment: dict[str, str]  # for a process that joins the cluster
    address: str = f"{NEAR.ip}:{_PORT}"

    @staticmethod
    def inside(host: Host, *command: str) -> list[str]:
        return ["ip", "netns", "exec", host.namespace, *command]

    def rate(self) -> float:
        """Gbit/s of one TCP stream, from the near node to the far one."""
        command = self.inside(FAR, sys.executable, "-c", _SINK, FAR.ip)
        with _process(command, stdout=subprocess.PIPE) as sink:
            assert sink.stdout is not None
            port = sink.stdout.readline().decode().strip()
            _run(*self.inside(NEAR, sys.executable, "-c", _SOURCE, FAR.ip, port, str(_PROBE_BYTES)))
            return float(sink.stdout.readline())


@contextlib.contextmanager
def two_nodes(logs: Path, tap: Path) -> Iterator[Network]:
    """The head is the near node. `tap` comes first on the far node's import path."""
    if not (psutil.LINUX and os.geteuid() == 0 and shutil.which("ip") and shutil.which("tc")):
        raise BenchmarkError("Making network namespaces needs Linux, root, and `ip` and `tc` from iproute2.")
    with contextlib.ExitStack() as stack:
        for host in (NEAR, FAR):
            _run("ip", "netns", "add", host.namespace)
            stack.callback(_run, "ip", "netns", "delete", host.namespace)
        _wire()
        settings = {
            **stack.enter_context(private_home()),
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for an outward address; each node is given its own
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        network = Network(settings)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        for host, path in ((NEAR, str(ROOT)), (FAR, f"{tap}{os.pathsep}{ROOT}")):
            environment = {**os.environ, **settings, "PYTHONPATH": path, "LINK_CALLS": str(logs / "calls.jsonl")}
            stack.enter_context(_node(network, host, scratch / host.name, logs / f"{host.name}.log", environment))
        yield network


def _wire() -> None:
    _run("ip", "-n", NEAR.namespace, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", FAR.namespace)
    for host in (NEAR, FAR):
        _run("ip", "-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", "wire")
        for device in ("lo", "wire"):
            _run("ip", "-n", host.namespace, "link", "set", device, "up")
        shape = ("tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms")
        _run("tc", "-n", host.namespace, "qdisc", "add", "dev", "wire", "root", *shape)


@contextlib.contextmanager
def _node(network: Network, host: Host, scratch: Path, log: Path, environment: dict[str, str]) -> Iterator[None]:
    head = {"gcs_server_port": _PORT, "include_dashboard": False}
    parameters = {
        "node_ip_address": host.ip,
        "num_cpus": 4,
        "num_gpus": 0,
        "resources": {host.name: 8},
        "object_store_memory": 2 << 30,
        "temp_dir": str(scratch),
        **(head if host is NEAR else {"gcs_address": network.address}),
    }
    ready, deadline = scratch.with_suffix(".ready"), time.monotonic() + _START_TIMEOUT
    command = network.inside(host, sys.executable, "-c", _NODE, json.dumps(parameters), str(ready))
    with log.open("w") as file, _process(command, stdout=file, stderr=file, env=environment) as process:
        while not ready.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"The {host.name} Ray node did not start. See {log}.")
            time.sleep(0.1)
        yield


@contextlib.contextmanager
def _process(command: list[str], **options: object) -> Iterator[subprocess.Popen[bytes]]:
    """It ends with the block, and so do its descendants."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:  # type: ignore[call-overload]
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                for member in [root, *root.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        member.kill()


def _run(*command: str) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise BenchmarkError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
