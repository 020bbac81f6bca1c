"""What the checker knows of `slo`: its order, whom it lets evict, and its step sizes."""

import math
from collections.abc import Iterator
from operator import attrgetter

from kvplane.contract.plan import Outlook, Plan, Reason, Verdict
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.checker import images, timing
from kvplane.controlplane.checker.deadlines import standings
from kvplane.controlplane.checker.rules import Rules


class SloRules(Rules):
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.classes = sorted(plan.policy.classes, key=attrgetter("priority"))
        self.standings = standings(snapshot, self.classes)
        super().__init__(snapshot, plan)
        self.tightest_ns = min(each.ttft_ns for each in self.classes)
        self.margin_ns = min(each.tpot_ns for each in self.classes) * 12 // 100
        self.yields = (plan.rows.tokens == snapshot.owed) | snapshot.decodes
        self.evictions_loom = snapshot.free_blocks < len(snapshot) or not snapshot.resident.all()

    def budget_band(self, row: int) -> int:
        return 0

    def displaceable(self, row: int) -> list[int]:
        own = self.standings[row]
        if not own.overdue and own.slack_ns > self.tightest_ns * 12 // 100:
            return []
        found = []
        for other in reversed(self.ranked[self.ranked.index(row) + 1 :]):
            gives_way = not self.standings[other].overdue if own.overdue else self._can_wait(other)
            if self.snapshot.resident[other] and not gives_way:
                break
            found.append(other)
        return found[::-1]

    def may_hold_back(self, row: int) -> bool:
        if self.standings[row].overdue:
            return False
        chunks = self._chunks_with(row)
        longest_ns = timing.longest_step_ns(self.snapshot, chunks)
        due = (other for other in range(len(self.snapshot)) if self._has_token_due(other))
        return self._may_pace(sum(chunks) - 1) or any(longest_ns > self._limit_ns(o) for o in due)

    def reason_holds(self, row: int) -> bool:
        snapshot = self.snapshot
        rows = self.plan.rows
        needed = int(rows.needed[row])
        available = int(rows.available[row])
        if snapshot.decodes[row] or self.standings[row].overdue or needed <= available:
            return False
        chunks = self._chunks_with(row)
        if rows.reason[row] == Reason.PACED:
            return self._may_pace(available) and needed <= sum(chunks)
        due = snapshot.row_of(rows.other[row])
        if rows.reason[row] != Reason.NO_SLACK or due is None:
            return False
        return (
            self._has_token_due(due)
            and available == self._limit_ns(due)
            and needed <= timing.longest_step_ns(snapshot, chunks)
        )

    def step_limits_ns(self) -> dict[int, int]:
        rows = self.plan.rows
        lack_time = (Reason.NO_BUDGET, Reason.NO_ENCODER_BUDGET, Reason.NO_SLACK, Reason.PACED)
        limits_ns = {}
        for row, own in enumerate(self.standings):
            if own.paced and rows.tokens[row]:
                steps = math.ceil(self.snapshot.owed[row] / rows.tokens[row])
                limits_ns[row] = self._limit_ns(row) // steps
            elif own.paced and rows.reason[row] in lack_time:
                limits_ns[row] = self._limit_ns(row) - own.owed_ns
        return limits_ns

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        snapshot = self.snapshot
        rows = self.plan.rows
        for row, own in enumerate(self.standings):
            at_best = Outlook.AT_RISK if own.set_aside else Outlook.ON_TIME
            outlook = Outlook.LATE if own.late else at_best
            if rows.outlook[row] != outlook:
                yield f"request {snapshot.requests.number[row]} is not marked {outlook.name}"
        granted = (rows.tokens > 0).nonzero()[0].tolist()
        limits_ns = [
            self._limit_ns(row)
            for row in granted
            if snapshot.decodes[row] and self.standings[row].paced
        ]
        joins = snapshot.joins  # whatever the time
        prefills = [row for row in granted if not snapshot.decodes[row] and not joins[row]]
        # If no decode can run until a prefill has evicted someone, that prefill goes first.
        evicts = (rows.verdict == Verdict.PREEMPTED).any()
        overdue = any(self.standings[row].overdue for row in prefills)
        if limits_ns and prefills and not evicts and not overdue:
            samples = int((self.yields & ~joins)[granted].sum())
            if timing.step_ns(snapshot, (rows.tokens * ~joins).tolist(), samples) > min(limits_ns):
                yield "prefill makes the step run past the deadline of a decode"

    def _chunks_with(self, row: int) -> list[int]:
        """Of the step that would have had every decode, and the next piece of this row."""
        chunks = self.plan.rows.tokens.copy()
        chunks[self.snapshot.decodes] = 1
        chunks[row] += images.next_piece(self.snapshot, row, int(chunks[row]))
        found: list[int] = chunks.tolist()
        return found

    def _may_pace(self, tokens: int) -> bool:
        """Whether a step may be held to so many tokens."""
        snapshot = self.snapshot
        limits = snapshot.limits
        if tokens >= limits.max_num_batched_tokens:
            return True
        decodes = int(snapshot.decodes.sum())
        few_blocks = 4 * snapshot.free_blocks < limits.kv_blocks
        few_slots = 4 * (limits.max_num_seqs - decodes) < limits.max_num_seqs
        for_nothing = snapshot.cost.floor_ps // max(1, snapshot.cost.token_ps)
        return decodes > 0 and (few_blocks or few_slots) and tokens >= for_nothing

    def _limit_ns(self, row: int) -> int:
        """The longest step that may yield the row's token."""
        left_ns = self.standings[row].time_left_ns
        return left_ns - max(self.margin_ns, left_ns * 12 // 100)

    def _has_token_due(self, row: int) -> bool:
        return bool(self.yields[row]) and self.standings[row].paced

    def _can_wait(self, row: int) -> bool:
        restoring_ns = timing.restoring_ns(self.snapshot, row)
        return self.standings[row].slack_ns - restoring_ns > 4 * self.tightest_ns

    def _own_bands(self) -> list[int]:
        return [0 if each.overdue else 1 for each in self.standings]

    def _own_key(self, row: int) -> tuple[int, ...]:
        return (0, row) if self.aged[row] else (1, self._ranks_as_due_ns(row), row)

    def _ranks_as_due_ns(self, row: int) -> int:
        snapshot = self.snapshot
        own = self.standings[row]
        due_ns = own.time_left_ns
        if snapshot.decodes[row] and self.evictions_loom:
            return due_ns - 16 * timing.restoring_ns(snapshot, row)
        if snapshot.has_output[row] or own.overdue or own.class_index == 0:
            return due_ns
        if 3 * snapshot.requests.computed[row] > 2 * snapshot.requests.known[row]:
            due_ns = min(due_ns, self.classes[own.class_index - 1].ttft_ns // 2)
        return max(due_ns, self.tightest_ns // 2 + due_ns // 1000)

    def _peers(self, row: int) -> int:
        own = self.standings[row]
        return 2 * own.class_index + (not own.overdue)
