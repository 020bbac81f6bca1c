"""The engine's loop. A node, the simulator, a replay and the tests all run this one.

`Pace` says how far it runs ahead of the device, and `Clients` is the world outside.
"""

from collections import deque
from typing import Protocol

from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.step import Step

FURTHEST_AHEAD_NS = 100_000_000
_LONGEST_BRIDGE = 8
_PLANS_REMEMBERED = 64
_OUTLIERS = 2


class Clients(Protocol):
    def take_commands(self, wait: bool) -> None:
        """Submit and abort what has come. With `wait`, the engine is idle, so block for it."""

    def publish(self, turn: Turn) -> None:
        """Turns come in order. One may be empty."""


class Pace:
    """With async scheduling, the host works on the next step while the device runs this one."""

    def __init__(self, async_scheduling: bool) -> None:
        self._async_scheduling = async_scheduling
        self._asked_during: Step | None = None
        self._latencies_ns = deque([0], maxlen=4)  # of the last plans
        self._late_ns = deque([0] * _PLANS_REMEMBERED, _PLANS_REMEMBERED)

    def looks_ahead(self, step: Step) -> bool:
        """Whoever arrives after that waits a step more, so a long step is left alone."""
        return self._async_scheduling and 0 < step.expected_ns <= FURTHEST_AHEAD_NS

    def bridge(self, step: Step, leased_steps: int) -> int | None:
        """How many steps to run before the next plan, or None if it is too early to ask for it."""
        steps = 0 if step.grants.allowance else self._bridge_length(step.expected_ns)
        if leased_steps > steps:
            return None
        self._asked_during = step
        return steps

    def overlaps(self, step: Step) -> bool:
        return step.on_bridge or self.looks_ahead(step)

    def waits_until_ns(self, step: Step) -> int:
        """For the next plan, before landing a step. Any wait past its end would pass for its time.

        So the wait ends early, and there is none for a plan that is unlikely to come by then.
        """
        until_ns = step.due_ns - step.expected_ns // 8
        asked_ns = (self._asked_during or step).started_ns
        return until_ns if asked_ns + min(self._latencies_ns) <= until_ns else 0

    def ends_lease(self, landed: Step) -> bool:
        return landed.drifted

    def note_start(self, step: Step) -> None:
        decision = step.turn.decision
        if decision and decision.asked_ahead and self._asked_during:
            self._latencies_ns.append(decision.latency_ns)
            could_launch_ns = decision.asked_ns + decision.latency_ns + step.launch_ns
            self._late_ns.append(could_launch_ns - self._asked_during.landed_ns)

    def _bridge_length(self, step_ns: int) -> int:
        """What would have covered nearly all of the last plans. Each step delays arrivals."""
        late_ns = sorted(self._late_ns)[-1 - _OUTLIERS] - step_ns // 20
        longest = min(_LONGEST_BRIDGE, FURTHEST_AHEAD_NS // step_ns - 1)
        return min(max(0, -(-late_ns // step_ns)), longest)


class Loop:
    def __init__(self, engine: Engine, clients: Clients, pace: Pace) -> None:
        self._engine = engine
        self._clients = clients
        self._pace = pace
        self._unpublished: deque[Turn] = deque()  # of steps that have started

    def step(self) -> None:
        """Run one step, if there is one. Its turn is published during the next, or before it."""
        engine = self._engine
        if not engine.await_plan(until_ns=0):
            self.publish_landed()  # tokens do not wait for a late plan
            engine.await_plan()
        if not engine.next_step_is_settled:
            self.publish_all()
            self._take_commands(wait=not engine.requests)
            self.publish_all()  # a refusal does not wait for the step
        step = engine.start()
        if step is None:
            return
        self._unpublished.append(step.turn)
        self._pace.note_start(step)
        if not step.on_bridge and self._pace.looks_ahead(step):
            engine.project(step)
            self._take_commands(wait=False)
            bridge = self._pace.bridge(step, engine.leased_steps)
            if bridge is not None:
                engine.build_bridge(step, bridge)
                self._overlap(step)
                engine.ask_ahead(step)
        self._overlap(step)
        self.publish_landed()  # while the snapshot is on its way
        self._overlap(step, until_ns=self._pace.waits_until_ns(step))
        engine.land(step)
        if self._pace.ends_lease(step):
            engine.end_lease()

    def publish_landed(self) -> None:
        while self._unpublished and self._unpublished[0].step:
            self._clients.publish(self._unpublished.popleft())

    def publish_all(self) -> None:
        """With what has happened since the last step, and the turn of a step that failed."""
        self._unpublished.append(self._engine.take_turn())
        while self._unpublished:
            self._clients.publish(self._unpublished.popleft())

    def _overlap(self, step: Step, until_ns: int = 0) -> None:
        """Tried before each other job, so that none of them keeps the device waiting."""
        if self._pace.overlaps(step):
            self._engine.overlap(step, until_ns)

    def _take_commands(self, wait: bool) -> None:
        self._clients.take_commands(wait)
        self._engine.requests.expire()
