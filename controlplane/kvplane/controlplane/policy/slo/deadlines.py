"""When each request's next token is due under `slo`, in nanoseconds from the snapshot's time.

A request has a ladder of deadlines, and works to the first that it can still meet. So a miss
costs it one rung, and never sends it to the back.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvplane.contract.cost import PS_PER_NS
from kvplane.contract.footprint import Column
from kvplane.contract.settings import (
    BOUND,
    FAR_LATE,
    OVERDUE_AFTER,
    ServiceClass,
    by_priority,
    class_indexes,
)
from kvplane.contract.snapshot import Mask, Snapshot

LADDER = np.array([1, FAR_LATE, OVERDUE_AFTER, BOUND])
"""A first token's deadlines, in multiples of its target."""

OVERDUE = 3
"""The rung on which a prompt goes before all else, since no first token may take longer."""

BEYOND_LADDER = 4
"""A prompt that misses even that rung is due later by this many times the work that it has left.

So a short one goes next, and one that is too long for any deadline does not block the node.
"""

BEHIND_TOKENS = 32
"""A stream that is this many tokens behind a pace will not catch up."""

SLOW_PACE = 3
"""The pace of a stream that cannot keep its target, as a multiple of that."""

MARGIN_PERCENT = 12
"""Steps aim to end early by this much of the time left, and of the tightest TPOT at least."""

_FAR_OFF_NS = 2**54  # over half a year, and small enough to take percentages of


class Targets(NamedTuple):
    """By class, best first."""

    ttft: Column
    tpot: Column
    tightest_ttft: int
    margin: int


@lru_cache(maxsize=8)
def _targets(classes: tuple[ServiceClass, ...]) -> Targets:
    ordered, _ = by_priority(classes)
    return Targets(
        ttft=np.array([each.ttft_ns for each in ordered], np.int64),
        tpot=np.array([each.tpot_ns for each in ordered], np.int64),
        tightest_ttft=min(each.ttft_ns for each in ordered),
        margin=min(each.tpot_ns for each in ordered) * MARGIN_PERCENT // 100,
    )


class Deadlines:
    def __init__(self, snapshot: Snapshot, classes: tuple[ServiceClass, ...]) -> None:
        requests = snapshot.requests
        cost = snapshot.cost
        self._snapshot = snapshot
        self.targets = _targets(classes)
        self.class_index: Column = class_indexes(requests.priority, classes)
        self.ttft: Column = self.targets.ttft[self.class_index]
        self.tpot: Column = self.targets.tpot[self.class_index]

        self.work: Column = snapshot.prefill_ns()
        """The time that its owed tokens take."""
        self.work += cost.swap_ns(requests.swapped)

        self.time_left: Column = self._at_pace(self.tpot)
        """Until the deadline that it works to."""

        self.late: Mask = requests.first_token_ns > requests.arrived_ns + self.ttft
        """Whether it has missed a target, or is sure to."""

        self.unpaced: Mask = np.zeros(len(snapshot), np.bool_)
        """Whether it can keep no deadline, so that steps are not cut short for it."""

        self.prompts: Column = (~snapshot.has_output).nonzero()[0]
        self.rung: Column = np.zeros(len(snapshot), np.int64)  # of those, on LADDER
        self._slow_down_streams()
        if len(self.prompts):
            self._climb_down(self.prompts)

    def step_limit(self, row: int) -> int:
        """The longest that a step may take if it yields the request's token."""
        left = int(self.time_left[row])
        # Its cost is an estimate, whose error grows with the step.
        return left - max(self.targets.margin, left * MARGIN_PERCENT // 100)

    def step_limits(self) -> Column:
        """That of every request."""
        left = self.time_left
        limits: Column = left - np.maximum(self.targets.margin, left * MARGIN_PERCENT // 100)
        return limits

    def _at_pace(self, tpot: Column) -> Column:
        """The target is a mean, so tokens that came early leave time for later ones."""
        requests = self._snapshot.requests
        outputs = np.minimum(requests.known - requests.prompt, _FAR_OFF_NS // tpot)
        time_left: Column = requests.first_token_ns - self._snapshot.now_ns + tpot * outputs
        return time_left

    def _slow_down_streams(self) -> None:
        snapshot = self._snapshot
        cost = snapshot.cost
        alone_ps = cost.base_ps + cost.products_ps(1) + cost.context_ps * snapshot.requests.known
        alone = alone_ps // PS_PER_NS

        def cannot_keep(tpot: Column) -> Mask:
            behind: Mask = self.work - self.time_left > BEHIND_TOKENS * tpot
            return snapshot.has_output & (behind | (alone > tpot))

        slowed = cannot_keep(self.tpot)
        if np.count_nonzero(slowed):
            self.late |= slowed
            self.tpot = np.where(slowed, self.tpot * SLOW_PACE, self.tpot)
            self.time_left = self._at_pace(self.tpot)
            self.unpaced = cannot_keep(self.tpot)

    def _climb_down(self, prompts: Column) -> None:
        waited = self._snapshot.now_ns - self._snapshot.requests.arrived_ns[prompts]
        ttft = self.ttft[prompts]
        work = self.work[prompts]
        # The multiples are whole, so rounding up compares exactly.
        soonest = -(-(waited + work) // ttft)
        rung = LADDER.searchsorted(soonest)
        beyond = rung > OVERDUE
        due = LADDER.take(rung, mode="clip") * ttft + beyond * work * BEYOND_LADDER
        self.rung[prompts] = rung
        self.time_left[prompts] = due - waited
        self.late[prompts] = rung > 0
        self.unpaced[prompts] = beyond
