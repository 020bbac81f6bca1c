"""A step between its launch and its tokens, and a plan between its asking and its step."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kvplane.contract.cost import Work
from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan, Verdict, Verdicts
from kvplane.contract.snapshot import Mask, Snapshot
from kvplane.dataplane.engine.grants import Yielding
from kvplane.dataplane.engine.records.journal import Decision
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.scheduler_client.decider import Answer, Pending


@dataclass(slots=True)
class Flight:
    number: int
    yielding: Yielding
    finishing: list[Request]  # those whose token reaches max_tokens, unless they are retired
    work: Work
    began_ns: int  # to wait for its plan
    started_ns: int
    computing_ns: int  # after its swaps
    due_ns: int  # when the cost model expects it to end
    lease_left: int = 0  # the steps that may follow it without a new plan
    bridge: int = 0  # those of them that were reserved during it
    on_bridge: bool = False


@dataclass
class Planned:
    snapshot: Snapshot
    slots: Column  # for each row of the snapshot
    pending: Pending
    asked_ns: int
    returned_ns: int  # from asking
    ahead: bool
    wanted_ns: int | None = None  # when the step during which it was asked ended
    ended: list[int] = field(default_factory=list)  # the slots of those that have since ended

    @cached_property
    def answer(self) -> Answer:
        """This waits for it."""
        return self.pending()

    def survives(self) -> bool:
        """An end only frees blocks, so the rest of a plan fits. But it may evict in vain."""
        rows = self.answer.plan.rows
        if not self.ended:
            return True
        if np.count_nonzero(rows.verdict == Verdict.PREEMPTED.value):
            return False
        # Counting is quicker, and nearly always enough.
        many = np.count_nonzero(rows.tokens) > len(self.ended)
        return bool(many or rows.tokens[self._stays()].any())

    def remainder(self) -> tuple[Plan, Column, Mask]:
        """The plan without those that ended, each row's slot, and whether it is a decode."""
        plan, slots, decodes = self.answer.plan, self.slots, self.snapshot.decodes
        if not self.ended:
            return plan, slots, decodes
        stays = self._stays()
        rows = Verdicts(*[column[stays] for column in plan.rows])
        return replace(plan, rows=rows), slots[stays], decodes[stays]

    def decision(self, taken_up_ns: int, landed_ns: int) -> Decision:
        """`landed_ns` is the end of the step before."""
        plan, fallback, came_ns = self.answer
        latency = (came_ns or self.returned_ns) - self.asked_ns
        waited = max(0, self.asked_ns + latency - landed_ns) if self.ahead else latency
        return Decision(
            self.snapshot,
            plan,
            fallback,
            waited_ns=waited,
            at_ns=taken_up_ns if self.ahead else self.asked_ns,
            latency_ns=latency,
            asked_ahead=self.ahead,
            asked_ns=self.asked_ns,
        )

    def _stays(self) -> Mask:
        stays: Mask = self.slots != self.ended[0]
        for slot in self.ended[1:]:
            stays &= self.slots != slot
        return stays
