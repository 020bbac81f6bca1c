"""What the engine asks of a model: one flat, ragged batch a step, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from kvplane.contract.cost import Work

NO_TOKEN = -1
"""Stands in for a token when a row's logits are not numbers. Only that request fails."""


class Sampling(msgspec.Struct, frozen=True):
    """How to draw a request's tokens. The noise depends on (seed, position) and nothing else."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # in [0, 2**64)


@dataclass(slots=True)
class Batch:
    """A chunk of consecutive tokens for each of some requests. A decode is a chunk of one.

    The token at position p of row r has its KV in block `block_tables[r][p // block_size]`.
    Rows may share blocks that lie wholly before their starts. The tables are the ledger's
    own lists, so they must be read during `submit` and never changed.
    """

    token_ids: list[int] = field(default_factory=list)  # every row's chunk, end to end
    starts: list[int] = field(default_factory=list)  # tokens already in KV, by row
    lengths: list[int] = field(default_factory=list)
    block_tables: Sequence[Sequence[int]] = field(default_factory=list)
    sampling: list[Sampling | None] = field(default_factory=list)  # None: the row yields no token
    work: Work = field(default=Work(0, 0, 0, 0))


Copies = list[tuple[int, int]]
"""Blocks to copy, as (from, to)."""


class Executor(Protocol):
    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        """Copy blocks from the pool to swap space, and after that from swap space to the pool."""

    def submit(self, batch: Batch) -> None:
        """Start a step. It may still be running when this returns."""

    def collect(self) -> list[int]:
        """Wait for the step, and return a token for each row that samples, in row order."""
