"""The checker's knowledge of each policy: its order, whom it lets evict, and its step sizes.

This is written row by row and apart from the policies' own code, so that the two can disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from kvplane.contract.cost import PS_PER_NS, Work, pairs
from kvplane.contract.plan import Outlook, Plan, Reason, Verdict
from kvplane.contract.settings import SHARE_SCALE
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy.deadlines import Deadlines, restoring_ns

Worker = tuple[int, int]  # class, and position in it


def rules_for(snapshot: Snapshot, plan: Plan) -> "Rules":
    return (SloRules if plan.policy.scheduling_policy == "slo" else Rules)(snapshot, plan)


class Rules:
    """Policies whose class is a request's level, with aging and fair shares."""

    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot, self.plan, self.policy = snapshot, plan, plan.policy
        age = snapshot.now_ns - snapshot.requests.arrived_ns
        self.aged: list[bool] = (
            (age >= self.policy.aging_ns) & (self.policy.aging_ns > 0)
        ).tolist()
        self.own = self._own_classes()
        best = min(self.own, default=0)
        self.classes = [best if aged else c for c, aged in zip(self.own, self.aged, strict=True)]
        self.stated = bool(plan.rows.rank.any())
        positions: list[int] = (
            plan.rows.rank if self.stated else snapshot.requests.number
        ).tolist()
        self.rank: list[Worker] = list(zip(self.classes, positions, strict=True))
        order = positions if self.stated else self.rank
        self.ranked = sorted(range(len(snapshot)), key=order.__getitem__)
        # A request that has traded places stands in the class of its new place.
        for row, its_class in zip(self.ranked, sorted(self.classes), strict=True):
            self.rank[row] = its_class, positions[row]

    def budget_class(self, row: int) -> int:
        return self.rank[row][0]

    def hidden(self) -> dict[int, Worker]:
        """The first request beyond each window, by number, where submission gives it a rank."""
        requests, backlog, found = self.snapshot.requests, self.snapshot.backlog, {}
        for priority, tenant, _, first in zip(*backlog, strict=True):
            ahead = (requests.priority == priority) & (requests.tenant == tenant)
            rows = (ahead & (requests.number < first)).nonzero()[0]
            if len(rows) and not self.stated:
                found[int(first)] = max(self.rank[row][0] for row in rows), int(first)
        return found

    def displaceable(self, row: int) -> list[int]:
        """Whom a waiting request may evict, best rank first."""
        return [other for other in self.ranked if self.rank[other][0] > self.own[row]]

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

    def _own_classes(self) -> list[int]:
        return [
            self.policy.level(priority) for priority in self.snapshot.requests.priority.tolist()
        ]

    def _own_key(self, row: int) -> tuple[int, ...] | None:
        """What orders a class, or None if this row may stand anywhere in it."""
        return (row,)

    def _peers(self, row: int) -> int:
        return self.own[row]

    def _order_faults(self) -> Iterator[str]:
        snapshot, requests = self.snapshot, self.snapshot.requests
        lines: dict[object, list[tuple[int, ...]]] = defaultdict(list)
        owed_ahead: Counter[object] = Counter()
        for row in self.ranked:
            line: object = "the ranking"
            if self.policy.fair_shares and not snapshot.resident[row]:
                line = self._peers(row), int(requests.tenant[row])
                start = requests.served[row] + owed_ahead[line]
                lines[f"the shares of class {self._peers(row)}"].append((start,))
                owed_ahead[line] += snapshot.owed[row] * SHARE_SCALE // requests.weight[row]
            elif self.rank[row][0] != self.classes[row]:
                yield f"request {requests.number[row]} is ranked outside its class"
            if (key := (row,) if self.aged[row] else self._own_key(row)) is not None:
                lines[line].append((self.classes[row], not self.aged[row], *key))
        for name, keys in lines.items():
            if any(earlier > later for earlier, later in pairwise(keys)):
                yield f"the ranks are out of order in {name}"

    def _swap_faults(self) -> Iterator[str]:
        snapshot, rows = self.snapshot, self.plan.rows
        victims = [row for row in self.ranked if rows.verdict[row] == Verdict.PREEMPTED]
        space = snapshot.free_swap_blocks
        for row in victims:
            recomputing, swapping = restoring_ns(snapshot)
            blocks = snapshot.footprint.held(int(snapshot.requests.computed[row]))
            pays = blocks <= space and swapping[row] <= recomputing[row]
            if pays != bool(rows.swap[row]):
                yield f"request {snapshot.requests.number[row]} is not evicted the cheaper way"
            space -= blocks * int(rows.swap[row])


