"""kvplane beside llama.cpp's server on the same GGUF file of a mixture of experts."""

import asyncio
from pathlib import Path

import gguf
import quantised
import serving
import workloads
from machine import cpu_model
from servers import kvplane, llama_cpp

from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.kernels.host import usable_threads

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILES = ("granite-f16", "granite-Q8_0")


def run(name: str, llama: Path, folder: Path, rounds: int, scratch: Path) -> str:
    """`folder` has the file, or is where it is made."""
    file = folder / f"{name}.gguf"
    if not file.exists():
        program = llama.with_name("llama-quantize")
        quantised.quantise(fetch_model(MODEL).folder, program, name.split("-")[1], file, scratch)
    threads = usable_threads()
    with (
        kvplane(file, scratch, quantised.NODE_OPTIONS) as ours,
        llama_cpp(llama, file, threads, scratch) as peer,
    ):
        measuring = serving.measure([ours, peer], workloads.SPEEDS, rounds, scratch)
        figures, ceilings = asyncio.run(measuring)
    speeds = quantised.speed_table(name, figures, ceilings, bytes_per_token(file))
    return f"{speeds}\n\nOn {threads} cores of {cpu_model()}.{serving.versions(llama)}"


def bytes_per_token(file: Path) -> int:
    """A decode reads its chosen experts, and every other weight: the embeddings are the head."""
    reader = gguf.GGUFReader(file)
    chosen = reader.fields["granitemoe.expert_used_count"].contents()
    experts = reader.fields["granitemoe.expert_count"].contents()
    return sum(
        tensor.n_bytes * chosen // experts if "_exps." in tensor.name else tensor.n_bytes
        for tensor in reader.tensors
    )
