"""Policy `slo`: meet as many requests' latency targets as the node can.

Its bands are the outlooks: on time, at risk, late, early. `deadlines` says when each token is due,
and `step_size` how much prefill a step can take without delaying one.
"""

import heapq
from functools import cached_property

import numpy as np

from kvplane.contract.cost import PS_PER_NS
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.base import Policy, Ranking, Throttle
from kvplane.controlplane.policy.slo.deadlines import Deadlines
from kvplane.controlplane.policy.slo.step_size import StepSize, decoding_ps
from kvplane.controlplane.policy.swap import restoring_ns

# A running request ranks as if its deadline were this many times its restoring cost sooner.
_EVICTION_WEIGHT = 16
# Prefill is taken to get at least this much of the node's time.
_LEAST_PREFILL_PERCENT = 10


class Slo(Policy):
    decodes_before_all_prefill = True

    def __init__(self, snapshot: Snapshot, settings: PolicySettings) -> None:
        super().__init__(snapshot, settings)
        self._deadlines = Deadlines(snapshot, settings.classes)
        self._outlooks = self._deadlines.late * Outlook.LATE.value
        self._outlooks[self._at_risk()] = Outlook.AT_RISK.value
        self._outlooks[self._deadlines.early] = Outlook.EARLY.value

    def bands(self) -> Column:
        return self._outlooks

    def order_in_band(self) -> Column:
        """By deadline. Of the late, those that have started come first, then the oldest."""
        snapshot = self.snapshot
        deadlines = self._deadlines
        key = deadlines.time_left
        # Only if blocks or slots can run out does the order of decodes pick a victim.
        scarce = snapshot.free_blocks < len(snapshot) or not snapshot.resident.all()
        if scarce:
            key = key - _EVICTION_WEIGHT * self._restoring_ns * snapshot.decodes
        started = snapshot.resident | snapshot.has_output
        return np.where(deadlines.late, ~started, key)

    def peers(self) -> Column:
        return self._deadlines.class_index

    def outlook(self) -> Column:
        return self._outlooks

    def displaces_from(self, ranking: Ranking, place: int) -> int:
        """Eviction wastes work, so only a request that is about to miss its target may evict.

        It takes from worse outlooks, and from those who can wait far longer than it.
        """
        deadlines = self._deadlines
        row = ranking.rows[place]
        on_time = self._outlooks[row] == Outlook.ON_TIME.value
        if not on_time or deadlines.slack[row] > deadlines.urgent_ns:
            return len(ranking.rows)
        same_band = ranking.rows[place : ranking.band_ends[place]]
        can_wait = deadlines.slack - self._restoring_ns > deadlines.ample_ns
        pressed = (self.snapshot.resident & ~can_wait)[same_band].nonzero()[0]
        return place + 1 + (int(pressed[-1]) if len(pressed) else 0)

    def throttle(self, ranking: Ranking) -> Throttle:
        return StepSize(self.snapshot, self._deadlines, ranking)

    @cached_property
    def _restoring_ns(self) -> Column:
        recomputing, swapping = restoring_ns(self.snapshot)
        return np.minimum(recomputing, swapping) if self.snapshot.free_swap_blocks else recomputing

    def _at_risk(self) -> list[int]:
        """The fewest prompts to set aside so that the rest can be computed by their deadlines.

        This is Moore and Hodgson's rule: go by deadline, and whenever one would be missed, set
        aside the longest so far. A request that already has output is never set aside.
        """
        snapshot = self.snapshot
        deadlines = self._deadlines
        rows = (~(snapshot.decodes | deadlines.late)).nonzero()[0]
        if len(rows) < 2:
            return []
        rows = rows[deadlines.time_left[rows].argsort(kind="stable")]
        takes = deadlines.work[rows] * 100 // self._prefill_percent()
        due = deadlines.time_left[rows]
        missed = (takes.cumsum() > due).nonzero()[0]
        if not len(missed):
            return []
        longest: list[tuple[int, int, int]] = []
        rows = rows[: missed[-1] + 1]
        busy_until = 0
        set_aside = []
        # Tight classes lose more prompts by chance, so the others give way sooner.
        length = takes[: len(rows)] * (2 + deadlines.class_index[rows])
        table = (
            column.tolist() for column in (rows, length, takes, due, snapshot.has_output[rows])
        )
        for row, weighed, time, deadline, has_output in zip(*table, strict=False):
            busy_until += time
            if not has_output:
                heapq.heappush(longest, (-weighed, -row, time))
            while busy_until > deadline and longest:
                _, negated_row, saved = heapq.heappop(longest)
                busy_until -= saved
                set_aside.append(-negated_row)
        return set_aside

    def _prefill_percent(self) -> int:
        """The part of a step that decodes leave, if steps are as long as their targets allow."""
        snapshot = self.snapshot
        deadlines = self._deadlines
        cost = snapshot.cost
        fixed_ps = decoding_ps(snapshot) + cost.token_ps * int(np.count_nonzero(snapshot.decodes))
        longest_ps = fixed_ps + cost.token_ps * snapshot.limits.max_num_batched_tokens
        keeping_pace = snapshot.decodes & ~deadlines.late
        step_ns = int(deadlines.tpot.min(where=keeping_pace, initial=longest_ps // PS_PER_NS))
        return max(_LEAST_PREFILL_PERCENT, 100 - fixed_ps * 100 // PS_PER_NS // max(1, step_ns))
