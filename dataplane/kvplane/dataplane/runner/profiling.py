"""Measures what steps take on a GPU besides weights and cache, by running the largest."""

from array import array
from collections.abc import Callable

import torch

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, SamplerState
from kvplane.dataplane.sampling.sampler import Sampler

COSTLIEST = SamplingParams(top_p=0.999, min_p=1e-9, repetition_penalty=1.1, logprobs=20)


def largest_step(footprint: Footprint, tokens: int, rows: int) -> Batch:
    """Every row samples. All write to block 0, so the result means nothing."""
    rows = min(rows, tokens)
    lengths = [tokens // rows + (row < tokens % rows) for row in range(rows)]
    table = [0] * footprint.growth(0, lengths[0])
    batch = Batch([0] * tokens, [0] * rows, lengths, [table] * rows, [COSTLIEST] * rows)
    for row, length in enumerate(lengths):
        batch.states[row] = SamplerState(COSTLIEST, array("i", [0] * length), length, frozenset())
    return batch


def run_step(batch: Batch, forward: Callable[[Batch], torch.Tensor], samples: bool) -> None:
    logits = forward(batch)
    if samples:
        Sampler().draw(logits, batch).wait()


def bytes_taken(device: torch.device, run: Callable[[], None]) -> int:
    """By the driver's count, which includes graphs, libraries and the peak that torch caches."""
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info(device)[0]
    run()
    torch.cuda.synchronize(device)
    return max(0, before - torch.cuda.mem_get_info(device)[0])
