"""The plan checker: does a plan keep the rules of docs/scheduling.md, and is each reason true?

It walks the requests by rank, applies the plan's own verdicts, and judges each against the blocks,
slots, budget and room in the encoder that better-ranked requests have left.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from kvplane.contract.occupancy import Occupancy
from kvplane.contract.plan import Plan, Reason, Verdict
from kvplane.contract.safety import safety_fault
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.checker.drafts import draft_faults
from kvplane.controlplane.checker.images import EncoderAccount, next_piece, span_at
from kvplane.controlplane.checker.rules import Rules
from kvplane.controlplane.checker.slo_rules import SloRules


def faults(snapshot: Snapshot, plan: Plan) -> list[str]:
    """List all that is wrong with a plan. A sound one gives an empty list."""
    if fault := safety_fault(snapshot, plan):
        return [fault]
    return list(_Walk(snapshot, plan).faults())


class _Walk:
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot = snapshot
        self.plan = plan
        self.settings = plan.policy
        self.tokens: list[int] = plan.rows.tokens.tolist()
        self.number: list[int] = snapshot.requests.number.tolist()
        self.rules = (SloRules if plan.policy.scheduling_policy == "slo" else Rules)(snapshot, plan)
        self.rank = self.rules.rank
        self.ranked = self.rules.ranked
        self.occupancy = Occupancy(snapshot)
        self.encoder = EncoderAccount(snapshot, plan)
        self.budget = snapshot.limits.max_num_batched_tokens
        self.cap = self.settings.long_prefill_token_threshold or self.budget
        self.off_interval = snapshot.step % self.settings.prefill_schedule_interval != 0
        self.kinds_granted = set(snapshot.decodes[plan.rows.tokens > 0].tolist())
        self.evicted: set[int] = set()
        self.victims_of: dict[int, list[int]] = defaultdict(list)
        for row in self.ranked:
            if plan.rows.verdict[row] == Verdict.PREEMPTED:
                self.victims_of[int(plan.rows.other[row])].append(row)
        # The ranks, by number, of those past whom nobody may be admitted.
        self.left_out = self.rules.hidden()

    def faults(self) -> Iterator[str]:
        yield from self.rules.faults()
        if self.off_interval and len(self.kinds_granted) > 1:
            yield "decodes and prefill share a step that is off the prefill interval"
        for _, members in groupby(self.ranked, key=self.rules.budget_band):
            rows = list(members)
            for row in rows:
                yield from self._about(row, self._judge(row, rows))
            for row in rows:
                yield from self._about(row, self._judge_chunk(row, rows))
        yield from self.encoder.faults()
        yield from draft_faults(self.snapshot, self.plan, self.rules)

    def _about(self, row: int, found: Iterator[str]) -> Iterator[str]:
        return (f"request {self.number[row]} {fault}" for fault in found)

    def _judge(self, row: int, band: list[int]) -> Iterator[str]:
        verdict = self.plan.rows.verdict[row]
        if verdict == Verdict.GRANTED:
            yield from self._judge_grant(row)
            return
        if verdict == Verdict.DEFERRED and not self._reason_holds(row, band):
            yield f"is deferred as {Reason(self.plan.rows.reason[row]).name}, which is not true"
        if verdict == Verdict.PREEMPTED or self._bars_admission(row):
            self.left_out[self.number[row]] = self.rank[row]

    def _bars_admission(self, row: int) -> bool:
        """Of a request that is deferred."""
        reason = self.plan.rows.reason[row]
        if self.snapshot.resident[row]:
            at_span = span_at(self.snapshot, row, 0) is not None
            return at_span and reason in (Reason.NO_BUDGET, Reason.NO_SLACK, Reason.NO_BLOCKS)
        if reason != Reason.NO_ENCODER_BUDGET:
            return True
        self.occupancy.join(row)
        lacks_blocks = self.occupancy.unreserved < 0
        self.occupancy.leave(row)
        return lacks_blocks

    def _judge_grant(self, row: int) -> Iterator[str]:
        victims = self.victims_of[self.number[row]]
        candidates = self._candidates(row)
        if not set(victims) <= set(candidates):
            yield "evicts a request that it does not outrank"
            return
        if not self.snapshot.resident[row]:
            self.occupancy.join(row)
            if ahead := self._left_out_ahead(row):
                yield f"is admitted past request {ahead[0]}"
        self.occupancy.grow(self._growth(row, self.tokens[row]))
        self.budget -= self.tokens[row]
        self.encoder.add(row, self.tokens[row])
        if victims:
            worse = candidates[candidates.index(victims[0]) + 1 :]
            if self._fits_without(row, worse):
                yield f"evicts request {self.number[victims[0]]} though worse ranks would do"
        for victim in victims:
            if self._fits_without(row, [other for other in victims if other != victim]):
                yield f"does not need to evict request {self.number[victim]}"
        for victim in victims:
            self.occupancy.leave(victim)
            self.evicted.add(victim)
        if self._gated(row) and self.occupancy.unreserved < 0:
            yield "is admitted though its known tokens do not fit"

    def _judge_chunk(self, row: int, band: list[int]) -> Iterator[str]:
        """With its band served, did a resident prefill get all that it should?"""
        snapshot = self.snapshot
        tokens = self.tokens[row]
        holds_kv = tokens > 0 or (snapshot.resident[row] and row not in self.evicted)
        held_back = self.off_interval and True in self.kinds_granted
        if not holds_kv or snapshot.decodes[row] or held_back:
            return
        if not tokens and self._bars_admission(row):  # it has had its turn, and gets no second
            return
        piece = next_piece(snapshot, row, tokens)
        growth = self._growth(row, tokens + piece) - self._growth(row, tokens)
        has_room = self.budget >= piece and growth <= self.occupancy.free
        if span := span_at(snapshot, row, tokens):
            has_room = has_room and span.length <= self.encoder.room_for(span)
        if tokens < snapshot.owed[row] and has_room and not self.rules.may_hold_back(row):
            yield f"gets {tokens} tokens while budget and blocks for more go unused"
        starved = [m for m in band if self.plan.rows.reason[m] == Reason.NO_BUDGET]
        decodes = [m for m in starved if snapshot.decodes[m]]
        # If no decode can get its block, the budget is not kept for them.
        if tokens and not all(self._is_stuck(m, behind=row) for m in decodes):
            yield "gets budget before a decode of its band"

    def _is_stuck(self, decode: int, behind: int) -> bool:
        lacks_blocks = self._growth(decode, 1) > self.snapshot.free_blocks
        return lacks_blocks and self.rank[decode] > self.rank[behind]

    def _reason_holds(self, row: int, band: list[int]) -> bool:
        rows = self.plan.rows
        waits = not self.snapshot.resident[row]
        match rows.reason[row]:
            case Reason.NO_BLOCKS:
                return self._lacks_blocks(row)
            case Reason.NO_SLOT:
                return waits and self.occupancy.slots == 0 and not self._candidates(row)
            case Reason.NO_BUDGET:
                return self._lacks_budget(row, band)
            case Reason.NO_ENCODER_BUDGET:
                return self._lacks_encoder(row)
            case Reason.BEHIND:
                other = self.left_out.get(int(rows.other[row]))
                return waits and other is not None and other < self.rank[row]
            case Reason.PREFILL_INTERVAL:
                return self.off_interval and (not self.snapshot.decodes[row]) in self.kinds_granted
        return self.rules.reason_holds(row)

    def _left_out_ahead(self, row: int) -> list[int]:
        return [number for number, rank in self.left_out.items() if rank < self.rank[row]]

    def _lacks_budget(self, row: int, band: list[int]) -> bool:
        if self.snapshot.decodes[row]:
            return self.budget == 0
        # What better ranks of its band got beyond the cap should have been this one's turn.
        later = band.index(row)
        beyond_cap = sum(max(0, self.tokens[m] - self._cap(m)) for m in band[:later])
        decodes = int(self.snapshot.decodes[band[later:]].sum())
        piece = next_piece(self.snapshot, row, 0)
        set_aside = int(self.snapshot.decodes[band].sum())
        return self.budget - decodes < piece and beyond_cap - set_aside < piece

    def _lacks_encoder(self, row: int) -> bool:
        """Better ranks must have left too little, and no less than is stated."""
        span = span_at(self.snapshot, row, 0)
        rows = self.plan.rows
        if span is None or rows.needed[row] != span.length:
            return False
        return bool(self.encoder.room_for(span) <= rows.available[row] < span.length)

    def _cap(self, row: int) -> int:
        return max(self.cap, next_piece(self.snapshot, row, 0))

    def _lacks_blocks(self, row: int) -> bool:
        """The stated numbers must show a shortfall, and must not exaggerate it."""
        occupancy = self.occupancy
        waits = not self.snapshot.resident[row]
        needed = self.plan.rows.needed[row]
        available = self.plan.rows.available[row]
        candidates = self._candidates(row)
        if waits:
            occupancy.join(row)
        least = self._growth(row, next_piece(self.snapshot, row, 0))
        could_start = occupancy.slots >= 0 and occupancy.free >= least
        for candidate in candidates:
            occupancy.leave(candidate)
        if self._gated(row):
            could_start = False
            spare = occupancy.unreserved
        else:
            chunk = min(int(self.snapshot.owed[row]), self._cap(row))
            spare = occupancy.free - self._growth(row, chunk)
        for candidate in candidates:
            occupancy.join(candidate)
        if waits:
            occupancy.leave(row)
        return not could_start and bool(spare <= available - needed < 0)

    def _candidates(self, row: int) -> list[int]:
        """Whom the row may evict, best rank first."""
        resident = self.snapshot.resident
        if resident[row]:
            worse = self.ranked[self.ranked.index(row) + 1 :]
        else:
            worse = self.rules.displaceable(row)
        return [other for other in worse if resident[other] and other not in self.evicted]

    def _fits_without(self, row: int, absent: list[int]) -> bool:
        occupancy = self.occupancy
        for other in absent:
            occupancy.leave(other)
        blocks = occupancy.unreserved if self._gated(row) else occupancy.free
        fits = blocks >= 0 and occupancy.slots >= 0
        for other in absent:
            occupancy.join(other)
        return fits

    def _gated(self, row: int) -> bool:
        return self.settings.scheduler_reserve_full_isl and not self.snapshot.resident[row]

    def _growth(self, row: int, tokens: int) -> int:
        return self.snapshot.footprint.growth(int(self.snapshot.requests.computed[row]), tokens)
