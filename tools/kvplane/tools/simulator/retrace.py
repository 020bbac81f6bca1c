"""Runs recorded requests through the real engine, ledger and policy, in the recorded steps.

Each arrival and abort comes before the step that first saw it, and each snapshot gets its recorded
times. So the run needs no estimate of what a step costs, but is worth nothing once a plan differs.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan, Verdict
from kvplane.contract.record.drafts import Draft, read_drafts
from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.plugins.deciding import decide
from kvplane.dataplane.engine.loop import FURTHEST_AHEAD_NS, Loop, Pace
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.engine.step import Step
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.runner.interface import DraftAsk
from kvplane.dataplane.scheduler_client.decider import Answer, Decider, Pending
from kvplane.tools.simulator.playback import Playback
from kvplane.tools.simulator.simulator import COMPLETED, SimulatedNode, new_engine
from kvplane.tools.simulator.traffic import Traffic, name_of, with_equal_outputs
from kvplane.v1 import record_pb2

Decided = tuple[Snapshot, Plan]
Adjust = Callable[[PolicySettings], PolicySettings]


class DivergedError(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


def retrace(
    read: Callable[[], Iterable[Segment]], traffic: Traffic, node: SimulatedNode, adjust: Adjust
) -> dict[str, Request]:
    """Return the engine's requests by `name_of`, or raise DivergedError."""
    try:
        return _retrace(read(), traffic, node, adjust)
    except DivergedError:
        if (guess := with_equal_outputs(traffic)) is None:
            raise
    return _retrace(read(), guess, node, adjust)


def _retrace(
    segments: Iterable[Segment], traffic: Traffic, node: SimulatedNode, adjust: Adjust
) -> dict[str, Request]:
    run = _Retrace(traffic, node, adjust)
    turns = (_Recorded(*turn) for segment in segments for turn in segment.turns())
    eventful = (t for t in turns if t.entry.arrivals or t.entry.ends or t.entry.HasField("step"))
    for turn, following in pairwise(chain(eventful, [_NOTHING])):
        run.play(turn, following)
    return run.requests


class _Recorded(NamedTuple):
    entry: record_pb2.Entry
    decided: Decided | None


_NOTHING = _Recorded(entry=record_pb2.Entry(), decided=None)


