"""Snapshots written out by hand."""

from typing import NamedTuple

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import Limits
from kvplane.contract.snapshot import NO_RUN, Backlog, Images, Requests, Runs, Snapshot, columns


class Row(NamedTuple):
    known: int
    computed: int = 0
    prompt: int | None = None
    priority: int = 0
    waits: bool = False
    leaf: int = NO_RUN
    arrived_ns: int = 0
    first_token_ns: int = 0
    tenant: int = 0
    served: int = 0
    draft_room: int = 0
    acceptance: int = 0
    draft_misses: int = 0
    draft_lag: int = 0
    spans: tuple = ()  # each (start, length, image, encoded)


def decoding(known, **fields):
    return Row(known, computed=known - 1, prompt=1, **fields)


def waiting(known, **fields):
    return Row(known, waits=True, **fields)


def snapshot(
    *rows,
    kv_blocks,
    slots=8,
    budget=64,
    step=1,
    runs=(),
    windows=(0,),
    now_ns=0,
    swap=0,
    cost=None,
    state_blocks=0,
    **limits,
):
    """Blocks hold 4 tokens. Rows are numbered from 1, and `runs` are (parent, blocks)."""
    footprint, holders, table = Footprint(4, windows, state_blocks), [0] * len(runs), []
    for number, row in enumerate(rows, 1):
        private, run = footprint.held(row.computed), row.leaf
        while run != NO_RUN:
            holders[run] += not row.waits
            private -= runs[run][1]
            run = runs[run][0]
        sizes = row.prompt or row.known, row.known, row.computed
        table.append(
            (
                number,
                row.priority,
                row.tenant,
                *sizes,
                not row.waits,
                row.leaf,
                private,
                0,
                row.arrived_ns,
                row.first_token_ns,
                row.served,
                1,
                row.draft_room,
                row.acceptance,
                row.draft_misses,
                row.draft_lag,
            )
        )
    held = sum(row[8] for row in table if row[6])
    held += sum(blocks for (_, blocks), count in zip(runs, holders, strict=True) if count)
    spans = [(number, *span) for number, row in enumerate(rows, 1) for span in row.spans]
    return Snapshot(
        step=step,
        now_ns=now_ns,
        limits=Limits(kv_blocks, slots, budget, slots, **limits),
        footprint=footprint,
        free_blocks=kv_blocks - held,
        requests=Requests(*columns(table, len(Requests._fields))),
        runs=Runs(*columns([(*run, n) for run, n in zip(runs, holders, strict=True)], 3)),
        backlog=Backlog(*columns([], 4)),
        free_swap_blocks=swap,
        cost=cost or StepCost(),
        images=Images(*columns(spans, len(Images._fields))),
    )
