"""The journal: all that happens in one turn of the engine, for the audit and for clients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplane.contract.plan import Plan, Reason, Verdict
from kvplane.contract.snapshot import Snapshot
from kvplane.dataplane.engine.request import Request

# A request that flaps between granted and deferred, as under a prefill interval, would fill
# the events table. After this many changes only one in this many is kept, and all evictions.
CHANGES_IN_FULL = 100

_REASONS = 256
_BEYOND_WINDOW = Verdict.DEFERRED * _REASONS + Reason.BEYOND_WINDOW


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    fallback: bool
    waited_ns: int


class Step(NamedTuple):
    number: int
    started_ns: int
    duration_ns: int


class Change(NamedTuple):
    request: Request
    step: int
    at_ns: int
    verdict: int
    tokens: int
    reason: int
    other: Request | None
    needed: int
    available: int
    coalesced: int


@dataclass(slots=True)
class Turn:
    arrivals: list[Request] = field(default_factory=list)
    decision: Decision | None = None
    changes: list[Change] = field(default_factory=list)
    admissions: list[Request] = field(default_factory=list)  # first admissions only
    step: Step | None = None
    yielded: list[Request] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # one for each of `yielded`
    ends: list[Request] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.arrivals or self.step or self.ends)


class Journal:
    def __init__(self) -> None:
        self.turn = Turn()
        self._in_sight: list[Request] = []  # rows of the last snapshot, and later arrivals

        self._unrecorded: dict[Request, Change] = {}

    def note_end(self, request: Request) -> None:
        if last := self._unrecorded.pop(request, None):
            self.turn.changes.append(last)
        self.turn.ends.append(request)

    def take_turn(self) -> Turn:
        turn, self.turn = self.turn, Turn()
        return turn

    def note_arrival(self, request: Request) -> None:
        self.turn.arrivals.append(request)
        self._in_sight.append(request)

    def note_decision(
        self, decision: Decision, rows: Sequence[Request], live: dict[int, Request]
    ) -> None:
        """Note each change of verdict. Call this before the plan is applied."""
        self.turn.decision = decision
        snapshot, verdicts = decision.snapshot, decision.plan.rows
        standings = (verdicts.verdict * _REASONS + verdicts.reason).tolist()
        for row, (request, now) in enumerate(zip(rows, standings, strict=True)):
            if request.standing != now:
                verdict, tokens, _, other, needed, available = (int(c[row]) for c in verdicts)
                if verdict == Verdict.PREEMPTED:
                    tokens = request.account.computed
                self._change(snapshot, request, now, tokens, live.get(other), needed, available)
        if len(snapshot.backlog.first):
            self._note_hidden(snapshot, set(self._in_sight).difference(rows))
        self._in_sight = list(rows)

    def _note_hidden(self, snapshot: Snapshot, requests: Iterable[Request]) -> None:
        window = snapshot.limits.waiting_window
        for request in sorted(requests, key=lambda request: request.number):
            if request.outcome is None:
                self._change(snapshot, request, _BEYOND_WINDOW, 0, None, window + 1, window)

    def _change(
        self,
        snapshot: Snapshot,
        request: Request,
        now: int,
        tokens: int,
        other: Request | None,
        needed: int,
        available: int,
    ) -> None:
        verdict, reason = divmod(now, _REASONS)
        # For a request without KV, a grant is an admission.
        moves_kv = verdict == Verdict.PREEMPTED or (tokens and not request.account.table)
        request.standing = now
        request.changes += 1
        skipped = self._unrecorded.pop(request, None)
        coalesced = skipped.coalesced + 1 if skipped else 0
        when = snapshot.step, snapshot.now_ns
        change = Change(
            request, *when, verdict, tokens, reason, other, needed, available, coalesced
        )
        if request.changes > CHANGES_IN_FULL and request.changes % CHANGES_IN_FULL and not moves_kv:
            self._unrecorded[request] = change
        else:
            self.turn.changes.append(change)
