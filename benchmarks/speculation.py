"""Speculation through HTTP, against the same node without it and against llama.cpp's own.

Each round has other prompts, which go to every server in an order that turns.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import httpx
from machine import cpu_model
from servers import SLOTS, Server, kvplane, llama_cpp
from serving import SETTLE_S, versions
from speculation_prompts import REPORTED, TUNING, Prompts
from tables import table, write_section
from write_gguf import write_gguf

from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.text.tokenizer_files import load_tokenizer
from kvplane.kernels.host import usable_threads

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
NODE_OPTIONS = {"--kv-blocks": 256, "--max-model-len": 1024}
LLAMA_OPTIONS = {"--parallel": 1, "--ctx-size": 1024}
# The best of a grid, simulated on the tuning prompts with step times from llama-bench.
LLAMA_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 23"
LLAMA_DRAFT = "--spec-type draft-simple --spec-draft-n-max 5 --spec-draft-p-min 0.4"
OFF = "off"
HEADER = ["Workload", "Drafter", "Tokens/s", "Against off", "Against llama.cpp"]
PAGE = Path(__file__).resolve().parents[1] / "docs/speculation.md"


class Workload(NamedTuple):
    name: str
    prompts: Callable[[Prompts, int], list[str]]  # of a round; they are sent at once
    max_tokens: int
    temperature: float = 0
    with_peer: bool = False


def _in_turn(prompts: list[str], first: int, count: int = 1) -> list[str]:
    return [prompts[(first + each) % len(prompts)] for each in range(count)]


EDIT = Workload(
    "One stream edits or quotes", lambda p, n: _in_turn(p.edits, n), 128, with_peer=True
)
CHAT = Workload("One chat stream", lambda p, n: _in_turn(p.chats, n), 96, with_peer=True)
NOISE = Workload("One stream at temperature 2", lambda p, n: _in_turn(p.chats, n), 48, 2.0)
CROWD = Workload(f"{SLOTS} chat streams", lambda p, n: _in_turn(p.chats, n, SLOTS), 40)
WORKLOADS = {"edit": EDIT, "chat": CHAT, "noise": NOISE, "crowd": CROWD}
METHODS = {"ngram": (EDIT, NOISE, CROWD), "draft_model": (CHAT, NOISE, CROWD)}


class Stream(NamedTuple):
    tokens: int
    sent: float
    first_token: float
    last_token: float


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args = args
        self._scratch = scratch
        self._folder = fetch_model(args.model).folder
        self._tokenizer = load_tokenizer(self._folder)
        self._prompts = TUNING if args.tuning else REPORTED

    def run(self) -> str:
        rows = []
        with ExitStack() as throughout:
            off = self._node(throughout, OFF, None)
            for method in self._args.methods:
                with ExitStack() as stack:
                    nodes, peers = self._servers(stack, method)
                    chosen = [WORKLOADS[name] for name in self._args.workloads]
                    workloads = [each for each in METHODS[method] if each in chosen]
                    speeds = asyncio.run(self._measure([off, *nodes], peers, workloads))
                    for workload, by_server in speeds.items():
                        rows += (_row(workload, node, by_server, peers) for node in nodes)
                    print(table(HEADER, rows), file=sys.stderr)  # in case a later server fails
        about = f"{self._args.rounds} rounds on {usable_threads()} cores of {cpu_model()}."
        if self._args.llama_server:
            about += versions(self._args.llama_server)
        return f"{table(HEADER, rows)}\n\n{about}"

    def _servers(self, stack: ExitStack, method: str) -> tuple[list[Server], list[Server]]:
        args = self._args
        if method == "ngram":
            configs = {"n-gram": {"method": "ngram"}}
        else:
            draft = {"model": args.draft_model}
            configs = {"draft model": draft, "draft model, int8": draft | {"quantization": "int8"}}
        nodes = [self._node(stack, name, config) for name, config in configs.items()]
        if not args.llama_server:
            return nodes, []
        words = shlex.split(args.llama_ngram if method == "ngram" else args.llama_draft)
        options = LLAMA_OPTIONS | dict(zip(words[::2], words[1::2], strict=True))
        if method == "draft_model":
            options["--spec-draft-model"] = self._draft_in_8_bits()
        weights = self._gguf(self._folder, "target")
        peer = llama_cpp(args.llama_server, weights, usable_threads(), self._scratch, options)
        return nodes, [stack.enter_context(peer)]

    def _node(self, stack: ExitStack, name: str, config: dict | None) -> Server:
        options = NODE_OPTIONS | ({"--speculative-config": json.dumps(config)} if config else {})
        (scratch := self._scratch / name).mkdir()
        return replace(stack.enter_context(kvplane(self._folder, scratch, options)), name=name)

    def _gguf(self, folder: Path, name: str) -> Path:
        path = self._scratch / f"{name}.gguf"
        return path if path.exists() else write_gguf(folder, self._args.llama_type, path)

    def _draft_in_8_bits(self) -> Path:
        wide = self._gguf(fetch_model(self._args.draft_model).folder, "draft")
        narrow = self._scratch / "draft-Q8_0.gguf"
        quantise = self._args.llama_server.with_name("llama-quantize")
        subprocess.run([quantise, wide, narrow, "Q8_0"], check=True, capture_output=True)
        return narrow

    async def _measure(
        self, nodes: list[Server], peers: list[Server], workloads: list[Workload]
    ) -> dict[str, dict[str, list[float]]]:
        """Tokens a second, by workload, server and round."""
        speeds = defaultdict(lambda: defaultdict(list))
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(timeout=900, limits=no_reuse, trust_env=False) as http:
            for server in nodes + peers:
                await self._stream(http, server, TUNING.edits[0], EDIT._replace(max_tokens=24), 0)
            for number in range(self._args.rounds):
                for workload in workloads:
                    servers = nodes + peers * workload.with_peer
                    first = number % len(servers)
                    for server in servers[first:] + servers[:first]:
                        await asyncio.sleep(SETTLE_S)
                        speed = await self._speed(http, server, workload, number)
                        speeds[workload.name][server.name].append(speed)
                        news = f"{number + 1}. {workload.name}, {server.name}: {speed:.1f}"
                        print(news, file=sys.stderr)
        return speeds

    async def _speed(
        self, http: httpx.AsyncClient, server: Server, workload: Workload, number: int
    ) -> float:
        """That of one stream counts from its first token, and that of many from their sending."""
        prompts = workload.prompts(self._prompts, number)
        streams = await asyncio.gather(
            *(self._stream(http, server, prompt, workload, number) for prompt in prompts)
        )
        if len(streams) == 1:
            return (streams[0].tokens - 1) / (streams[0].last_token - streams[0].first_token)
        elapsed = max(each.last_token for each in streams) - min(each.sent for each in streams)
        return sum(each.tokens for each in streams) / elapsed

    async def _stream(
        self, http: httpx.AsyncClient, server: Server, prompt: str, workload: Workload, seed: int
    ) -> Stream:
        """It may end early. Text that is forced past its end repeats, which flatters a drafter."""
        chat = [{"role": "user", "content": prompt}]
        request = {
            "prompt": self._tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            ),
            "max_tokens": workload.max_tokens,
            "temperature": workload.temperature,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **server.request_fields,
        }
        times = []
        usage = {}
        sent = time.perf_counter()
        async with http.stream("POST", f"{server.url}/v1/completions", json=request) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    usage = event.get("usage") or usage
                    if event.get("choices"):
                        times.append(time.perf_counter())
        return Stream(usage["completion_tokens"], sent, times[0], times[-1])


def _row(
    workload: str, node: Server, speeds: dict[str, list[float]], peers: list[Server]
) -> list[str]:
    own = speeds[node.name]
    others = [speeds[OFF], speeds.get(peers[0].name) if peers else None]
    ratios = (_ratio(own, other) if other else "" for other in others)
    return [workload, node.name, f"{geometric_mean(own):.1f}", *ratios]


def _ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return f"**{geometric_mean(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=TARGET)
    add("--draft-model", default=DRAFT)
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    add("--write", action="store_true", help="put the table in docs/speculation.md")
    add("--tuning", action="store_true", help="use the prompts that settings may be tuned on")
    add("--llama-server", type=Path, metavar="PATH", help="with llama-quantize beside it")
    add("--llama-type", choices=("bf16", "f16"), default="bf16", help="of its target's weights")
    add("--llama-ngram", default=LLAMA_NGRAM, metavar="FLAGS", help="default: %(default)s")
    add("--llama-draft", default=LLAMA_DRAFT, metavar="FLAGS", help="default: %(default)s")
    args = parser.parse_args()
    if args.llama_server and not args.llama_server.is_file():
        parser.error(f"--llama-server {args.llama_server} is no file. Build it, or leave it out")
    with tempfile.TemporaryDirectory() as scratch:
        text = Bench(args, Path(scratch)).run()
    print(text)
    if args.write:
        write_section("speculation", text, page=PAGE)


if __name__ == "__main__":
    main()
