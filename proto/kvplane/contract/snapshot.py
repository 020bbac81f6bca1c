"""A node's state before a step, as columns. decision.proto says what each one holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Column, Footprint
from kvplane.contract.settings import Limits

Mask = NDArray[np.bool_]
Table = dict[str, Column]  # columns by name

NO_RUN = -1
TABLES = ("requests", "runs", "backlog")


class Requests(NamedTuple):
    number: Column
    priority: Column
    tenant: Column
    prompt: Column
    known: Column
    computed: Column
    resident: Column
    leaf: Column
    private_blocks: Column
    swapped: Column
    arrived_ns: Column
    first_token_ns: Column
    served: Column
    weight: Column


class Runs(NamedTuple):
    parent: Column
    blocks: Column
    holders: Column


class Backlog(NamedTuple):
    priority: Column
    tenant: Column
    hidden: Column
    first: Column


def columns(rows: Sequence[Sequence[int]], width: int) -> list[Column]:
    values = np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width)
    return list(np.ascontiguousarray(values.reshape(-1, width).T))


@dataclass(frozen=True, eq=False)
class Snapshot:
    step: int
    now_ns: int
    limits: Limits
    footprint: Footprint
    free_blocks: int
    requests: Requests
    runs: Runs
    backlog: Backlog
    free_swap_blocks: int
    cost: StepCost
    unknown: dict[str, Table] = field(default_factory=dict)  # a later release's columns, by table

    def __len__(self) -> int:
        return len(self.requests.number)

    def table(self, name: str) -> Table:
        """All columns of `requests`, `runs` or `backlog`."""
        known: Table = getattr(self, name)._asdict()
        return known | self.unknown.get(name, {})

    @cached_property
    def resident(self) -> Mask:
        return self.requests.resident.astype(np.bool_)

    @cached_property
    def owed(self) -> Column:
        return self.requests.known - self.requests.computed

    @cached_property
    def has_output(self) -> Mask:
        has_output: Mask = self.requests.known > self.requests.prompt
        return has_output

    @cached_property
    def decodes(self) -> Mask:
        """Residents that have output and are owed one token. All other work is prefill."""
        decodes: Mask = self.resident & self.has_output & (self.owed == 1)
        return decodes

    @cached_property
    def still_needed(self) -> Column:
        """The new blocks that it takes to compute all of a request's known tokens."""
        footprint = self.footprint
        computed = self.requests.computed
        growth = footprint.growth(computed, self.owed)
        if not any(footprint.windows):  # only a sliding window gives blocks back on the way
            return growth
        highest = footprint.blocks(self.requests.known, self.limits.max_num_batched_tokens)
        needed: Column = np.minimum(growth, highest - footprint.held(computed))
        return needed

    def row_of(self, number: int) -> int | None:
        row = int(np.searchsorted(self.requests.number, number))
        return row if row < len(self) and self.requests.number[row] == number else None
