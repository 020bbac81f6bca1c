"""A node's state before a step, as columns. decision.proto says what each one holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.contract.cost import PS_PER_NS, StepCost
from kvplane.contract.footprint import Column, Footprint
from kvplane.contract.settings import Limits

Mask = NDArray[np.bool_]
Table = dict[str, Column]  # columns by name

NO_RUN = -1
TABLES = ("requests", "runs", "backlog", "images")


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
    draft_room: Column
    acceptance: Column
    draft_misses: Column
    draft_lag: Column


class Runs(NamedTuple):
    parent: Column
    blocks: Column
    holders: Column


class Backlog(NamedTuple):
    priority: Column
    tenant: Column
    hidden: Column
    first: Column


class Images(NamedTuple):
    number: Column
    start: Column
    length: Column
    image: Column
    encoded: Column


class Span(NamedTuple):
    """A row of `Images`."""

    start: int
    length: int
    image: int
    encoded: int

    @property
    def end(self) -> int:
        return self.start + self.length


def columns(rows: Sequence[Sequence[int]], width: int) -> list[Column]:
    values = np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width)
    return list(np.ascontiguousarray(values.reshape(-1, width).T))


NO_IMAGES = Images(*columns([], len(Images._fields)))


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
    images: Images = NO_IMAGES
    unknown: dict[str, Table] = field(default_factory=dict)  # a later release's columns, by table

    def __len__(self) -> int:
        return len(self.requests.number)

    def table(self, name: str) -> Table:
        """All columns of one of TABLES."""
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
    def joins(self) -> Mask:
        """Waiting streams whose KV is all in the pool, as after a move. Each costs one decode."""
        joins: Mask = self.has_output & (self.owed == 1) & (self.requests.swapped == 0)
        return joins & ~self.resident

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

    @property
    def has_images(self) -> bool:
        return len(self.images.number) > 0

    def prefill_ns(self) -> Column:
        """The time that each request's owed tokens add to steps, with encoding their images."""
        time_ns = self.cost.prefill_ns(self.requests.computed, self.owed)
        if self.has_images:
            images = self.images
            encoding_ns = images.length * (images.encoded == 0) * self.cost.encode_ps // PS_PER_NS
            np.add.at(time_ns, self.requests.number.searchsorted(images.number), encoding_ns)
        return time_ns

    def spans(self, row: int, tokens: int) -> list[Span]:
        """The spans that a request's next `tokens` reach into, in order."""
        images = self.images
        number = self.requests.number[row]
        first, last = images.number.searchsorted((number, number + 1))
        end = self.requests.computed[row] + tokens
        last = first + images.start[first:last].searchsorted(end) if tokens else first
        cells = (getattr(images, name)[first:last].tolist() for name in Span._fields)
        return list(map(Span, *cells))

    def row_of(self, number: int) -> int | None:
        row = int(np.searchsorted(self.requests.number, number))
        return row if row < len(self) and self.requests.number[row] == number else None
