"""The journal: all that happens in one turn of the engine, for the audit and for clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Plan, Reason, Verdict, Verdicts
from kvplane.contract.snapshot import Snapshot
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.requests.table import RequestTable
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.runner.interface import SamplerState

# A request that flaps between granted and deferred, as under a prefill interval, would fill
# the events table. After this many changes only one in this many is kept, and all evictions.
CHANGES_IN_FULL = 100

# A request's standing packs what counts as a change: verdict, reason, and being late.
_REASONS, _LATE = 256, 1 << 16
_BEYOND_WINDOW = Verdict.DEFERRED * _REASONS + Reason.BEYOND_WINDOW


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    fallback: bool
    waited_ns: int  # how long the engine stood still for it
    at_ns: int = 0  # when its verdicts began to hold
    latency_ns: int = 0
    asked_ahead: bool = False
    asked_ns: int = 0


class Step(NamedTuple):
    number: int
    started_ns: int
    duration_ns: int
    swap_ns: int
    bridge: int = 0  # the steps that were reserved during it


class Change(NamedTuple):
    request: Request
    step: int
    at_ns: int
    verdict: int
    tokens: int = 0
    reason: int = 0
    other: Request | None = None
    needed: int = 0
    available: int = 0
    swap: bool = False
    outlook: int = 0
    coalesced: int = 0


@dataclass(slots=True)
class Turn:
    arrivals: list[Request] = field(default_factory=list)
    decision: Decision | None = None
    changes: list[Change] = field(default_factory=list)
    left_out: list[Change] = field(default_factory=list)  # as flapping; latencies count them
    admissions: list[Request] = field(default_factory=list)  # first admissions only
    step: Step | None = None
    yielded: list[Request] = field(default_factory=list)
    yielded_ids: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # one for each of `yielded`
    logprobs: dict[str, Logprobs] = field(default_factory=dict)  # by id
    prompt_logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    ends: list[Request] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.arrivals or self.step or self.ends or self.decision)


class Journal:
    def __init__(self, board: RequestTable) -> None:
        self.turn = Turn()
        self._next: Turn | None = None
        self._board = board
        self._unrecorded: dict[Request, Change] = {}

    def take_turn(self) -> Turn:
        turn, self.turn, self._next = self.turn, self._next or Turn(), None
        return turn

    @contextmanager
    def next_turn(self) -> Iterator[None]:
        """What comes during a step belongs after that step."""
        current, self.turn = self.turn, Turn()
        try:
            yield
        finally:
            self.turn, self._next = current, self.turn

    def note_decision(
        self, decision: Decision, rows: Verdicts, slots: Column, live: dict[int, Request]
    ) -> None:
        """Note each change of verdict among the rows that apply. Call this before they do."""
        self.turn.decision = decision
        step, standings = decision.snapshot.step, self._board.cells.standing
        now = rows.verdict * _REASONS + rows.reason + (rows.outlook == Outlook.LATE.value) * _LATE
        changed = (standings[slots] != now).nonzero()[0]
        if not len(changed):
            return
        standings[slots] = now
        cells = (column[changed].tolist() for column in (slots, *rows))
        for slot, verdict, tokens, reason, other, needed, available, swap, outlook, _ in zip(
            *cells, strict=True
        ):
            request = self._board.requests[slot]
            if verdict == Verdict.PREEMPTED:
                tokens = request.account.computed
            what = verdict, tokens, reason, live.get(other), needed, available
            self._note(Change(request, step, decision.at_ns, *what, swap > 0, outlook))

    def note_hidden(self, decision: Decision, requests: list[Request]) -> None:
        snapshot = decision.snapshot
        standings, window = self._board.cells.standing, snapshot.limits.waiting_window
        for request in requests:
            if standings[request.slot] != _BEYOND_WINDOW:
                standings[request.slot] = _BEYOND_WINDOW
                what = Verdict.DEFERRED, 0, Reason.BEYOND_WINDOW, None, window + 1, window
                outlook = Outlook.LATE if request.late else Outlook.ON_TIME
                self._note(Change(request, snapshot.step, decision.at_ns, *what, False, outlook))

    def note_logprobs(self, request_id: str, steering: SamplerState) -> None:
        """Take them now, since the next step may be under way before this one is reported."""
        if steering.logprobs:
            self.turn.logprobs[request_id] = steering.logprobs
        if steering.prompt_logprobs is not None:
            self.turn.prompt_logprobs[request_id] = steering.prompt_logprobs
            steering.prompt_logprobs = None

    def note_end(self, request: Request) -> None:
        if last := self._unrecorded.pop(request, None):
            self.turn.changes.append(last)
        self.turn.ends.append(request)

    def _note(self, change: Change) -> None:
        request = change.request
        request.changes += 1
        if skipped := self._unrecorded.pop(request, None):
            change = change._replace(coalesced=skipped.coalesced + 1)
        # For a request without KV, a grant is an admission.
        admitted = change.tokens and not request.account.table
        in_full = request.changes <= CHANGES_IN_FULL or request.changes % CHANGES_IN_FULL == 0
        if in_full or admitted or change.verdict == Verdict.PREEMPTED:
            self.turn.changes.append(change)
        else:
            self._unrecorded[request] = change
            self.turn.left_out.append(change)
