"""Measures what steps take on a GPU besides weights and cache, by running the largest."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import Batch, SamplerState

COSTLIEST = SamplingParams(top_p=0.999, min_p=1e-9, repetition_penalty=1.1, logprobs=20)


@dataclass(frozen=True)
class _AnyText:
    """A grammar that allows every token. Applying its mask takes as much as any other's."""

    vocab_size: int
    complete = False
    fault = ""

    def allowed(self) -> bytes:
        return b"\xff" * math.ceil(self.vocab_size / 8)

    def take(self, token: int) -> None:
        pass

    def ahead(self) -> "_AnyText":
        return self


def largest_step(
    footprint: Footprint, vocab_size: int, tokens: int, rows: int, draws: int
) -> Batch:
    """Every row samples, and drafts make up the other draws. All write to block 0."""
    rows = min(rows, tokens)
    table = [0] * footprint.table_length(math.ceil(tokens / rows))
    state_table = [0] * footprint.state_blocks
    batch = Batch()
    for row in range(rows):
        prompt = [0] * (tokens // rows + (row < tokens % rows))
        batch.add(prompt, start=0, table=table, sampling=COSTLIEST, state_table=state_table)
        if draft := draws // rows + (row < draws % rows) - 1:
            batch.drafts[row] = draft
        batch.states[row] = SamplerState(
            sampling=COSTLIEST,
            tokens=array("i", prompt[: len(prompt) - draft]),
            prompt_tokens=len(prompt) - draft,
            stop_token_ids=frozenset(),
            grammar=_AnyText(vocab_size),
        )
    return batch


def bytes_taken(device: torch.device, run: Callable[[], None]) -> int:
    """By the driver's count, which includes graphs, libraries and the peak that torch caches."""
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info(device)[0]
    run()
    torch.cuda.synchronize(device)
    return max(0, before - torch.cuda.mem_get_info(device)[0])


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's allocator has a type for it. NCCL, the driver and cuBLAS say it in words."""
    said = "out of memory" in str(error) or "CUBLAS_STATUS_ALLOC_FAILED" in str(error)
    return said or isinstance(error, torch.OutOfMemoryError)
