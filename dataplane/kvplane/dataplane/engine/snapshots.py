"""The live requests as a scheduler sees them."""

from collections.abc import Callable

import numpy as np

from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Backlog, Requests, Runs, Snapshot, columns
from kvplane.dataplane.engine.images import Encoding
from kvplane.dataplane.engine.records.journal import BEYOND_WINDOW
from kvplane.dataplane.engine.requests import shortlist
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.speculation import draft_columns


class Snapshots:
    def __init__(
        self, requests: LiveRequests, encoding: Encoding, clock: Callable[[], int]
    ) -> None:
        self._requests = requests
        self._table = requests.table
        self._ledger = requests.ledger
        self._encoding = encoding
        self._clock = clock
        self._newly_left_out: list[Request] = []

    def take(self, step: int, cost: StepCost, not_before_ns: int) -> tuple[Snapshot, Column]:
        """The state to decide on, and each row's index in the table."""
        ledger = self._ledger
        for number, holding in ledger.changed_holdings():
            self._table.set_holding(self._requests.by_number[number].index, holding)
        self._requests.shares.follow(self._requests.policy)
        left_out = self._off_the_shortlist()
        indexes, cells = self._table.gather(but=left_out)
        backlog = self._requests.waiting.backlog() + [self._as_backlog(group) for group in left_out]
        leaves, runs = self._shared_runs(cells.shared_run)
        requests = Requests(
            number=cells.number,
            priority=cells.priority,
            tenant=cells.share,
            prompt=cells.prompt,
            known=cells.known,
            computed=cells.computed,
            resident=cells.resident,
            leaf=leaves,
            private_blocks=ledger.footprint.held(cells.computed) - cells.shared_blocks,
            swapped=cells.swapped,
            arrived_ns=cells.arrived_ns,
            first_token_ns=cells.first_token_ns,
            served=self._requests.shares.served[cells.share],
            weight=self._requests.shares.weights[cells.share],
            **draft_columns(cells, self._requests.shares, self._requests.drafter)._asdict(),
        )
        snapshot = Snapshot(
            step=step,
            now_ns=max(self._clock(), not_before_ns),
            limits=self._requests.limits,
            footprint=ledger.footprint,
            free_blocks=ledger.free_blocks + ledger.lent_blocks,
            requests=requests,
            runs=runs,
            backlog=Backlog(*columns(backlog, len(Backlog._fields))),
            free_swap_blocks=ledger.free_swap_blocks,
            cost=cost,
            images=self._encoding.spans(indexes),
        )
        return snapshot, indexes

    def take_newly_hidden(self) -> list[tuple[Request, int]]:
        """Those that the last snapshot may be the first to leave out, each with its window."""
        visible = self._table.columns.visible
        window = self._requests.limits.waiting_window
        hidden = [
            (r, window) for r in self._requests.take_hidden() if r.waits and not visible[r.index]
        ]
        hidden += ((r, shortlist.length(self._requests.limits)) for r in self._newly_left_out)
        self._newly_left_out = []
        return hidden

    def _off_the_shortlist(self) -> list[Column]:
        table = self._table.columns
        most = shortlist.length(self._requests.limits)
        self._newly_left_out = []
        if len(self._requests.waiting) <= most:
            return []
        left_out = shortlist.left_out(
            table, self._requests.shares.served, self._requests.policy, most
        )
        for indexes in left_out:
            newly = indexes[table.verdict_code[indexes] != BEYOND_WINDOW]
            self._newly_left_out += self._table.requests(newly)
        return left_out

    def _as_backlog(self, indexes: Column) -> tuple[int, int, int, int]:
        """One row stands for all that a class's shortlist leaves out, under the oldest's queue."""
        table = self._table.columns
        oldest = indexes[table.number[indexes].argmin()]
        return table.priority[oldest], table.share[oldest], len(indexes), table.number[oldest]

    def _shared_runs(self, run_ids: Column) -> tuple[Column, Runs]:
        """A snapshot's table of shared runs, and each request's row in it."""
        runs: list[tuple[int, int, int]] = []
        leaves = run_ids - 1  # the root's id, less 1, is NO_RUN
        if run_ids.any():
            ids, id_of_request = np.unique(run_ids, return_inverse=True)
            rows, runs = self._ledger.shared_runs(ids.tolist())
            leaves = np.array(rows, np.int64)[id_of_request]
        return leaves, Runs(*columns(runs, len(Runs._fields)))
