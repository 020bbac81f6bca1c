"""kvplane beside llama.cpp's server on the same GGUF file: their speeds, and kvplane's memory."""

import asyncio
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gguf
import psutil
import serving
import workloads
from machine import Ceilings, cpu_model
from servers import SLOTS, TOKENS_PER_SLOT, Server, kvplane, llama_cpp
from tables import spread, table
from write_gguf import write_gguf

from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.kernels.host import usable_threads

FILES = ("360M-Q8_0", "360M-Q4_0", "1.7B-Q8_0", "1.7B-Q4_0", "1.7B-Q4_K_M")
"""A size of SmolLM2, and a type of llama-quantize."""

BLOCK_SIZE = 16
# The streams fill the pool, so that all of it is in the peak. Each has one block to spare.
KV_BLOCKS = SLOTS * ((workloads.PROMPT_TOKENS + workloads.OUTPUT_TOKENS) // BLOCK_SIZE + 1)
NODE_OPTIONS = {
    "--block-size": BLOCK_SIZE,
    "--kv-blocks": KV_BLOCKS,
    "--max-model-len": TOKENS_PER_SLOT,
}
KV_ITEM_BYTES = 2
ENGINE_MODULE = "kvplane.app.processes.engine"


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    pool: int
    engine_peak: int
    all_peaks: int  # summed, so pages that processes share count more than once


def run(name: str, llama: Path, folder: Path, rounds: int, scratch: Path) -> str:
    """`folder` has the file, or is where it is made."""
    size, kind = name.split("-", 1)
    source = fetch_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct").folder
    file = folder / f"{name}.gguf"
    if not file.exists():
        quantise(source, llama.with_name("llama-quantize"), kind, file, scratch)
    threads = usable_threads()
    with (
        kvplane(file, scratch, NODE_OPTIONS) as ours,
        llama_cpp(llama, file, threads, scratch) as peer,
    ):
        measuring = serving.measure([ours, peer], workloads.SPEEDS, rounds, scratch)
        figures, ceilings = asyncio.run(measuring)
        memory = memory_of(ours, file, source)
    # SmolLM2's head is its table of embeddings, so a decode reads every weight.
    speeds = speed_table(name, figures, ceilings, memory.weights)
    about = f"On {threads} cores of {cpu_model()}.{serving.versions(llama)}"
    return "\n\n".join([speeds, memory_table(name, memory), about])


def quantise(source: Path, program: Path, kind: str, file: Path, scratch: Path) -> None:
    wide = write_gguf(source, "f16", scratch / "f16.gguf")
    subprocess.run([program, wide, file, kind], check=True, stdout=subprocess.DEVNULL)
    wide.unlink()


def memory_of(node: Server, file: Path, source: Path) -> Memory:
    config = read_config(source)
    per_token = 2 * sum(each.heads.kv * each.head_size for each in config.attentions)
    front_end = psutil.Process(node.pid)
    children = front_end.children(recursive=True)
    [engine] = (child for child in children if ENGINE_MODULE in child.cmdline())
    return Memory(
        weights=sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors),
        pool=KV_BLOCKS * BLOCK_SIZE * per_token * KV_ITEM_BYTES,
        engine_peak=peak_bytes(engine),
        all_peaks=sum(map(peak_bytes, [front_end, *children])),
    )


def peak_bytes(process: psutil.Process) -> int:
    """The most that was ever resident, mapped files included."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status)[1])


def speed_table(name: str, figures: serving.Figures, ceilings: list[Ceilings], weights: int) -> str:
    """`weights` are the bytes that a decode reads."""
    cells = {"File": name}
    for workload, by_server in figures.items():
        ours, theirs = by_server.values()
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        cells[workload] = f"{median(ours):,.0f} against {median(theirs):,.0f}: "
        cells[workload] += f"**{spread(ratios, 2)}**"
    one_stream = figures[workloads.ONE_STREAM]["kvplane"]
    bandwidth = median(ceiling.gigabytes_per_s for ceiling in ceilings)
    read = weights * median(one_stream) / 1e9
    cells["One stream's share of bandwidth"] = f"{read / bandwidth:.0%} of {bandwidth:.0f} GB/s"
    cells["Rounds"] = str(len(one_stream))
    return table(list(cells), [list(cells.values())])


def memory_table(name: str, memory: Memory) -> str:
    sizes = {
        "Weights in the file, MiB": memory.weights,
        "KV pool": memory.pool,
        "Engine's peak": memory.engine_peak,
        "Of that, neither weights nor pool": memory.engine_peak - memory.weights - memory.pool,
        "Peaks of all processes": memory.all_peaks,
    }
    return table(["File", *sizes], [[name, *(f"{size / 2**20:,.0f}" for size in sizes.values())]])
