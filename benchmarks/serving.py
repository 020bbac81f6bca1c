"""kvplane beside llama.cpp's server and vLLM's CPU build, in alternating rounds."""

import asyncio
import math
import platform
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from statistics import median

import httpx
import workloads
from machine import Ceilings, cpu_model, measure_ceilings
from servers import Server, kvplane, llama_cpp, vllm_cpu
from tables import spread, table
from workloads import Client
from write_gguf import FORMATS, write_gguf

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.files import locate_tensors
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.host import usable_threads

Figures = dict[str, dict[str, list[float]]]
"""By workload, server and round."""

KNOWN_TEXT = "one, two, three, four, five,"
SETTLE_S = 0.3  # for the last server's threads to stop spinning


def run(model: str, measures: dict, llama: Path, vllm: Path, rounds: int, scratch: Path) -> str:
    folder, threads = fetch_model(model).folder, usable_threads()
    with ExitStack() as stack:
        servers = [stack.enter_context(kvplane(folder, scratch))]
        for name in FORMATS:
            weights = write_gguf(folder, name, scratch / f"{name}.gguf")
            servers.append(stack.enter_context(llama_cpp(llama, weights, threads, scratch)))
        servers.append(stack.enter_context(vllm_cpu(vllm, folder, threads, scratch)))
        figures, ceilings = asyncio.run(measure(servers, measures, rounds, scratch))
    rows = [
        [workload, *map(spread, by_server.values()), f"**{advantage(workload, by_server):.2f}**"]
        for workload, by_server in figures.items()
    ]
    header = ["Measure", *(server.name for server in servers), "Against the best peer"]
    about = f"{rounds} rounds on {threads} cores of {cpu_model()}."
    about += versions(llama) + vllm_version(vllm)
    return "\n\n".join([table(header, rows), shares(folder, figures, ceilings), about])


async def measure(
    servers: list[Server], measures: dict, rounds: int, scratch: Path
) -> tuple[Figures, list[Ceilings]]:
    figures: Figures = defaultdict(lambda: {server.name: [] for server in servers})
    ceilings, no_reuse = [], httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=900, limits=no_reuse, trust_env=False) as http:
        # One seed gives every server the same prompts.
        clients = [Client(server, http, random.Random(0)) for server in servers]
        texts = {c.server.name: (await c.complete(KNOWN_TEXT, 8)).text for c in clients}
        if len(set(texts.values())) > 1:
            raise RuntimeError(f"The servers do not run the same model: {texts}")
        for client in clients:
            await asyncio.gather(*(client.complete(client.prompt(32), 4) for _ in range(8)))
        for number in range(rounds):
            first = number % len(clients)
            for name, workload in measures.items():
                await asyncio.sleep(SETTLE_S)
                ceilings.append(measure_ceilings(usable_threads(), scratch))
                for client in clients[first:] + clients[:first]:
                    await asyncio.sleep(SETTLE_S)
                    server = client.server.name
                    figures[name][server].append(figure := await workload(client))
                    print(f"{number + 1}. {name}, {server}: {figure:.1f}", file=sys.stderr)
    return figures, ceilings


def advantage(workload: str, by_server: dict[str, list[float]]) -> float:
    ours, *peers = map(median, by_server.values())
    return min(peers) / ours if workload == workloads.URGENT else ours / max(peers)


def shares(folder: Path, figures: Figures, ceilings: list[Ceilings]) -> str:
    """A decode reads every weight once. A prefill multiplies by all but the vocabulary's."""
    config, tensors = read_config(folder), locate_tensors(folder)
    parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())
    bandwidth, arithmetic = (median(column) for column in zip(*ceilings, strict=True))
    read = 2 * parameters * median(figures[workloads.ONE_STREAM]["kvplane"]) / 1e9
    tables = 1 if config.tie_word_embeddings else 2
    products = 2 * (parameters - tables * config.vocab_size * config.hidden_size)
    width = sum(each.heads.query * each.head_size for each in config.attentions)
    per_token = products + 2 * width * workloads.LONG_PROMPT_TOKENS
    computed = per_token * median(figures[workloads.PREFILL]["kvplane"]) / 1e9
    return (
        f"One stream reads the weights at {read / bandwidth:.0%} of the {bandwidth:.1f} GB/s that "
        f"memory gave in the same rounds.\nPrefill computes at {computed / arithmetic:.0%} of the "
        f"{arithmetic:.0f} GFLOP/s that float32 multiply-adds gave."
    )


def versions(llama: Path) -> str:
    peer = subprocess.run([llama, "--version"], capture_output=True, text=True, check=True)
    built = " ".join((peer.stdout + peer.stderr).strip().splitlines()[-2:])
    return (
        f"\nkvplane {version('kvplane')}, {CpuKernels().description}, "
        f"Python {platform.python_version()}, torch {version('torch')}.\nllama.cpp {built}."
    )


def vllm_version(python: Path) -> str:
    ask = "from importlib.metadata import version; print(version('vllm-cpu'))"
    return f"\nvllm-cpu {subprocess.check_output([python, '-c', ask], text=True).strip()}."