class _Retrace(Decider, Pace):
    """Stands in for all that is around the engine's loop: clients, scheduler and timing."""

    def __init__(self, traffic: Traffic, node: SimulatedNode, adjust: Adjust) -> None:
        Pace.__init__(self, async_scheduling=True)
        self.settings = node.policy
        self.requests: dict[str, Request] = {}
        self._adjust = adjust
        self._max_model_len = node.max_model_len
        records = (each.record for each in traffic.requests)
        self._indexes = {name_of(r.id, r.attempt): index for index, r in enumerate(records)}
        self._model = Playback(traffic, node.cost, node.block_size)
        self._model.guess = self._as_drafted
        self._numbers = [each.record.number for each in traffic.requests]
        self._drafts: dict[int, Draft] = {}  # of the step being played
        # The record says who was shed and who expired.
        self._engine = new_engine(replace(node, bounds=QueueBounds()), self._model, self)
        self._loop = Loop(self._engine, self, self)
        self._turn = self._following = _NOTHING
        self._fed = _NOTHING  # the last turn whose arrivals and aborts the engine has had
        self._landed: Turn | None = None
        self._started = False
        self._in_step = False
        self._has_worked_ahead = False
        self._cost = node.cost
        self._wanted = self._made = np.zeros((5, 0), np.int64)

    def play(self, turn: _Recorded, following: _Recorded) -> None:
        self._turn = turn
        self._following = following
        self._feed(turn)
        if not turn.entry.HasField("step"):
            return
        recorded = turn.entry.step
        if not self._started:
            self._engine.skip_to(recorded.number)
            self._started = True
        if turn.decided and not turn.entry.decision.asked_ahead:
            self._engine.end_lease()  # its drafts drifted, or outgrew a plan that was asked ahead
        self._model.now_ns = recorded.started_ns
        self._drafts = read_drafts(recorded)
        self._landed = None
        self._in_step = False
        self._has_worked_ahead |= self._works_ahead()
        self._loop.step()
        self._loop.publish_landed()
        self._compare(self._landed)
        self._abort(turn.entry.ends)

    def __call__(self, snapshot: Snapshot) -> Answer:
        """Decide with the times and settings that are on record for that step."""
        for turn in self._turn, self._following:
            if turn.decided and turn.decided[0].step == snapshot.step:
                recorded, plan = turn.decided
                settings = self._adjust(plan.policy)
                snapshot = _measured_as(recorded, snapshot)
                if _counts_alike(plan.policy, settings):
                    snapshot = _served_as(recorded, snapshot)
                return Answer(decide(snapshot, settings))
        return Answer(decide(snapshot, self.settings))

    def ask(self, snapshot: Snapshot) -> Pending:
        return lambda until_ns=None: self(snapshot)

    def take_commands(self, wait: bool) -> None:
        if self._in_step and self._asks():
            self._feed(self._following)

    def publish(self, turn: Turn) -> None:
        if turn.step:
            self._landed = turn

    def note_start(self, step: Step) -> None:
        self._in_step = True

    def looks_ahead(self, step: Step) -> bool:
        """A look that came to no plan is not on record. It changes which blocks are freed first."""
        of_the_model = step.batch.work._replace(draft_passes=0)
        short = 0 < self._cost.step_ns(of_the_model) <= FURTHEST_AHEAD_NS
        return self._works_ahead() or (self._has_worked_ahead and short)

    def bridge(self, step: Step, leased_steps: int) -> int | None:
        return self._turn.entry.step.bridge if self._asks() else None

    def overlaps(self, step: Step) -> bool:
        return self._following.entry.step.overlapped

    def ends_lease(self, landed: Step) -> bool:
        return False  # `play` does, where the record has a new plan

    def _as_drafted(self, ask: DraftAsk) -> Draft:
        return self._drafts.get(self._numbers[ask.sampling.seed], Draft(drafted=0, accepted=0))

    def _works_ahead(self) -> bool:
        return self._asks() or self._following.entry.step.overlapped

    def _asks(self) -> bool:
        """Whether the node asked for a plan during the step, and used it."""
        return bool(self._turn.entry.step.bridge) or self._following.entry.decision.asked_ahead

    def _feed(self, turn: _Recorded) -> None:
        """Do all that came before the turn's step, once."""
        if turn is self._fed:
            return
        self._fed = turn
        entry = turn.entry
        if turn.decided:
            snapshot, plan = turn.decided
            self._cost = snapshot.cost
            self.settings = self._adjust(plan.policy)
        for arrival in entry.arrivals:
            index = self._indexes[name_of(arrival.id, arrival.attempt)]
            submission = self._model.submission(index, arrival.arrived_ns, self._max_model_len)
            if arrival.brought_tokens:
                self._engine.requests.ledger.parcels.pretend(submission, arrival.brought_tokens)
            self.requests[submission.id] = self._engine.requests.submit(submission)
        stepped = entry.HasField("step")
        self._abort(e for e in entry.ends if not stepped or e.ended_ns <= entry.step.started_ns)

    def _abort(self, ends: Iterable[record_pb2.RequestRecord]) -> None:
        for end in ends:
            if end.outcome not in COMPLETED:  # the model brings those about
                self._engine.requests.abort(name_of(end.id, end.attempt), Outcome(end.outcome))

    def _compare(self, landed: Turn | None) -> None:
        number = self._turn.entry.step.number
        if landed is None or landed.step is None or landed.step.number != number:
            raise DivergedError(number)
        made = landed.decision
        wanted = self._turn.decided
        self._made = _gist(made.snapshot, made.plan) if made else _leased(self._made)
        self._wanted = _gist(*wanted) if wanted else _leased(self._wanted)
        if not np.array_equal(self._made, self._wanted):
            raise DivergedError(number)


def _measured_as(recorded: Snapshot, snapshot: Snapshot) -> Snapshot:
    """Acceptance too, since a tenant's depends on the order of a turn's arrivals and ends."""
    if len(recorded) != len(snapshot):
        return snapshot
    requests = snapshot.requests._replace(
        first_token_ns=recorded.requests.first_token_ns, acceptance=recorded.requests.acceptance
    )
    return replace(snapshot, now_ns=recorded.now_ns, cost=recorded.cost, requests=requests)


def _counts_alike(recorded: PolicySettings, settings: PolicySettings) -> bool:
    names = "fair_shares", "tenant_weights", "scheduling_policy", "classes"
    return all(getattr(recorded, name) == getattr(settings, name) for name in names)


def _served_as(recorded: Snapshot, snapshot: Snapshot) -> Snapshot:
    """Shares depend on the order of a turn's arrivals and aborts, which is not on record."""
    if len(recorded) != len(snapshot):
        return snapshot
    return replace(snapshot, requests=snapshot.requests._replace(served=recorded.requests.served))


def _gist(snapshot: Snapshot, plan: Plan) -> Column:
    """Who runs, who is evicted and how. Requests go by their arrivals, since numbers may differ."""
    rows = plan.rows
    acts = rows.verdict != Verdict.DEFERRED.value
    cells = snapshot.requests.arrived_ns, rows.tokens, rows.swap, rows.draft, rows.encodes
    return np.array(cells)[:, acts]


def _leased(gist: Column) -> Column:
    """The same requests, a step later."""
    return np.array((gist[0], np.sign(gist[1]), *gist[2:]))
