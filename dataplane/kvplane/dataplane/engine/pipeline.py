"""The pipeline: where the engine's next step comes from.

    State        The next step                            Then
    ----------   --------------------------------------   -------------------------------
    NeedsPlan    follows a plan that is asked for now     Leased, or NeedsPlan if no lease
    Leased       decodes the same requests again          Leased, until the lease runs out
    AskedAhead   follows a plan asked for during a step   Leased, or NeedsPlan if no lease
    Bridging     is a leased one, prepared beforehand     Bridging, and at last AskedAhead

    State                Event                                          Then
    ------------------   --------------------------------------------   ----------------------
    NeedsPlan, Leased    `build_bridge`, while a step runs              Bridging, or NeedsPlan
    NeedsPlan            `ask_ahead`, while a step runs                 AskedAhead
    Bridging             `ask_ahead`, while a step runs                 Bridging, then AskedAhead
    Leased               a request arrives or leaves                    NeedsPlan
    Leased               `end_lease`, as drafts fare unlike planned     NeedsPlan
    AskedAhead           a request fails, or arrives                    NeedsPlan
    AskedAhead           one leaves, and the plan evicts or runs none   NeedsPlan
    AskedAhead           accepted drafts make the plan unsafe           NeedsPlan
    Bridging             every request on the bridge has ended          NeedsPlan

A bridge covers the wait for a plan that takes longer than a step. Its steps get their blocks
before the snapshot is taken, so the plan fits the state in which the bridge ends.

A drafter must know a request's last token, and a draft's outcome decides the next positions. So a
step that may draft is neither launched ahead nor put on a bridge, and no step is launched behind
one that has drafts. The next plan can still be asked for meanwhile, as if no draft were accepted.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvplane.dataplane.engine.cost_meter import CostMeter
from kvplane.dataplane.engine.launching import Launcher, evicts
from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import Phase
from kvplane.dataplane.engine.snapshots import Snapshots
from kvplane.dataplane.engine.step import Applied, Grants, PendingPlan, Step, Version
from kvplane.dataplane.kv.ledger import Moves
from kvplane.dataplane.scheduler_client.decider import Decider


@dataclass(slots=True)
class NeedsPlan:
    pass


@dataclass(slots=True)
class Leased:
    grants: Grants
    steps_left: int
    version: Version  # of the live requests that the plan was made for


@dataclass(slots=True)
class AskedAhead:
    pending: PendingPlan


@dataclass(slots=True)
class Bridging:
    steps: deque[Step]
    then: AskedAhead | NeedsPlan  # no plan is asked for if all requests finish on the bridge


State = NeedsPlan | Leased | AskedAhead | Bridging


class Pipeline:
    def __init__(
        self,
        *,
        requests: LiveRequests,
        snapshots: Snapshots,
        launcher: Launcher,
        decider: Decider,
        meter: CostMeter,
        clock: Callable[[], int],
    ) -> None:
        self.next_number = 1
        self._requests = requests
        self._snapshots = snapshots
        self._launcher = launcher
        self._decider = decider
        self._meter = meter
        self._clock = clock
        self._state: State = NeedsPlan()

    def catch_up(self) -> State:
        """Make the transitions that arrivals and departures call for. This never waits."""
        version = self._requests.version
        match self._state:
            case Leased() as leased if leased.version != version:
                self._state = NeedsPlan()
            case AskedAhead(pending) if not self._fits(pending):
                self._state = NeedsPlan()
            case Bridging(steps) if all(r.phase is Phase.ENDED for r in steps[0].requests):
                self.next_number = steps[0].number
                self._state = NeedsPlan()
        return self._state

    def await_plan(self, until_ns: int | None = None) -> bool:
        """Wait for the plan that was asked ahead. False if the next step still lacks it."""
        state = self.catch_up()
        if isinstance(state, AskedAhead) and state.pending.answer is None:
            state.pending.answer = state.pending.wait(until_ns)
            return state.pending.answer is not None
        return True

    def can_overlap(self, running: Step) -> bool:
        """Whether the next step may be launched before the running one has landed.

        An eviction waits, since a request that ends may make it needless. So does a swap, which
        is timed.
        """
        if running.batch.drafts:
            return False
        match self.catch_up():
            case Leased(grants):
                return grants.allowance is None
            case Bridging():
                return True
            case AskedAhead(pending) if pending.answer:
                plan = pending.answer.plan
                if evicts(plan) or np.count_nonzero(plan.rows.draft):
                    return False
                return not self._launcher.swaps_in(pending, plan)
        return False

    def take_step(self) -> Step | None:
        """The next step, with its blocks, or None if no request is live."""
        self.await_plan()
        match self.catch_up():
            case Bridging(steps, then):
                step = steps.popleft()
                if not steps:
                    self._state = then
                step.drop_ended()
                step.batch.token_ids = self._launcher.last_tokens(step.indexes)
                return step
            case Leased(grants, steps_left, version):
                if grants.prefills:
                    allowance = grants.allowance
                    grants = self._launcher.decodes(grants.indexes)
                    grants.allowance = allowance
                step = self._prepare(grants, self._launcher.grow(grants))
                self._lease(step, grants, steps_left - 1, version)
                return step
            case AskedAhead(pending) if not self._outgrown(pending):
                return self._apply(pending)
        return self._apply(self._ask()) if self._requests else None

    def end_lease(self) -> None:
        if isinstance(self._state, Leased):
            self._state = NeedsPlan()

    def build_bridge(self, running: Step, length: int) -> None:
        assert isinstance(self.catch_up(), NeedsPlan | Leased)
        if running.grants.allowance:
            length = 0
        steps = self._prepare_leased(running, min(length, running.lease_left))
        running.bridge = len(steps)
        self._state = Bridging(steps=steps, then=NeedsPlan()) if steps else NeedsPlan()

    def ask_ahead(self, running: Step) -> None:
        """Ask for the plan that follows the running step and its bridge."""
        if not self._requests:
            return
        asked = AskedAhead(self._ask(running.due_ns + running.bridge * running.expected_ns))
        asked.pending.behind_drafts = bool(running.batch.drafts)
        if isinstance(self._state, Bridging):
            self._state.then = asked
        else:
            self._state = asked

    def _ask(self, for_ns: int | None = None) -> PendingPlan:
        """`for_ns` is when the plan's step is expected to start, if it is asked ahead."""
        snapshot, indexes = self._snapshots.take(self.next_number, self._meter.cost, for_ns or 0)
        asked_ns = snapshot.now_ns if for_ns is None else self._clock()
        wait = self._decider.ask(snapshot)
        return PendingPlan(
            snapshot=snapshot,
            indexes=indexes,
            version=self._requests.version,
            ahead=for_ns is not None,
            asked_ns=asked_ns,
            returned_ns=self._clock(),
            wait=wait,
        )

    def _fits(self, pending: PendingPlan) -> bool:
        """A departure only frees blocks, so the rest of a plan fits. But it may evict in vain."""
        version = self._requests.version
        if version.upsets != pending.version.upsets:
            return False
        if version == pending.version or pending.answer is None:
            return True
        rows = pending.answer.plan.rows
        runs = np.count_nonzero(rows.tokens * pending.still_live(self._requests.table))
        return bool(runs) and not evicts(pending.answer.plan)

    def _outgrown(self, pending: PendingPlan) -> bool:
        assert pending.answer is not None
        return pending.behind_drafts and self._launcher.outgrown(pending, pending.answer.plan)

    def _apply(self, pending: PendingPlan) -> Step:
        answer = pending.answer or pending.wait()
        assert answer is not None
        hidden = self._snapshots.take_newly_hidden()
        grants, moves, admitted = self._launcher.apply(pending, answer.plan)
        step = self._prepare(grants, moves)
        step.applied = Applied(pending=pending, answer=answer, admitted=admitted, hidden=hidden)
        self._lease(step, grants, answer.plan.lease - 1, pending.version)
        return step

    def _prepare(self, grants: Grants, moves: Moves) -> Step:
        step = self._launcher.prepare(self.next_number, grants, moves)
        self.next_number += 1
        return step

    def _lease(self, step: Step, grants: Grants, steps_left: int, version: Version) -> None:
        step.lease_left = steps_left
        if steps_left:
            self._state = Leased(grants=grants, steps_left=steps_left, version=version)
        else:
            self._state = NeedsPlan()

    def _prepare_leased(self, last: Step, length: int) -> deque[Step]:
        steps: deque[Step] = deque()
        # A window would give back blocks that the bridge's earlier steps have yet to read.
        while len(steps) < length and not any(self._requests.ledger.footprint.windows):
            indexes = last.indexes[[request.phase is Phase.RUNNING for request in last.requests]]
            if not len(indexes):
                break
            grants = self._launcher.decodes(indexes)
            last = self._prepare(grants, self._launcher.grow(grants))
            last.on_bridge = True
            self._launcher.reserve(last)
            self._launcher.retire_finishing(last)
            steps.append(last)
        return steps
