"""Checks of one epoch's steps: is each plan sound, and would the policy give it again?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from kvplane.contract.plan import Outlook, Plan, Reason
from kvplane.contract.record.segment import Segment
from kvplane.contract.safety import safety_fault
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane import policy
from kvplane.controlplane.audit.verify.step_work import StepWork
from kvplane.controlplane.checker import plans
from kvplane.controlplane.plugins.deciding import decide, obstacle
from kvplane.controlplane.plugins.installed import PolicyError

_LASTING_POLICIES = ("priority", "fcfs")
"""Their rules are the same in every version, but for the choice between swap and recompute."""


class Scrutiny(IntEnum):
    """How closely this release can check a plan. The checker knows only today's rules."""

    REPLAY = auto()  # by deciding again, and for a built-in policy by all its rules
    LASTING_RULES = auto()
    SAFETY = auto()


class Kind(NamedTuple):
    """Decisions are counted by who made them and how they were checked."""

    policy: str
    package: str
    version: int
    scrutiny: Scrutiny
    why: str  # it gets no closer scrutiny, with the cure


class Steps:
    def __init__(self) -> None:
        self.decisions = Counter[Kind]()
        self.unknown_columns = Counter[str]()  # decisions in which the column is not all 0
        self.lose_track()

    def lose_track(self) -> None:
        """Some of the record is not there, so the next step may be any."""
        self._last: int | None = None
        self._leased_until: int | None = None
        self._work = StepWork()

    def faults(self, segment: Segment) -> Iterator[str]:
        for entry, decided in segment.turns():
            if entry.lost_before:
                self.lose_track()
            if decided:
                snapshot, plan = decided
                self._leased_until = snapshot.step + plan.lease
                unknown = _unknown_columns(snapshot, plan)
                self.unknown_columns.update(unknown)
                kind = _kind(snapshot, plan, bool(unknown))
                self.decisions[kind] += 1
                for fault in _faults(snapshot, plan, kind.scrutiny, segment.columns):
                    yield f"step {snapshot.step}: {fault}"
            if entry.HasField("step"):
                number = entry.step.number
                if self._last is not None and number != self._last + 1:
                    yield f"step {number} follows step {self._last}"
                if self._leased_until is not None and number >= self._leased_until:
                    yield f"step {number} ran with no plan"
                self._last = number
            yield from self._work.faults(entry, decided)


def _unknown_columns(snapshot: Snapshot, plan: Plan) -> list[str]:
    """One that is all 0 says no more than its absence would."""
    return [
        f"{table}.{name}"
        for table, columns in (snapshot.unknown | {"verdicts": plan.unknown}).items()
        for name, cells in columns.items()
        if cells.any()
    ]


def _kind(snapshot: Snapshot, plan: Plan, has_unknown_columns: bool) -> Kind:
    name = plan.policy.scheduling_policy
    package = plan.policy.package
    scrutiny = Scrutiny.SAFETY
    why = "The release that made them can check the rest."
    # A version names one function, so ours cannot have read a column that we do not know.
    if _is_ours(snapshot, plan):
        why = "" if plan.policy.is_built_in else obstacle(name, package) or ""
        scrutiny = Scrutiny.SAFETY if why else Scrutiny.REPLAY
    elif name in _LASTING_POLICIES and _has_known_codes(plan) and not has_unknown_columns:
        scrutiny = Scrutiny.LASTING_RULES
    return Kind(
        policy=name, package=package, version=plan.policy_version, scrutiny=scrutiny, why=why
    )


def _is_ours(snapshot: Snapshot, plan: Plan) -> bool:
    """Version 4 gives the plans of 3 but for drafts, images and streams that join under `slo`."""
    if plan.policy_version != 3:
        return plan.policy_version == policy.VERSION
    joins = plan.policy.scheduling_policy == "slo" and snapshot.joins.any()
    return not (snapshot.limits.num_speculative_tokens or snapshot.has_images or joins)


def _has_known_codes(plan: Plan) -> bool:
    rows = plan.rows
    return bool((rows.reason <= max(Reason)).all() and (rows.outlook <= max(Outlook)).all())


def _faults(
    snapshot: Snapshot, plan: Plan, scrutiny: Scrutiny, recorded: Sequence[str]
) -> Iterator[str]:
    if fault := safety_fault(snapshot, plan):
        yield fault
    elif scrutiny is Scrutiny.LASTING_RULES:
        yield from plans.faults(*_without_swapping(snapshot, plan))
    elif scrutiny is Scrutiny.REPLAY and not _has_known_codes(plan):
        yield f"policy version {policy.VERSION} has no such reason or outlook"
    elif scrutiny is Scrutiny.REPLAY:
        if plan.policy.is_built_in:  # the checker knows no other's order
            yield from plans.faults(snapshot, plan)
        yield from _differences(snapshot, plan, recorded)


def _without_swapping(snapshot: Snapshot, plan: Plan) -> tuple[Snapshot, Plan]:
    """The same decision on a node with no swap space, where swapping's price plays no part."""
    rows = plan.rows._replace(swap=np.zeros_like(plan.rows.swap))
    return replace(snapshot, free_swap_blocks=0), replace(plan, rows=rows)


def _differences(snapshot: Snapshot, plan: Plan, recorded: Sequence[str]) -> Iterator[str]:
    try:
        again = decide(snapshot, plan.policy)
    except PolicyError as error:
        yield f"deciding again fails. {error}"
        return
    differs = np.zeros(len(snapshot), np.bool_)
    for name, then, now in zip(plan.rows._fields, plan.rows, again.rows, strict=True):
        # A node that writes format 2 drops the columns that it does not know.
        if f"verdicts.{name}" in recorded or then.any():
            differs |= then != now
    if differs.any():
        yield f"deciding again gives request {snapshot.requests.number[differs][0]} another verdict"
    elif again.lease != plan.lease:
        yield f"deciding again gives a lease of {again.lease} steps, not {plan.lease}"
