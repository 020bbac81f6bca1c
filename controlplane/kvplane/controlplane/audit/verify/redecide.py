"""Checks of one epoch's steps: is each plan sound, and would the policy give it again?"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from kvplane.contract.plan import Outlook, Plan, Reason
from kvplane.contract.record.segment import Segment
from kvplane.contract.safety import safety_fault
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane import policy
from kvplane.controlplane.checker import plans


class Steps:
    def __init__(self) -> None:
        self.by_version = Counter[int]()  # decisions
        self.unknown_columns = Counter[str]()  # decisions in which the column is not all 0
        self.lose_track()

    def lose_track(self) -> None:
        """Some of the record is not there, so the next step may be any."""
        self._last: int | None = None
        self._leased_until: int | None = None

    def faults(self, segment: Segment) -> Iterator[str]:
        for entry, decided in segment.turns():
            if entry.lost_before:
                self.lose_track()
            if decided:
                snapshot, plan = decided
                self.by_version[plan.policy_version] += 1
                self._leased_until = snapshot.step + plan.lease
                unknown = _unknown_columns(snapshot, plan)
                self.unknown_columns.update(unknown)
                for fault in _faults(snapshot, plan, bool(unknown), segment.columns):
                    yield f"step {snapshot.step}: {fault}"
            if entry.HasField("step"):
                number = entry.step.number
                if self._last is not None and number != self._last + 1:
                    yield f"step {number} follows step {self._last}"
                if self._leased_until is not None and number >= self._leased_until:
                    yield f"step {number} ran with no plan"
                self._last = number


def _unknown_columns(snapshot: Snapshot, plan: Plan) -> list[str]:
    """One that is all 0 says no more than its absence would."""
    return [
        f"{table}.{name}"
        for table, columns in (snapshot.unknown | {"verdicts": plan.unknown}).items()
        for name, cells in columns.items()
        if cells.any()
    ]


def _faults(
    snapshot: Snapshot, plan: Plan, has_unknown_columns: bool, recorded: Sequence[str]
) -> Iterator[str]:
    known = plan.policy.scheduling_policy in policy.POLICIES and (
        (plan.rows.reason <= max(Reason)).all() and (plan.rows.outlook <= max(Outlook)).all()
    )
    # A version names one function, so ours cannot have read a column that we do not know.
    ours = plan.policy_version == policy.VERSION
    if known and (ours or not has_unknown_columns):
        yield from plans.faults(snapshot, plan)
    elif fault := safety_fault(snapshot, plan):  # a later release's rules are not known here
        yield fault
    if ours and known:
        yield from _differences(snapshot, plan, recorded)
    elif ours:
        yield f"policy version {policy.VERSION} has no such policy, reason or outlook"


def _differences(snapshot: Snapshot, plan: Plan, recorded: Sequence[str]) -> Iterator[str]:
    again = policy.decide(snapshot, plan.policy)
    differs = np.zeros(len(snapshot), np.bool_)
    for name, then, now in zip(plan.rows._fields, plan.rows, again.rows, strict=True):
        # A node that writes format 2 drops the columns that it does not know.
        if f"verdicts.{name}" in recorded or then.any():
            differs |= then != now
    if differs.any():
        yield f"deciding again gives request {snapshot.requests.number[differs][0]} another verdict"
    elif again.lease != plan.lease:
        yield f"deciding again gives a lease of {again.lease} steps, not {plan.lease}"
