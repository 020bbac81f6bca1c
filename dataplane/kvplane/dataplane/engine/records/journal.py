"""The journal: all that happens in one turn of the engine, for the audit and for clients.

A turn is what came in before a step, the decision for that step, and what the step gave.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Plan, Reason, Verdict, Verdicts
from kvplane.contract.snapshot import Mask, Snapshot
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.sampling import Logprobs

# A request that flaps between granted and deferred, as under a prefill interval, would fill
# the events table. After this many changes only one in this many is kept, and all evictions.
CHANGES_IN_FULL = 100

_REASONS = 256
_LATE = 1 << 16
BEYOND_WINDOW = Verdict.DEFERRED * _REASONS + Reason.BEYOND_WINDOW


def verdict_codes(rows: Verdicts) -> Column:
    """Packs all that counts as a change of verdict: the verdict, its reason, and being late."""
    late = rows.outlook == Outlook.LATE.value
    codes: Column = rows.verdict * _REASONS + rows.reason + late * _LATE
    return codes


class Decision(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    fallback: bool
    waited_ns: int  # how long the engine stood still for it
    at_ns: int = 0  # when its verdicts began to hold
    latency_ns: int = 0
    asked_ahead: bool = False
    asked_ns: int = 0


class StepTimes(NamedTuple):
    number: int
    started_ns: int
    duration_ns: int
    swap_ns: int
    bridge: int = 0  # the steps that were prepared during it
    overlapped: bool = False
    draft_ns: int = 0  # the drafter's part of its duration
    encode_ns: int = 0  # the encoder's, if it was measured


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


class Drafted(NamedTuple):
    """A draft that a step was allowed. The drafter may have proposed less, or nothing."""

    request: Request
    allowed: int
    drafted: int
    accepted: int  # tokens of the draft that the request kept; one more follows them


class Encoded(NamedTuple):
    """An image span that a step has run the encoder on."""

    request: Request
    start: int
    length: int


@dataclass(slots=True)
class Turn:
    arrivals: list[Request] = field(default_factory=list)
    decision: Decision | None = None
    changes: list[Change] = field(default_factory=list)
    left_out: list[Change] = field(default_factory=list)  # as flapping; latencies count them
    admissions: list[Request] = field(default_factory=list)  # first admissions only
    step: StepTimes | None = None
    yielded: list[Request] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # one for each of `yielded`
    drafts: list[Drafted] = field(default_factory=list)
    encodes: list[Encoded] = field(default_factory=list)
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)  # by id, for each token
    prompt_logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    ends: list[Request] = field(default_factory=list)
    # Counted apart from later steps, which may be launched before this turn is published.
    running: int = 0
    waiting: int = 0

    def __bool__(self) -> bool:
        return bool(self.arrivals or self.step or self.ends or self.decision)


class Journal:
    def __init__(self) -> None:
        self.turn = Turn()  # of the next step to start
        self._unrecorded: dict[Request, Change] = {}

    def take_turn(self) -> Turn:
        turn = self.turn
        self.turn = Turn()
        return turn

    def note_verdicts(self, turn: Turn, changed: Mask, live: Mapping[int, Request]) -> None:
        """Note the rows of the turn's plan whose verdict has changed. `live` is by number."""
        assert turn.decision is not None
        snapshot = turn.decision.snapshot
        rows = turn.decision.plan.rows
        for row in changed.nonzero()[0].tolist():
            verdict = rows.verdict.item(row)
            evicted = verdict == Verdict.PREEMPTED
            change = Change(
                request=live[snapshot.requests.number.item(row)],
                step=snapshot.step,
                at_ns=turn.decision.at_ns,
                verdict=verdict,
                tokens=(snapshot.requests.computed if evicted else rows.tokens).item(row),
                reason=rows.reason.item(row),
                other=live.get(rows.other.item(row)),
                needed=rows.needed.item(row),
                available=rows.available.item(row),
                swap=rows.swap.item(row) > 0,
                outlook=rows.outlook.item(row),
            )
            admitted = verdict == Verdict.GRANTED and not snapshot.requests.resident.item(row)
            self._note(turn, change, always=evicted or admitted)

    def note_hidden(self, turn: Turn, request: Request, window: int) -> None:
        assert turn.decision is not None
        change = Change(
            request=request,
            step=turn.decision.snapshot.step,
            at_ns=turn.decision.at_ns,
            verdict=Verdict.DEFERRED,
            reason=Reason.BEYOND_WINDOW,
            needed=window + 1,
            available=window,
            outlook=Outlook.LATE if request.late else Outlook.ON_TIME,
        )
        self._note(turn, change, always=False)

    def note_end(self, request: Request, turn: Turn) -> None:
        if last := self._unrecorded.pop(request, None):
            turn.changes.append(last)
        turn.ends.append(request)

    def _note(self, turn: Turn, change: Change, always: bool) -> None:
        request = change.request
        request.changes += 1
        if skipped := self._unrecorded.pop(request, None):
            change = change._replace(coalesced=skipped.coalesced + 1)
        if always or request.changes <= CHANGES_IN_FULL or request.changes % CHANGES_IN_FULL == 0:
            turn.changes.append(change)
        else:
            self._unrecorded[request] = change
            turn.left_out.append(change)
