"""Times kvplane beside llama.cpp's server, in alternating rounds, and prints a Markdown table."""

import argparse
import asyncio
import platform
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from statistics import median

import httpx
from servers import Server, kvplane, llama_cpp
from workloads import WORKLOADS, Client, many_streams
from write_gguf import FORMATS, write_gguf

from kvplane.dataplane.models.source import fetch_model
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.host import usable_threads

Speeds = dict[str, dict[str, list[float]]]
"""Tokens per second by workload, server and round."""

KNOWN_TEXT = "one, two, three, four, five,"
SETTLE_S = 0.3  # for the last server's threads to stop spinning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path, help="a llama-server compiled for this host")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--at-least", type=float, default=0.7, help="fail if a ratio is below this (default 0.7)"
    )
    arguments = parser.parse_args()
    program = arguments.llama_server.resolve()
    if not program.is_file():
        parser.error(f"{program} does not exist")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    folder = fetch_model(arguments.model).folder
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(kvplane(arguments.model, scratch))]
        for name in FORMATS:
            weights = write_gguf(folder, name, scratch / f"{name}.gguf")
            peer = llama_cpp(program, weights, usable_threads(), scratch)
            servers.append(stack.enter_context(peer))
        speeds = asyncio.run(measure(servers, arguments.rounds))

    print(f"{arguments.model}, {arguments.rounds} rounds, tokens/s as median (min-max)")
    print(describe_machine(program), end="\n\n")
    print(table(speeds))
    if any(ratio(by_server) < arguments.at_least for by_server in speeds.values()):
        sys.exit(f"kvplane is below {arguments.at_least} times llama.cpp on a workload.")


async def measure(servers: list[Server], rounds: int) -> Speeds:
    speeds: Speeds = defaultdict(lambda: {server.name: [] for server in servers})
    no_reuse = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=600, limits=no_reuse, trust_env=False) as http:
        # One seed gives every server the same prompts.
        clients = [Client(server, http, random.Random(0)) for server in servers]
        texts = {c.server.name: (await c.complete(KNOWN_TEXT, 8)).text for c in clients}
        if len(set(texts.values())) > 1:
            raise RuntimeError(f"The servers do not run the same model: {texts}")
        for client in clients:
            await many_streams(client)
        for number in range(rounds):
            first = number % len(clients)
            for name, workload in WORKLOADS.items():
                for client in clients[first:] + clients[:first]:
                    await asyncio.sleep(SETTLE_S)
                    speed = await workload(client)
                    speeds[name][client.server.name].append(speed)
                    print(
                        f"{number + 1}. {name}, {client.server.name}: {speed:.1f}", file=sys.stderr
                    )
    return speeds


def ratio(by_server: dict[str, list[float]]) -> float:
    """kvplane's median over that of the faster peer."""
    ours, *peers = map(median, by_server.values())
    return ours / max(peers)


def table(speeds: Speeds) -> str:
    header = ["Workload", *next(iter(speeds.values())), "Ratio to the faster"]
    rows = [header, ["---"] * len(header)]
    for workload, by_server in speeds.items():
        cells = [f"{median(s):.0f} ({min(s):.0f}-{max(s):.0f})" for s in by_server.values()]
        rows.append([workload, *cells, f"{ratio(by_server):.2f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def describe_machine(llama_server: Path) -> str:
    peer = subprocess.run([llama_server, "--version"], capture_output=True, text=True, check=True)
    return (
        f"CPU: {cpu_model()}\n"
        f"kvplane {version('kvplane')}, {CpuKernels().description}, "
        f"Python {platform.python_version()}, torch {version('torch')}\n"
        f"llama.cpp {'; '.join((peer.stdout + peer.stderr).strip().splitlines()[-2:])}"
    )


def cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


if __name__ == "__main__":
    main()
