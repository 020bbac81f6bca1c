"""The board: the live requests as columns, kept current so that a snapshot is one gather."""

from array import array
from collections.abc import Container
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.snapshot import Requests, Runs, columns
from kvplane.dataplane.engine.requests.fair_shares import Shares
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.kv.account import Account
from kvplane.dataplane.kv.ledger import Holding, Ledger
from kvplane.dataplane.protocol.sampling import SamplingParams


class Cells(NamedTuple):
    number: Column
    priority: Column
    tenant: Column  # the index of its share
    prompt: Column
    known: Column
    arrived_ns: Column
    max_tokens: Column
    computed: Column
    swapped: Column
    shared_run: Column
    shared_blocks: Column
    resident: Column
    first_token_ns: Column
    late: Column
    standing: Column  # its latest verdict and reason, as the journal codes them


class Parts(NamedTuple):
    """What each step needs of its requests. Fetching these one by one would cost far more."""

    requests: list[Request]
    ids: list[str]
    accounts: list[Account]
    tokens: list["array[int]"]
    sampling: list[SamplingParams | None]
    notable: list[Container[int]]  # the next tokens that call for a closer look

    def only(self, kept: list[bool]) -> "Parts":
        parts: list[list[Any]] = [list(compress(part, kept)) for part in self]
        return Parts(*parts)


class _AnyToken:
    def __contains__(self, token: object) -> bool:
        return True


ANY_TOKEN = _AnyToken()
_NOTABLE = Parts._fields.index("notable")
_HOLDING = slice(Cells._fields.index("computed"), Cells._fields.index("shared_blocks") + 1)
_ON_ARRIVAL = _HOLDING.start


class RequestTable:
    """Each live request has a slot, which is its index in every column."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.visible = np.zeros(0, np.bool_)  # whether a snapshot has the slot
        self._table = np.zeros((len(Cells._fields), 0), np.int64)
        self.cells = Cells(*self._table)
        self.last_token = np.zeros(0, np.int64)  # of its output
        self.steered = np.zeros(0, np.bool_)
        self._parts = np.zeros((len(Parts._fields), 0), object)
        self._free: list[int] = []

    def add(self, request: Request, tenant: int) -> None:
        if self._free:
            request.slot = self._free.pop()
            self.requests[request.slot] = request
        else:
            request.slot = len(self.requests)
            self.requests.append(request)
            if request.slot == len(self.visible):
                self._grow()
        submission, prompt = request.submission, request.prompt_tokens
        self._table[:, request.slot] = 0
        self._table[:_ON_ARRIVAL, request.slot] = (
            request.number,
            submission.priority,
            tenant,
            prompt,
            prompt,
            submission.arrived_ns,
            submission.max_tokens,
        )
        self.steered[request.slot] = request.steering is not None
        account = request.account
        parts = request, submission.id, account, account.tokens, submission.sampling, ANY_TOKEN
        for kind, part in enumerate(parts):
            self._parts[kind, request.slot] = part

    def look_only_for_stop_tokens(self, request: Request) -> None:
        self._parts[_NOTABLE, request.slot] = request.submission.stop_token_ids

    def parts(self, slots: Column) -> Parts:
        return Parts(*self._parts.take(slots, axis=1).tolist())

    def remove(self, request: Request) -> None:
        self.visible[request.slot] = False
        self._parts[:, request.slot] = None
        self._free.append(request.slot)
        if len(self._free) == len(self.requests):  # let go of the last occupants' tokens
            self.requests, self._free = [], []

    def set_holding(self, slot: int, holding: Holding) -> None:
        self._table[_HOLDING, slot] = holding

    def gather(self) -> tuple[Column, Cells]:
        """The visible slots in order of submission, and a copy of their cells."""
        slots = self.visible.nonzero()[0]
        slots = slots[self.cells.number[slots].argsort()]
        return slots, Cells(*self._table.take(slots, axis=1))

    def _grow(self) -> None:
        more = max(64, len(self.visible))
        self._table = np.pad(self._table, ((0, 0), (0, more)))
        self.cells = Cells(*self._table)
        self._parts = np.pad(self._parts, ((0, 0), (0, more)))
        self.visible = np.pad(self.visible, (0, more))
        self.last_token = np.pad(self.last_token, (0, more))
        self.steered = np.pad(self.steered, (0, more))


def survey(cells: Cells, ledger: Ledger, shares: Shares) -> tuple[Requests, Runs]:
    runs: list[tuple[int, int, int]] = []
    leaf = cells.shared_run - 1  # the root's id, less 1, is NO_RUN
    if cells.shared_run.any():
        ids, id_of_row = np.unique(cells.shared_run, return_inverse=True)
        indexes, runs = ledger.shared_runs(ids.tolist())
        leaf = np.array(indexes, np.int64)[id_of_row]
    requests = Requests(
        number=cells.number,
        priority=cells.priority,
        tenant=cells.tenant,
        prompt=cells.prompt,
        known=cells.known,
        computed=cells.computed,
        resident=cells.resident,
        leaf=leaf,
        private_blocks=ledger.footprint.held(cells.computed) - cells.shared_blocks,
        swapped=cells.swapped,
        arrived_ns=cells.arrived_ns,
        first_token_ns=cells.first_token_ns,
        served=shares.served[cells.tenant],
        weight=shares.weights[cells.tenant],
    )
    return requests, Runs(*columns(runs, len(Runs._fields)))
