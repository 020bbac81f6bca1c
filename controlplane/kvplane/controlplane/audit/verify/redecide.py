"""Checks of one epoch's steps: is each plan sound, and would the policy give it again?"""

from collections import Counter
from collections.abc import Iterator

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
                yield from (f"step {snapshot.step}: {fault}" for fault in _faults(snapshot, plan))
            if entry.HasField("step"):
                number = entry.step.number
                if self._last is not None and number != self._last + 1:
                    yield f"step {number} follows step {self._last}"
                if self._leased_until is not None and number >= self._leased_until:
                    yield f"step {number} ran with no plan"
                self._last = number


def _faults(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    known = plan.policy.scheduling_policy in policy.POLICIES and (
        (plan.rows.reason <= max(Reason)).all() and (plan.rows.outlook <= max(Outlook)).all()
    )
    if known:
        yield from plans.faults(snapshot, plan)
    elif fault := safety_fault(snapshot, plan):  # a later release's rules are not known here
        yield fault
    if plan.policy_version != policy.VERSION:
        return
    if not known:
        yield f"policy version {policy.VERSION} has no such policy, reason or outlook"
        return
    again = policy.decide(snapshot, plan.policy)
    differs = (np.array(again.rows) != np.array(plan.rows)).any(axis=0)
    if differs.any():
        yield f"deciding again gives request {snapshot.requests.number[differs][0]} another verdict"
    elif again.lease != plan.lease:
        yield f"deciding again gives a lease of {again.lease} steps, not {plan.lease}"
