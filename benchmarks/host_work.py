"""The host's work before a graph's replay, from the engine's lists to the upload. No GPU needed.

The device has an H100's multiprocessors, keeps its buffers in host memory and runs nothing.
"""

import statistics
import time
from array import array
from functools import partial

import torch
from machine import cpu_model
from tables import spread, table

from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Attend, Buffer, Heads, Project, Rotations

HEADS = Heads(query=32, kv=8, size=128)
BLOCK_SIZE = 16
ROUNDS = 31
STEPS = 50
BATCHES = {
    "256 of 1,024 tokens": [1024] * 256,
    "255 of 1,024 and one of 131,072": [1024] * 255 + [131_072],
    "1 of 1,024": [1024],
}


class IdleDevice:
    where = torch.device("cpu")
    name = "idle"
    multiprocessors = 132
    shared_bytes = 228 * 1024

    def load(self, variant):
        pass

    def capture(self, run):
        return lambda: None

    def staging(self, words):
        self.uploaded_bytes = 4 * words
        return torch.empty(words, dtype=torch.int32)


def decode_step(device, contexts):
    """Functions for the layout and for the whole step. One layer stands for all of them."""
    kernels = CudaKernels(device, variant_for(torch.bfloat16))
    qkv = Buffer((HEADS.query + 2 * HEADS.kv) * HEADS.size)
    attended = Buffer(HEADS.query * HEADS.size)
    head = kernels.pack(torch.zeros(8, attended.width, dtype=torch.bfloat16))
    rotations = Rotations(torch.ones(HEADS.size // 2), 1.0, Buffer(HEADS.size))
    attend = Attend(qkv, rotations.out, HEADS, layer=0, out=attended, scale=1.0)
    program = kernels.prepare([rotations, attend, Project(attended, head, Buffer(8))])
    program.reserve(tokens=2048, rows=256, table_width=131_072 // BLOCK_SIZE)
    cache = torch.empty(HEADS.cache_shape(1, 1, BLOCK_SIZE), dtype=torch.bfloat16)
    layout = partial(
        Layout.of,
        token_ids=[1000] * len(contexts),
        starts=[context - 1 for context in contexts],
        lengths=[1] * len(contexts),
        block_tables=[array("i", [0] * (context // BLOCK_SIZE)) for context in contexts],
        sampled=list(range(len(contexts))),
        block_size=BLOCK_SIZE,
    )
    return layout, lambda: program(layout(), cache)


def cpu_us(function):
    function()
    started = time.process_time()
    for _ in range(STEPS):
        function()
    return (time.process_time() - started) / STEPS * 1e6


def run() -> str:
    torch.set_num_threads(CudaKernels.torch_threads)
    devices = [IdleDevice() for _ in BATCHES]
    steps = list(map(decode_step, devices, BATCHES.values()))
    rounds = [[(cpu_us(layout), cpu_us(step)) for layout, step in steps] for _ in range(ROUNDS)]
    rows = []
    for index, name in enumerate(BATCHES):
        layout_us, step_us = zip(*(times[index] for times in rounds), strict=True)
        ratios = [times[index][1] / times[0][1] for times in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        upload = f"{devices[index].uploaded_bytes / 1024:,.0f}"
        rows.append([name, spread(layout_us), spread(step_us), ratio, upload])
    header = ["Decodes", "Layout, µs", "All, µs", "Times the first row", "Upload, KiB"]
    return f"{table(header, rows)}\n\nCPU time, in {ROUNDS} interleaved rounds on {cpu_model()}."


if __name__ == "__main__":
    print(run())
