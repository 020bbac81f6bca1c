"""What the best class sees while 10,000 tenants queue and one sends large schemas and texts.

A node with the fake model has 200 slots. Interactive requests arrive at random, and are timed in
each phase of a round. The crowd and the heavy tenant are processes of their own, so that they do
not delay the timing client. Flags that this does not know go to the node.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import aiohttp
import grpc
import numpy as np
from machine import cpu_model
from neighbours import large_schema
from overload import REAL_MODEL, Crowd, eventually, serving
from tables import spread, table

from kvplane.common import descriptors
from kvplane.v1.inference_pb2 import GenerateRequest
from kvplane.v1.inference_pb2_grpc import InferenceStub

RATE = 20  # interactive requests a second
ARRIVALS = 500  # of the crowd, a second
SETTLING_S = 5  # for the last of them to be read, which belongs to the phase before
HEAVY_AT_ONCE = 12  # of each kind
SALTS = itertools.count()


def plain() -> dict:
    return {"prompt": random.choices(range(100), k=64), "ignore_eos": True}


# One interactive request in ten is of each of the last two kinds.
KINDS = [plain] * 8 + [
    lambda: {"prompt": "Hi", "guided_regex": f"[ab]{{200}}{next(SALTS)}"},
    lambda: {"prompt": "other words " * 2100, "truncate_prompt_tokens": 64, "ignore_eos": True},
]


def crowd(node: SimpleNamespace, tenants: int) -> None:
    """A twentieth more clients than the queue holds, so that some are always being shed."""
    clients = {"batch": tenants + tenants // 20}
    Crowd(node, output_tokens=64, tenants=10**9).run(clients, lambda: True, tenants / ARRIVALS)


def heavy_tenant(url: str) -> None:
    text = json.dumps({"prompt": "other words " * 83_000, "service_tier": "batch"})
    fields = {"prompt": "Hi", "max_tokens": 1, "service_tier": "batch"}
    schema = json.dumps(fields | {"guided_json": large_schema(3000)})
    bodies = (lambda: text), (lambda: schema.replace('"k0"', f'"new{next(SALTS)}"'))

    async def client(http: aiohttp.ClientSession, body) -> None:
        while True:
            async with http.post("/v1/completions", data=body()) as response:
                await response.read()

    async def everyone() -> None:
        async with aiohttp.ClientSession(url, headers={"x-kvplane-tenant": "heavy"}) as http:
            await asyncio.gather(*(client(http, body) for body in bodies * HEAVY_AT_ONCE))

    asyncio.run(everyone())


@contextmanager
def running(function, *arguments) -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    os.setpriority(os.PRIO_PROCESS, process.pid, 19)  # as if it were on another machine
    try:
        yield
        assert process.is_alive(), f"{function.__name__} has failed"
    finally:
        process.kill()
        process.join()


async def over_http(http: aiohttp.ClientSession, body: dict) -> AsyncIterator[None]:
    async with http.post("/v1/completions", json=body | {"stream": True}) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            assert not line.startswith(b'data: {"error'), line
            if line.startswith(b"data: {"):
                yield


def over_grpc(channel: grpc.aio.Channel, body: dict) -> AsyncIterator[object]:
    prompt = body.pop("prompt")
    body |= {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    request = GenerateRequest(regex=body.pop("guided_regex", None), **body)
    return InferenceStub(channel).Generate(request)


async def interactive(node, seconds: float) -> tuple[list[float], list[float]]:
    """Each request's first token and longest pause, in milliseconds. Half go over gRPC."""

    async def one(send) -> tuple[float, float]:
        body = random.choice(KINDS)() | {"max_tokens": 32, "priority": 0}
        times = [time.perf_counter()]
        times += [time.perf_counter() async for _ in send(body)]
        first, *pauses = np.diff(times) * 1000
        return first, max(pauses)

    end = time.perf_counter() + seconds
    tasks = []
    async with (
        aiohttp.ClientSession(node.url, connector=aiohttp.TCPConnector(limit=0)) as http,
        grpc.aio.insecure_channel(node.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        ways = partial(over_http, http), partial(over_grpc, channel)
        while time.perf_counter() < end:
            tasks.append(asyncio.create_task(one(random.choice(ways))))
            await asyncio.sleep(random.expovariate(RATE))
        first_tokens, pauses = zip(*await asyncio.gather(*tasks), strict=True)
    return list(first_tokens), list(pauses)


def one_round(node, tenants: int, seconds: float) -> Iterator[tuple[str, list[float], list[float]]]:
    def timed(phase: str, seconds: float) -> tuple[str, list[float], list[float]]:
        return phase, *asyncio.run(interactive(node, seconds))

    yield timed("Alone", seconds)
    with running(crowd, SimpleNamespace(url=node.url, grpc_address=node.grpc_address), tenants):
        yield timed(f"{ARRIVALS} tenants arrive a second", tenants / ARRIVALS)
        eventually(lambda: node.metric("vllm:num_requests_waiting") > 0.98 * tenants)
        time.sleep(SETTLING_S)
        with running(heavy_tenant, node.url):
            eventually(lambda: node.metric("kvplane:requests_preparing", stage="grammar"))
            yield timed(f"{tenants:,} queue, and one is heavy", seconds)
    yield timed("They all leave at once", 5)
    eventually(node.is_idle)


def run(model: str = REAL_MODEL, tenants=10_000, rounds=3, seconds=30, step_ms=50, flags=()) -> str:
    descriptors.raise_limit()
    measured = defaultdict(list)
    with serving(
        model,
        "--fake-step-ms",
        step_ms,
        "--max-num-seqs",
        200,
        "--max-num-queued-reqs",
        tenants,
        *flags,
    ) as node:
        asyncio.run(interactive(node, 3))
        for _ in range(rounds):
            for phase, first_tokens, pauses in one_round(node, tenants, seconds):
                median, p99 = np.percentile(first_tokens, [50, 99])
                alone = p99 if phase == "Alone" else measured["Alone"][-1][1]
                measured[phase].append((median, p99, p99 / alone, max(pauses) / step_ms))
    header = ["Load", "First token p50, ms", "p99, ms", "p99 over alone", "Longest pause, steps"]
    rows = [
        [phase, *map(spread, zip(*figures, strict=True), (0, 0, 2, 1))]
        for phase, figures in measured.items()
    ]
    return f"{table(header, rows)}\n\n{rounds} rounds on {cpu_model()}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="its weights are not loaded")
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--step-ms", type=int, default=50)
    known, others = parser.parse_known_args()
    print(run(**vars(known), flags=others))
