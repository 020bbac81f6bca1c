"""Policy `slo`: meet as many requests' latency targets as the node can, and bound every miss.

It is earliest deadline first, behind one band of overdue prompts. `deadlines` says when each token
is due, `set_aside` who takes a later deadline when not all can be met, and `step_size` how much
prefill a step can take without delaying a token.
"""

from functools import cached_property

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Outlook, Reason, Verdicts
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Mask, Snapshot
from kvplane.controlplane.policy.base import NO_LIMIT, Policy, Ranking, Throttle
from kvplane.controlplane.policy.encoder import Encoder
from kvplane.controlplane.policy.slo.deadlines import OVERDUE, Deadlines
from kvplane.controlplane.policy.slo.set_aside import set_aside
from kvplane.controlplane.policy.slo.step_size import StepSize
from kvplane.controlplane.policy.swap import restoring_ns

URGENT_PERCENT = 12
"""A request is urgent once its slack is down to this much of the tightest first-token target."""

AMPLE_PERCENT = 400
"""A request can wait while its slack is over this much of that target."""

EVICTION_WEIGHT = 16
"""A decode ranks as if its deadline were this many times its restoring cost sooner."""

MOSTLY_DONE = 2
"""A prompt is mostly done when it has over this many tokens in KV for each that it is owed."""

_LACK_TIME = np.array([Reason.NO_SLACK, Reason.PACED, Reason.NO_ENCODER_BUDGET, Reason.NO_BUDGET])


class Slo(Policy):
    decodes_before_all_prefill = True

    def __init__(self, snapshot: Snapshot, settings: PolicySettings) -> None:
        super().__init__(snapshot, settings)
        deadlines = self._deadlines = Deadlines(snapshot, settings.classes)
        self._overdue: Mask = deadlines.rung == OVERDUE
        self._outlooks = deadlines.late * Outlook.LATE.value
        if moved := set_aside(snapshot, deadlines):
            rows = np.fromiter(moved, np.int64)
            deadlines.time_left[rows] = list(moved.values())
            self._outlooks[rows[~deadlines.late[rows]]] = Outlook.AT_RISK.value

    def bands(self) -> Column:
        return (~self._overdue).astype(np.int64)

    def order_in_band(self) -> Column:
        snapshot = self.snapshot
        deadlines = self._deadlines
        key = deadlines.time_left.copy()
        # Only if blocks or slots can run out does the order of decodes pick a victim.
        if snapshot.free_blocks < len(snapshot) or not snapshot.resident.all():
            key -= EVICTION_WEIGHT * self._restoring_ns * snapshot.decodes
        prompts = deadlines.prompts
        lower = prompts[(deadlines.class_index[prompts] > 0) & ~self._overdue[prompts]]
        if len(lower):
            key[lower] = self._order_of_lower_classes(lower)
        return key

    def peers(self) -> Column:
        # An overdue prompt keeps its place, or a share would carry it past the bound.
        return 2 * self._deadlines.class_index + ~self._overdue

    def outlook(self) -> Column:
        return self._outlooks

    def displaces_from(self, ranking: Ranking, place: int) -> int:
        """Eviction wastes work, so only a request that is about to miss its deadline may evict.

        It takes from those who can wait far longer than it. An overdue one takes from all others.
        """
        deadlines = self._deadlines
        tightest = deadlines.targets.tightest_ttft
        row = ranking.rows[place]
        if self._overdue[row]:
            spared = self._overdue
        elif deadlines.time_left[row] - deadlines.work[row] <= tightest * URGENT_PERCENT // 100:
            slack = deadlines.time_left - deadlines.work - self._restoring_ns
            spared = slack <= tightest * AMPLE_PERCENT // 100
        else:
            return len(ranking.rows)
        kept = (self.snapshot.resident & spared)[ranking.rows[place:]].nonzero()[0]
        return place + 1 + (int(kept[-1]) if len(kept) else 0)

    def throttle(self, ranking: Ranking, encoder: Encoder) -> Throttle:
        return StepSize(self.snapshot, self._deadlines, ranking, encoder)

    def step_limits(self, verdicts: Verdicts) -> Column:
        """Those who wait for room set none: the sooner the decodes end, the sooner they get it."""
        deadlines = self._deadlines
        runs = verdicts.tokens > 0
        steps = -(-self.snapshot.owed // np.maximum(verdicts.tokens, 1))
        limits = deadlines.step_limits()
        limits = np.where(runs, limits // steps, limits - deadlines.work)
        waits_for_time = (verdicts.reason[:, None] == _LACK_TIME).any(axis=1)
        return np.where((runs | waits_for_time) & ~deadlines.unpaced, limits, NO_LIMIT)

    def _order_of_lower_classes(self, rows: Column) -> Column:
        """By deadline, within two limits."""
        snapshot = self.snapshot
        targets = self._deadlines.targets
        key = self._deadlines.time_left[rows]
        # A cache hit is lost if it waits, and a prompt in progress holds blocks.
        mostly_done = snapshot.requests.computed[rows] > MOSTLY_DONE * snapshot.owed[rows]
        soon = targets.ttft[self._deadlines.class_index[rows] - 1] // 2
        key = np.where(mostly_done, np.minimum(key, soon), key)
        # A backlog at its deadlines must leave the best class half its time. It keeps its order.
        return np.maximum(key, targets.tightest_ttft // 2 + key // 1000)

    @cached_property
    def _restoring_ns(self) -> Column:
        recomputing, swapping = restoring_ns(self.snapshot)
        return np.minimum(recomputing, swapping) if self.snapshot.free_swap_blocks else recomputing
