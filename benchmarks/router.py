"""The router beside smg on the same fake-step nodes, its added time, and the pause after a kill.

Requests share long system prompts, of which a node's cache holds only some. A step takes a fixed
time and computes 256 tokens at most, so a prompt that misses the cache takes more steps.

    python benchmarks/router.py [MODEL]
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import aiohttp
from tables import spread, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.needs import REAL_MODEL
from support.processes import NodeProcess, Processes, events, eventually, free_port
from support.smg import in_front_of

STEP_MS = 20
PREFIXES_PER_NODE = 4
PREFIX_WORDS = 1000
KV_BLOCKS = 450  # six prefixes, and what the running requests add
WORDS = ["time", "year", "way", "day", "man", "world", "life", "hand", "part", "place", "work"]


def start_fleet(processes, args):
    scheduler = processes.scheduler()
    flags = ["--scheduler", scheduler.address, "--spool", processes.spool, "--port", 0]
    flags += ["--fake-step-ms", STEP_MS, "--max-num-batched-tokens", 256, "--kv-blocks", KV_BLOCKS]
    named = ["--served-model-name", "m"]
    ports = [free_port() for _ in range(args.nodes)]
    nodes = [
        processes.start(NodeProcess, "node", args.model, *flags, "--grpc-port", port, *named)
        for port in ports
    ]
    addresses = [f"127.0.0.1:{port}" for port in ports]
    router = processes.router(args.model, addresses, scheduler.address, *named)
    for process in (*nodes, router):
        process.ready()
    smg = in_front_of(processes, nodes, "--policy", "cache_aware")
    eventually(lambda: router.log.count("Using the node") >= args.nodes)
    return nodes, router, smg


async def first_token_s(session, url, messages, max_tokens):
    body = {"model": "m", "messages": messages, "max_tokens": max_tokens, "ignore_eos": True}
    began = time.perf_counter()
    first = None
    async with session.post(f"{url}/v1/chat/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        async for line in response.content:
            if first is None and line.startswith(b"data: {"):
                [choice] = json.loads(line.removeprefix(b"data: "))["choices"]
                if choice["delta"].get("content") or choice.get("finish_reason"):
                    first = time.perf_counter() - began
    return first


async def shared_prefixes(url, args, seed, label):
    """Both gateways get the same arrivals. The label keeps each from the other's cached blocks."""
    rng = random.Random(seed)
    prefixes = [
        f"{label} {seed} {index} " + " ".join(rng.choices(WORDS, k=PREFIX_WORDS))
        for index in range(PREFIXES_PER_NODE * args.nodes)
    ]
    async with aiohttp.ClientSession() as session:
        tasks = []
        for _ in range(args.requests):
            messages = [
                {"role": "system", "content": rng.choice(prefixes)},
                {"role": "user", "content": " ".join(rng.choices(WORDS, k=20))},
            ]
            tasks.append(asyncio.create_task(first_token_s(session, url, messages, 12)))
            await asyncio.sleep(rng.expovariate(args.rate))
        return sorted(await asyncio.gather(*tasks))


def cache_counts(nodes):
    names = "vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"
    return [sum(node.metric(name) for node in nodes) for name in names]


def compare(nodes, gateways, args):
    runs = {name: [] for name in gateways}
    for seed in range(args.rounds):
        for name in sorted(gateways, reverse=seed % 2):
            hits_before, queries_before = cache_counts(nodes)
            times = asyncio.run(shared_prefixes(gateways[name].url, args, seed, name))
            hits, queries = cache_counts(nodes)
            hit_rate = (hits - hits_before) / (queries - queries_before)
            runs[name].append(
                (100 * hit_rate, 1e3 * mean(times), 1e3 * times[len(times) * 9 // 10])
            )
    rows = [[name, *map(spread, zip(*each, strict=True))] for name, each in runs.items()]
    ratios = [
        [ours / theirs for ours, theirs in zip(*pair, strict=True)]
        for pair in zip(runs["router"], runs["smg"], strict=True)
    ]
    rows.append(["router / smg", *(spread(each, 2) for each in zip(*ratios, strict=True))])
    print(table(["", "Cached, %", "Mean first token, ms", "90th percentile, ms"], rows), flush=True)


async def added_ms(node, router, pairs):
    """Of requests that come one at a time, to an idle fleet."""
    messages = [{"role": "user", "content": "Hello"}]
    added = []
    async with aiohttp.ClientSession() as session:
        for _ in range(pairs):
            direct = await first_token_s(session, node.url, messages, 1)
            routed = await first_token_s(session, router.url, messages, 1)
            added.append(1e3 * (routed - direct))
    return sorted(added)


def pause_after_a_kill_ms(nodes, router):
    """The longest time between two tokens of a stream."""
    times = []
    for _ in events(router.stream(max_tokens=30)):
        times.append(time.perf_counter())
        if len(times) == 10:
            [victim] = [node for node in nodes if node.metric("vllm:num_requests_running")]
            victim.popen.kill()
            nodes.remove(victim)
    return 1e3 * max(after - before for before, after in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=REAL_MODEL, help="only its tokenizer is used")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=60, help="in a round")
    parser.add_argument("--rate", type=float, default=25, help="requests a second")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        nodes, router, smg = start_fleet(processes, args)
        added = asyncio.run(added_ms(nodes[0], router, pairs=40))
        low, high = added[len(added) // 4], added[len(added) * 3 // 4]
        print(f"Added to a first token: {median(added):.1f} ms (quartiles {low:.1f}, {high:.1f})")
        compare(nodes, {"router": router, "smg": smg}, args)
        pauses = [pause_after_a_kill_ms(nodes, router) for _ in range(args.nodes - 1)]
        print(f"Longest pause after a kill, with steps of {STEP_MS} ms: {spread(pauses)} ms")


if __name__ == "__main__":
    main()