class SloRules(Rules):
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.deadlines = Deadlines(snapshot, plan.policy.classes)
        super().__init__(snapshot, plan)
        self.yields = (plan.rows.tokens == snapshot.owed) | snapshot.decodes

    def budget_class(self, row: int) -> int:
        return 0

    def displaceable(self, row: int) -> list[int]:
        if self.plan.rows.outlook[row] or self.deadlines.slack[row] > self.deadlines.urgent_ns:
            return []
        recomputing, swapping = restoring_ns(self.snapshot)
        found = []
        for other in reversed(self.ranked[self.ranked.index(row) + 1 :]):
            restoring = recomputing[other]
            if self.snapshot.free_swap_blocks:
                restoring = min(restoring, swapping[other])
            can_wait = self.deadlines.slack[other] - restoring > self.deadlines.ample_ns
            classmate = self.rank[other][0] == self.rank[row][0]
            if classmate and self.snapshot.resident[other] and not can_wait:
                break
            found.append(other)
        return found[::-1]

    def may_hold_back_prefill(self) -> bool:
        return bool(self.snapshot.decodes.any() or (self.yields & ~self.deadlines.late).any())

    def reason_holds(self, row: int) -> bool:
        snapshot, rows, cost = self.snapshot, self.plan.rows, self.snapshot.cost
        needed, available = int(rows.needed[row]), int(rows.available[row])
        if snapshot.decodes[row] or needed <= available:
            return False
        chunks = rows.tokens.copy()
        chunks[snapshot.decodes] = chunks[row] = 1
        if rows.reason[row] == Reason.PACED:
            free = cost.floor_ps // max(1, cost.token_ps)
            bounded = available >= min(free, snapshot.limits.max_num_batched_tokens)
            return bool(snapshot.decodes.any()) and bounded and needed <= chunks.sum()
        due = snapshot.row_of(rows.other[row])
        if rows.reason[row] != Reason.NO_SLACK or due is None:
            return False
        waits_for_token = self.yields[due] and not self.deadlines.late[due]
        truthful = available == self.deadlines.step_limit[due]
        # A chunk may be reckoned at both its pairs and its context.
        start = snapshot.requests.computed
        each = cost.pair_ps * pairs(start, chunks) + cost.context_ps * (start + 1) + cost.sample_ps
        each += cost.swap_ps * snapshot.requests.swapped
        most = cost.step_ns(Work(int(chunks.sum()), 0, 0, 0)) + each @ (chunks > 0) // PS_PER_NS
        return bool(waits_for_token and truthful and needed <= most + 1)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        snapshot, rows, deadlines = self.snapshot, self.plan.rows, self.deadlines
        if ((rows.outlook == Outlook.LATE) != deadlines.late).any():
            yield "a request is marked late that is not, or the other way round"
        if ((rows.outlook == Outlook.EARLY) != deadlines.early).any():
            yield "a request is marked early that is not, or the other way round"
        if ((rows.outlook == Outlook.AT_RISK) & snapshot.has_output).any():
            yield "a request that has output is set aside"
        granted = rows.tokens > 0
        keeping_pace = granted & snapshot.decodes & ~deadlines.late
        # If no decode can run until a prefill has evicted someone, that prefill goes first.
        evicts = (rows.verdict == Verdict.PREEMPTED).any()
        if keeping_pace.any() and (granted & ~snapshot.decodes).any() and not evicts:
            starts, chunks = snapshot.requests.computed[granted], rows.tokens[granted]
            work = Work.of(starts.tolist(), chunks.tolist(), int(self.yields[granted].sum()))
            if snapshot.cost.step_ns(work) > deadlines.step_limit[keeping_pace].min():
                yield "prefill makes the step run past the deadline of a decode"

    def _own_classes(self) -> list[int]:
        classes: list[int] = self.plan.rows.outlook.tolist()
        return classes

    def _own_key(self, row: int) -> tuple[int, ...] | None:
        snapshot = self.snapshot
        if self.deadlines.late[row]:
            return int(not (snapshot.resident[row] or snapshot.has_output[row])), row
        # A decode's place also depends on what evicting it would cost.
        return None if snapshot.decodes[row] else (int(self.deadlines.time_left[row]), row)

    def _peers(self, row: int) -> int:
        return int(self.deadlines.class_index[row])
