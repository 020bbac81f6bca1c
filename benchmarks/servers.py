"""Starts the servers under test on loopback, and stops them."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx

SLOTS = 16
TOKENS_PER_SLOT = 2560
START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    request_fields: dict = field(default_factory=dict)
    pid: int | None = None  # once it runs


KVPLANE = Path(sys.executable).with_name("kvplane")
QUIET_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@contextmanager
def kvplane(model: Path, scratch: Path, more_options: dict | None = None) -> Iterator[Server]:
    options = {"--db": f"sqlite:///{scratch / 'audit.db'}", "--max-num-seqs": SLOTS}
    options |= {"--device": "cpu", "--kernels": "cpu"} | (more_options or {})
    with node(
        "kvplane", ["serve", model, "--no-enable-prefix-caching"], options, scratch
    ) as server:
        yield server
        require_no_fallback(server)


@contextmanager
def node(name: str, command: list, options: dict, scratch: Path) -> Iterator[Server]:
    port, grpc_port = free_ports(2)
    options = options | {"--port": port, "--grpc-port": grpc_port, "--scheduler-timeout": 30}
    server = Server(name, f"http://127.0.0.1:{port}")
    with _running(server, [KVPLANE, *command, "--spool", scratch / name], options, scratch) as pid:
        yield replace(server, pid=pid)


def require_no_fallback(server: Server) -> None:
    if fallbacks := metric(server, "kvplane:fallback_decisions_total"):
        raise SystemExit(f"The node made {fallbacks:.0f} decisions without the scheduler.")


@contextmanager
def vllm_cpu(python: Path, model: Path, threads: int, scratch: Path) -> Iterator[Server]:
    """The worker runs inside the engine's process, which is its fastest on few cores."""
    [port] = free_ports(1)
    options = {
        "--model": model,
        "--served-model-name": "model",
        "--host": "127.0.0.1",
        "--port": port,
        "--dtype": os.environ.get("VLLM_DTYPE", "bfloat16"),
        "--max-model-len": 4096,
        "--max-num-seqs": SLOTS,
        "--scheduling-policy": "priority",
        "--distributed-executor-backend": "uni",
    }
    libraries = python.parent.parent / "lib"
    preloaded = [*libraries.glob("libiomp5.so"), *libraries.glob("libtcmalloc_minimal.so.4")]
    environment = QUIET_VLLM | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(threads),
        "LD_PRELOAD": ":".join(map(str, preloaded)),
    }
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--no-enable-prefix-caching"]
    server = Server(f"vLLM {options['--dtype']}", f"http://127.0.0.1:{port}", {"model": "model"})
    with _running(server, command, options, scratch, environment):
        yield server


@contextmanager
def llama_cpp(
    program: Path, weights: Path, threads: int, scratch: Path, more_options: dict | None = None
) -> Iterator[Server]:
    [port] = free_ports(1)
    options = {
        "--model": weights,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": threads,
        "--parallel": SLOTS,
        "--ctx-size": SLOTS * TOKENS_PER_SLOT,
        "--cache-ram": 0,
    } | (more_options or {})
    name = f"llama.cpp {weights.stem}"
    server = Server(name, f"http://127.0.0.1:{port}", {"cache_prompt": False})
    with _running(server, [program, "--offline"], options, scratch):
        yield server


@contextmanager
def process(
    arguments: list, log: Path, environment: dict | None = None
) -> Iterator[subprocess.Popen]:
    with log.open("w") as output:
        started = subprocess.Popen(
            list(map(str, arguments)),
            stdout=output,
            stderr=output,
            env=os.environ | (environment or {}),
        )
    try:
        yield started
    finally:
        started.terminate()
        try:
            started.wait(30)
        except subprocess.TimeoutExpired:
            started.kill()


@contextmanager
def _running(
    server: Server, command: list, options: dict, scratch: Path, environment: dict | None = None
) -> Iterator[int]:
    arguments = [*command, *(word for option in options.items() for word in option)]
    with process(arguments, log := scratch / f"{server.name}.log", environment) as started:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _healthy(server):
            if started.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{server.name} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield started.pid


def _healthy(server: Server) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health", trust_env=False).is_success
    return False


def metric(server: Server, name: str) -> float:
    return metrics(httpx.get(f"{server.url}/metrics", trust_env=False).text, name)[0]


def metrics(page: str, *names: str) -> list[float]:
    lines, sums = page.splitlines(), []
    for name in names:
        if not (values := [float(line.split()[-1]) for line in lines if line.startswith(name)]):
            raise SystemExit(f"The server does not report {name}.")
        sums.append(sum(values))
    return sums


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
