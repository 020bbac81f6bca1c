"""What the engine asks of a model: one flat, ragged batch a step, on any device."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import Work
from kvplane.dataplane.protocol.sampling import Logprobs, SamplingParams

NO_TOKEN = -1
"""Stands in for a token when a row's logits are not numbers. Only that request fails."""


class GrammarError(Exception):
    """A grammar cannot be compiled. The message may quote it."""


class Grammar(Protocol):
    """Where one request's output stands in its grammar."""

    @property
    def complete(self) -> bool:
        """No token may follow but one that ends the text."""

    @property
    def fault(self) -> str:
        """Why it cannot go on, or nothing. It may quote the grammar."""

    def allowed(self) -> bytes:
        """A bit for each token that may come next, the lowest bit first."""

    def take(self, token: int) -> None: ...


@dataclass(eq=False, slots=True)
class SamplerState:
    """What the sampler reads and writes of a request that needs more than a plain draw.

    It follows the request's tokens and not its KV, so an eviction changes nothing.
    """

    sampling: SamplingParams
    tokens: "array[int]"  # the request's own, which grow
    prompt_tokens: int
    stop_token_ids: frozenset[int]
    grammar: Grammar | None = None
    counts: Counter[int] = field(default_factory=Counter)  # of the output
    prompt_vocabulary: NDArray[np.int64] | None = None  # worked out when first needed
    logprobs: Logprobs | None = None  # of the latest token
    prompt_logprobs: list[Logprobs] | None = None  # so far; None unless they are still due


@dataclass(slots=True)
class Batch:
    """A chunk of consecutive tokens for each of some requests. A decode is a chunk of one.

    With G layer groups, the token at position p of row r has group g's KV in block
    `block_tables[r][p // block_size * G + g]`. An entry behind a window is -1. Rows may share
    blocks that lie wholly before their starts. The tables are the ledger's own, so they must be
    read during `submit` and never changed.
    """

    token_ids: list[int] = field(default_factory=list)  # every row's chunk, end to end
    starts: list[int] = field(default_factory=list)  # tokens already in KV, by row
    lengths: list[int] = field(default_factory=list)
    block_tables: list[Sequence[int]] = field(default_factory=list)
    sampling: list[SamplingParams | None] = field(
        default_factory=list
    )  # None: the row yields no token
    work: Work = field(default=Work(0, 0, 0, 0))
    steering: dict[int, SamplerState] = field(default_factory=dict)  # by row
    scored: list[int] | None = None  # stands in for what `wanted` would say

    def wanted(self) -> list[int]:
        """The indexes in `token_ids` whose logits are needed, in rising order."""
        if self.scored is not None:
            return self.scored
        ends = zip(accumulate(self.lengths), self.sampling, strict=True)
        return [end - 1 for end, how in ends if how is not None]


Copies = list[tuple[int, int]]
"""Blocks to copy, as (from, to)."""


class Runner(Protocol):
    def swap(self, outgoing: Copies, incoming: Copies) -> None:
        """Copy blocks from the pool to swap space, and after that from swap space to the pool."""

    def duplicate(self, copies: Copies) -> None:
        """Copy blocks within the pool. No block is both read and written."""

    def submit(self, batch: Batch) -> None:
        """Start a step. It may still be running when this returns."""

    def collect(self) -> list[int]:
        """Wait for the step, and return a token for each row that samples, in row order."""
