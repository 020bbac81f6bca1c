"""Streamed tokens for each second of a router's CPU time, by the number of its nodes.

The router is the real process. This one plays its clients, and its nodes' ends of the links.

    python benchmarks/router_core.py [MODEL]
"""

import argparse
import asyncio
import secrets
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import grpc
import psutil
import uvloop
from msgspec.structs import replace
from tables import spread, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from kvplane.app.cli import extras
from kvplane.common import descriptors
from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.dataplane.frontend.identity import identity_of
from kvplane.dataplane.models.weights.hub import Hub
from kvplane.dataplane.models.weights.source import find_without_weights
from kvplane.dataplane.protocol import router_link as link
from kvplane.dataplane.protocol.messages import Ready, Report
from kvplane.dataplane.text.tokenizer import Tokenizer
from support.needs import REAL_MODEL
from support.processes import Processes

STEP_S = 0.05
READY = Ready(8192, 1 << 20, frozenset(), 16, 100_000, 256, DEFAULT_CLASSES)


class Node:
    """Gives each of its requests a token at every step, for ever."""

    def __init__(self):
        self.outbox = link.Outbox()
        self.requests = []
        self.accepted = []
        self.beat_s = 1.0
        self.told_at = 0.0

    async def listen(self, pieces):
        inbox = link.Inbox(link.to_node)
        async for piece in pieces:
            for message in inbox.take(piece):
                if isinstance(message, link.Assign):
                    self.accepted += [choice.id for choice in message.submit.choices()]
                elif isinstance(message, link.Pulse):
                    self.beat_s = message.at_least_s

    def step(self, token):
        self.requests += self.accepted
        if self.requests or time.monotonic() - self.told_at >= self.beat_s:
            tokens = [token] * len(self.requests)
            news = {"accepted": self.accepted, "yielded": self.requests, "tokens": tokens}
            self.outbox.send(link.Update(replace(Report.empty(), **news)))
            self.told_at = time.monotonic()
        self.accepted = []


async def start_nodes(count, identity, token):
    nodes = []

    async def serve(pieces, context):
        nodes.append(node := Node())
        run = secrets.token_hex(8)
        ready = replace(READY, node_name=run, revision=identity.revision)
        node.outbox.send(link.Welcome(run=run, model="m", identity=identity, ready=ready))
        listening = asyncio.create_task(node.listen(pieces))
        try:
            async for piece in node.outbox.pieces():
                await context.write(piece)
        finally:
            listening.cancel()
            nodes.remove(node)

    async def keep_stepping():
        while True:
            await asyncio.sleep(STEP_S - time.monotonic() % STEP_S)
            for node in nodes:
                node.step(token)

    methods = {"Link": grpc.stream_stream_rpc_method_handler(serve)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(link.SERVICE, methods)])
    addresses = [f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for _ in range(count)]
    await server.start()
    return server, asyncio.create_task(keep_stepping()), addresses


async def measure(router, nodes, args):
    """Tokens for each second of CPU time, in each of a few periods."""
    while router.log.count("Using the node") < nodes:
        await asyncio.sleep(0.1)
    await asyncio.to_thread(router.ready)
    process = psutil.Process(router.popen.pid)
    body = {"prompt": "Hello", "max_tokens": 8000, "stream": True}

    async def read(response):
        async for _ in response.content.iter_any():
            pass

    async def sample():
        tokens = await asyncio.to_thread(router.metric, "vllm:generation_tokens_total")
        return tokens, sum(process.cpu_times()[:2])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        url = f"{router.url}/v1/completions"
        responses = await asyncio.gather(
            *(session.post(url, json=body) for _ in range(args.streams))
        )
        readers = [asyncio.create_task(read(response)) for response in responses]
        rates = []
        for _ in range(3):
            tokens_before, cpu_before_s = await sample()
            await asyncio.sleep(args.seconds)
            tokens, cpu_s = await sample()
            rates.append((tokens - tokens_before) / (cpu_s - cpu_before_s))
        for reader in readers:
            reader.cancel()
    return rates


async def run(processes, args):
    scheduler = processes.scheduler()
    source = find_without_weights(args.model, None, Hub(), None)
    tokenizer = Tokenizer(source.tokenizer_folder)
    identity = identity_of(source.folder, tokenizer, source.revision)
    token = tokenizer.encode(" the", add_special_tokens=False)[-1]
    rows = []
    for count in args.nodes:
        server, stepping, addresses = await start_nodes(count, identity, token)
        router = processes.router(args.model, addresses, scheduler.address)
        rows.append([f"{count:,}", spread(await measure(router, count, args))])
        router.kill()
        stepping.cancel()
        await server.stop(None)
    print(table(["Nodes", f"Tokens a second of a core, in {args.streams} streams"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=REAL_MODEL, help="only its tokenizer is used")
    parser.add_argument("--nodes", type=int, nargs="+", default=[4, 64, 1000])
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=1, help="of each of three periods")
    args = parser.parse_args()
    descriptors.raise_limit()
    extras.do_without_torch()
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        uvloop.run(run(processes, args))


if __name__ == "__main__":
    main()
