"""Starts the servers under test on loopback, and stops them."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

SLOTS = 16
TOKENS_PER_SLOT = 2560
START_TIMEOUT_S = 300


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    request_fields: dict = field(default_factory=dict)


@contextmanager
def kvplane(model: str, scratch: Path) -> Iterator[Server]:
    port, grpc_port = _free_ports(2)
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--grpc-port": grpc_port,
        "--db": f"sqlite:///{scratch / 'audit.db'}",
        "--spool": scratch / "spool",
        "--max-num-seqs": SLOTS,
        "--scheduler-timeout": 30,
        "--device": "cpu",
        "--kernels": "cpu",
    }
    command = [Path(sys.executable).with_name("kvplane"), "serve", model]
    server = Server("kvplane", f"http://127.0.0.1:{port}", {"model": model})
    with _running(server, [*command, "--no-enable-prefix-caching"], options, scratch):
        yield server
        if fallbacks := _metric(server, "kvplane:fallback_decisions_total"):
            raise SystemExit(f"The node made {fallbacks:.0f} decisions without the scheduler.")


@contextmanager
def llama_cpp(program: Path, weights: Path, threads: int, scratch: Path) -> Iterator[Server]:
    [port] = _free_ports(1)
    options = {
        "--model": weights,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": threads,
        "--parallel": SLOTS,
        "--ctx-size": SLOTS * TOKENS_PER_SLOT,
        "--cache-ram": 0,
    }
    name = f"llama.cpp {weights.stem}"
    server = Server(name, f"http://127.0.0.1:{port}", {"cache_prompt": False})
    with _running(server, [program, "--offline"], options, scratch):
        yield server


@contextmanager
def _running(server: Server, command: list, options: dict, scratch: Path) -> Iterator[None]:
    arguments = [*command, *(word for option in options.items() for word in option)]
    log = scratch / f"{server.name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, arguments)), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _healthy(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{server.name} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def _healthy(server: Server) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health", trust_env=False).is_success
    return False


def _metric(server: Server, name: str) -> float:
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    values = [float(line.split()[-1]) for line in lines if line.startswith(name)]
    if not values:
        raise SystemExit(f"{server.name} does not report {name}.")
    return sum(values)


def _free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
