"""The checker's knowledge of each policy: its order, whom it lets evict, and its step sizes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from kvplane.contract.plan import Outlook, Plan, Reason, Verdict
from kvplane.contract.settings import SHARE_SCALE
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.checker import timing


class Rank(NamedTuple):
    band: int
    position: int  # orders the band


def rules_for(snapshot: Snapshot, plan: Plan) -> "Rules":
    return (SloRules if plan.policy.scheduling_policy == "slo" else Rules)(snapshot, plan)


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

    def may_hold_back_prefill(self) -> bool:
        return False

    def reason_holds(self, row: int) -> bool:
        """Judge a reason that is the policy's own."""
        return False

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

    def _own_key(self, row: int) -> tuple[int, ...] | None:
        """What orders a band, or None if this row may stand anywhere in it."""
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
            key = self._own_key(row)
            if key is not None:
                lines[line].append((self.bands[row], *key))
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


class SloRules(Rules):
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        super().__init__(snapshot, plan)
        self.timings = timing.timings(snapshot, plan)
        self.yields = (plan.rows.tokens == snapshot.owed) | snapshot.decodes

    def budget_band(self, row: int) -> int:
        return 0

    def displaceable(self, row: int) -> list[int]:
        if self.plan.rows.outlook[row] or not self.timings[row].urgent:
            return []
        found = []
        for other in reversed(self.ranked[self.ranked.index(row) + 1 :]):
            same_band = self.rank[other].band == self.rank[row].band
            if same_band and self.snapshot.resident[other] and not self._can_wait(other):
                break
            found.append(other)
        return found[::-1]

    def may_hold_back_prefill(self) -> bool:
        tokens_due = map(self._has_token_due, range(len(self.snapshot)))
        return bool(self.snapshot.decodes.any()) or any(tokens_due)

    def reason_holds(self, row: int) -> bool:
        snapshot = self.snapshot
        rows = self.plan.rows
        needed = int(rows.needed[row])
        available = int(rows.available[row])
        if snapshot.decodes[row] or needed <= available:
            return False
        chunks = rows.tokens.copy()  # of the step that would have had this row too
        chunks[snapshot.decodes] = 1
        chunks[row] = 1
        if rows.reason[row] == Reason.PACED:
            free = snapshot.cost.floor_ps // max(1, snapshot.cost.token_ps)
            bounded = available >= min(free, snapshot.limits.max_num_batched_tokens)
            return bool(snapshot.decodes.any()) and bounded and needed <= chunks.sum()
        due = snapshot.row_of(rows.other[row])
        if rows.reason[row] != Reason.NO_SLACK or due is None:
            return False
        return (
            self._has_token_due(due)
            and available == self.timings[due].step_limit_ns
            and needed <= timing.longest_step_ns(snapshot, chunks.tolist())
        )

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        snapshot = self.snapshot
        rows = self.plan.rows
        if (rows.outlook == Outlook.LATE).tolist() != [each.late for each in self.timings]:
            yield "a request is marked late that is not, or the other way round"
        if (rows.outlook == Outlook.EARLY).tolist() != [each.early for each in self.timings]:
            yield "a request is marked early that is not, or the other way round"
        if ((rows.outlook == Outlook.AT_RISK) & snapshot.has_output).any():
            yield "a request that has output is set aside"
        granted = rows.tokens > 0
        decoding = [self.timings[row] for row in (granted & snapshot.decodes).nonzero()[0]]
        limits_ns = [each.step_limit_ns for each in decoding if not each.late]
        # If no decode can run until a prefill has evicted someone, that prefill goes first.
        evicts = (rows.verdict == Verdict.PREEMPTED).any()
        if limits_ns and (granted & ~snapshot.decodes).any() and not evicts:
            samples = int(self.yields[granted].sum())
            if timing.step_ns(snapshot, rows.tokens.tolist(), samples) > min(limits_ns):
                yield "prefill makes the step run past the deadline of a decode"

    def _has_token_due(self, row: int) -> bool:
        return bool(self.yields[row]) and not self.timings[row].late

    def _can_wait(self, row: int) -> bool:
        restoring_ns = timing.recomputing_ns(self.snapshot, row)
        if self.snapshot.free_swap_blocks:
            restoring_ns = min(restoring_ns, timing.swapping_ns(self.snapshot, row))
        tightest_ns = min(each.ttft_ns for each in self.settings.classes)
        return self.timings[row].slack_ns - restoring_ns > 4 * tightest_ns

    def _own_bands(self) -> list[int]:
        outlooks: list[int] = self.plan.rows.outlook.tolist()
        return outlooks

    def _own_key(self, row: int) -> tuple[int, ...] | None:
        snapshot = self.snapshot
        if self.aged[row]:
            return 0, row
        if self.timings[row].late:
            return 1, int(not (snapshot.resident[row] or snapshot.has_output[row])), row
        # A decode's place also depends on what evicting it would cost.
        return None if snapshot.decodes[row] else (1, self.timings[row].time_left_ns, row)

    def _peers(self, row: int) -> int:
        return self.timings[row].class_priority
