"""How busy a node keeps its device, near its scheduler and far from it, with a fake model.

Each fake step takes exactly STEP_MS, so a count of steps gives the time that the device was idle.
"""

import asyncio
import multiprocessing
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import msgspec
import numpy as np
from distance import delay
from machine import cpu_model
from servers import KVPLANE, Server, free_ports, metrics, node, process, require_no_fallback
from tables import spread, table

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.source import fetch_model

STEP_MS = 5
RUNNING = 256
QUEUED = 16
MEAN_OUTPUT = 256
# Short turns, so that the machine's speed changes little within a round.
WARM_S = 1.5
TIMED_S = 2
REST_S = 0.5
MOST_REQUESTS = 2000
COUNTED = "vllm:generation_tokens_total", "kvplane:steps_total", "kvplane:decisions_total"


class Pace(NamedTuple):
    tokens_per_s: float
    steps_per_s: float
    steps_per_plan: float


class Case(NamedTuple):
    name: str
    remote: bool = True
    further_ms: int = 0
    leases: bool = True
    async_scheduling: bool = True


CASES = (
    Case("In process", remote=False),
    Case("Remote"),
    Case("Remote, 2 ms further", further_ms=2),
    Case("Remote, 10 ms further", further_ms=10),
    Case("The same without leases, and so without bridges", further_ms=10, leases=False),
    Case("Remote, without async scheduling", async_scheduling=False),
)


def start(case: Case, folder: Path, scratch: Path, stack: ExitStack) -> Server:
    """A node with a scheduler of its own. With none, nobody listens where it looks for one."""
    port, proxy_port = free_ports(2)
    if case.remote:
        command = [KVPLANE, "scheduler", "--port", port, "--db", f"sqlite:///{scratch}/{port}.db"]
        command += [] if case.leases else ["--max-lease-steps", 1]
        stack.enter_context(process(command, scratch / f"scheduler-{port}.log"))
    if case.further_ms:
        arguments = proxy_port, port, case.further_ms / 1000
        proxy = multiprocessing.get_context("spawn").Process(target=delay, args=arguments)
        proxy.start()
        stack.callback(proxy.kill)
    command = ["node", folder, f"--scheduler=127.0.0.1:{proxy_port if case.further_ms else port}"]
    command += [] if case.async_scheduling else ["--no-async-scheduling"]
    options = {"--fake-step-ms": STEP_MS, "--max-num-seqs": RUNNING}
    return stack.enter_context(node(case.name, command, options, scratch))


def run(model: str, rounds: int, scratch: Path) -> str:
    folder = fetch_model(model).folder
    with ExitStack() as stack:
        servers = [start(case, folder, scratch, stack) for case in CASES]
        paces: dict[str, list[Pace]] = {server.name: [] for server in servers}
        for number in range(rounds):
            first = number % len(servers)
            for server in servers[first:] + servers[:first]:
                pace = asyncio.run(throughput(server, read_config(folder).vocab_size))
                paces[server.name].append(pace)
                print(f"{number + 1}. {server.name}: {pace}", file=sys.stderr)
        for server in servers[1:]:
            require_no_fallback(server)
    rows = [[name, *cells(each)] for name, each in paces.items()]
    header = ["Scheduler", "Device busy", "Tokens, of those of full steps back to back"]
    return f"{table([*header, 'Steps for each plan'], rows)}\n\n{rounds} rounds on {cpu_model()}."


def cells(paces: list[Pace]) -> list[str]:
    most_steps_per_s = 1000 / STEP_MS
    return [
        spread([pace.steps_per_s / most_steps_per_s for pace in paces], digits=3),
        spread([pace.tokens_per_s / (RUNNING * most_steps_per_s) for pace in paces], digits=3),
        f"{median(pace.steps_per_plan for pace in paces):.1f}",
    ]


def requests(vocab_size: int) -> list[bytes]:
    """Made beforehand, since the client shares its cores with what is measured."""
    chance = np.random.default_rng()
    return [
        msgspec.json.encode(
            {
                "prompt": chance.choice(vocab_size, 32).tolist(),
                "max_tokens": 4096,
                "stop_token_ids": chance.choice(vocab_size, vocab_size // MEAN_OUTPUT).tolist(),
            }
        )
        for _ in range(MOST_REQUESTS)
    ]


async def throughput(server: Server, vocab_size: int) -> Pace:
    """Each end brings an arrival. Ends come by stop tokens, which no plan can foresee."""
    bodies = iter(requests(vocab_size))

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post(f"{server.url}/v1/completions", data=body) as response:
                response.raise_for_status()
                await response.read()

    async def sample(after_s: float) -> np.ndarray:
        await asyncio.sleep(after_s)
        async with session.get(f"{server.url}/metrics") as response:
            counts = metrics(await response.text(), *COUNTED)
        return np.array([*counts, time.perf_counter()])

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as group,
    ):
        clients = [group.create_task(keep_asking(session)) for _ in range(RUNNING + QUEUED)]
        before, after = await sample(WARM_S), await sample(TIMED_S)
        for client in clients:
            client.cancel()
    await asyncio.sleep(REST_S)  # for its audit to be shipped
    tokens, steps, plans, seconds = after - before
    return Pace(
        tokens_per_s=tokens / seconds, steps_per_s=steps / seconds, steps_per_plan=steps / plans
    )
