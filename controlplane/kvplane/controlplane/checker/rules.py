"""What the checker knows of a policy: its order, whom it lets evict, and how victims are kept."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from kvplane.contract.plan import Plan, Verdict
from kvplane.contract.settings import SHARE_SCALE
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.checker import timing


class Rank(NamedTuple):
    band: int
    position: int  # orders the band


class Rules:
    """`priority` and `fcfs`, with aging and fair shares."""

    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot = snapshot
        self.plan = plan
        self.settings = plan.policy
        aging_ns = self.settings.aging_ns
        arrivals = snapshot.requests.arrived_ns.tolist()
        self.aged = [0 < aging_ns <= snapshot.now_ns - arrived for arrived in arrivals]
        self.own_bands = self._own_bands()
        best = min(self.own_bands, default=0)
        self.bands = [best if self.aged[row] else own for row, own in enumerate(self.own_bands)]
        self.stated = bool(plan.rows.rank.any())
        positions = (plan.rows.rank if self.stated else snapshot.requests.number).tolist()
        self.rank = list(map(Rank, self.bands, positions))
        order = positions if self.stated else self.rank
        self.ranked = sorted(range(len(snapshot)), key=order.__getitem__)
        # A request that has traded places stands in the band of its new place.
        for row, band in zip(self.ranked, sorted(self.bands), strict=True):
            self.rank[row] = Rank(band, positions[row])

    def budget_band(self, row: int) -> int:
        return self.rank[row].band

    def hidden(self) -> dict[int, Rank]:
        """The first request beyond each window, by number, where submission gives it a rank."""
        requests = self.snapshot.requests
        backlog = self.snapshot.backlog
        found = {}
        for queue, first in enumerate(backlog.first.tolist()):
            ahead = requests.priority == backlog.priority[queue]
            ahead &= (requests.tenant == backlog.tenant[queue]) & (requests.number < first)
            if ahead.any() and not self.stated:
                found[first] = Rank(max(self.rank[row].band for row in ahead.nonzero()[0]), first)
        return found

    def displaceable(self, row: int) -> list[int]:
        """Whom a waiting request may evict, best rank first."""
        return [other for other in self.ranked if self.rank[other].band > self.own_bands[row]]

    def may_hold_back(self, row: int) -> bool:
        """Whether the policy may deny a prefill its next piece, which budget and blocks allow."""
        return False

    def reason_holds(self, row: int) -> bool:
        """Judge a reason that is the policy's own."""
        return False

    def step_limits_ns(self) -> dict[int, int]:
        """By row: how long the step may grow by drafts that do not pay that request back."""
        return {}

    def faults(self) -> Iterator[str]:
        stated = self.plan.rows.rank[self.ranked].tolist()
        if self.stated and stated != list(range(1, len(stated) + 1)):
            yield "the stated ranks are not a total order"
        yield from self._order_faults()
        yield from self._swap_faults()

    def _own_bands(self) -> list[int]:
        """Before aging."""
        priorities: list[int] = self.snapshot.requests.priority.tolist()
        return [0] * len(priorities) if self.settings.scheduling_policy == "fcfs" else priorities

    def _own_key(self, row: int) -> tuple[int, ...]:
        """What orders a band."""
        return (row,)

    def _peers(self, row: int) -> int:
        return self.own_bands[row]

    def _order_faults(self) -> Iterator[str]:
        snapshot = self.snapshot
        requests = snapshot.requests
        lines: dict[object, list[tuple[int, ...]]] = defaultdict(list)
        owed_ahead: Counter[object] = Counter()
        for row in self.ranked:
            line: object = "the ranking"
            if self.settings.fair_shares and not snapshot.resident[row]:
                line = self._peers(row), int(requests.tenant[row])
                start = requests.served[row] + owed_ahead[line]
                lines[f"the shares of priority {self._peers(row)}"].append((start,))
                owed_ahead[line] += snapshot.owed[row] * SHARE_SCALE // requests.weight[row]
            elif self.rank[row].band != self.bands[row]:
                yield f"request {requests.number[row]} is ranked outside its band"
            lines[line].append((self.bands[row], *self._own_key(row)))
        for name, keys in lines.items():
            if any(earlier > later for earlier, later in pairwise(keys)):
                yield f"the ranks are out of order in {name}"

    def _swap_faults(self) -> Iterator[str]:
        snapshot = self.snapshot
        rows = self.plan.rows
        victims = [row for row in self.ranked if rows.verdict[row] == Verdict.PREEMPTED]
        space = snapshot.free_swap_blocks
        for row in victims:
            blocks = snapshot.footprint.held(int(snapshot.requests.computed[row]))
            cheaper = timing.swapping_ns(snapshot, row) <= timing.recomputing_ns(snapshot, row)
            if (cheaper and blocks <= space) != bool(rows.swap[row]):
                yield f"request {snapshot.requests.number[row]} is not evicted the cheaper way"
            space -= blocks * int(rows.swap[row])
