"""Runs recorded requests through the real engine, ledger and policy, in the recorded steps.

Each arrival and abort comes before the step that first saw it, and each snapshot gets its recorded
times. So the run needs no estimate of what a step costs, but is worth nothing once a plan differs.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from kvplane.contract.footprint import Column
from kvplane.contract.plan import Plan, Verdict
from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import PolicySettings
from kvplane.contract.snapshot import Snapshot
from kvplane.controlplane.policy import POLICIES, decide
from kvplane.dataplane.engine.requests.request import Request
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.submission import Outcome
from kvplane.dataplane.scheduler_client.decider import Answer, Decider, Pending
from kvplane.tools.simulator.playback import Playback
from kvplane.tools.simulator.simulator import COMPLETED, SimulatedNode, new_engine
from kvplane.tools.simulator.traffic import Traffic, with_equal_outputs
from kvplane.v1 import record_pb2

Decided = tuple[Snapshot, Plan]
Adjust = Callable[[PolicySettings], PolicySettings]


class DivergedError(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


def retrace(
    read: Callable[[], Iterable[Segment]], traffic: Traffic, node: SimulatedNode, adjust: Adjust
) -> dict[str, Request]:
    """Return the engine's requests by id, or raise DivergedError."""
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
    turns = (turn for segment in segments for turn in segment.turns())
    eventful = (t for t in turns if t[0].arrivals or t[0].ends or t[0].HasField("step"))
    last: list[tuple[record_pb2.Entry, Decided | None]] = [(record_pb2.Entry(), None)]
    for (entry, decided), (following, next_decided) in pairwise(chain(eventful, last)):
        run.turn(entry, decided, following, next_decided)
    return run.requests


class _Retrace(Decider):
    def __init__(self, traffic: Traffic, node: SimulatedNode, adjust: Adjust) -> None:
        self.settings = node.policy
        self.requests: dict[str, Request] = {}
        self._adjust, self._max_model_len = adjust, node.max_model_len
        self._indexes = {each.record.id: index for index, each in enumerate(traffic.requests)}
        self._model = Playback(traffic, node.cost, node.block_size)
        # The record says who was shed and who expired.
        self._engine = new_engine(replace(node, bounds=QueueBounds()), self._model, self)
        self._recorded: Snapshot | None = None
        self._fed = self._started = self._asks_ahead = False
        self._cost = node.cost
        self._wanted = self._made = np.zeros((3, 0), np.int64)

    def __call__(self, snapshot: Snapshot) -> Answer:
        if (recorded := self._recorded) and len(recorded) == len(snapshot):
            requests = snapshot.requests._replace(first_token_ns=recorded.requests.first_token_ns)
            snapshot = replace(
                snapshot, now_ns=recorded.now_ns, cost=recorded.cost, requests=requests
            )
        return Answer(decide(snapshot, self.settings))

    def ask(self, snapshot: Snapshot) -> Pending:
        """The record has a snapshot's times only with the step that it was for."""
        return partial(self, snapshot)

    def turn(
        self,
        entry: record_pb2.Entry,
        decided: Decided | None,
        following: record_pb2.Entry,
        next_decided: Decided | None,
    ) -> None:
        engine, step = self._engine, entry.step
        if not self._fed:
            self._feed(entry, decided)
        self._fed = False
        if not entry.HasField("step"):
            return
        if not self._started:  # the prefill interval goes by the step's number
            engine.next_step, self._started = step.number, True
        self._model.now_ns = step.started_ns
        if decided and not entry.decision.asked_ahead:
            engine.planned = None
        if (flight := engine.launch()) is None:
            raise DivergedError(step.number)
        if flight.on_bridge:
            pass
        elif step.bridge or following.decision.asked_ahead:
            flight.due_ns = flight.computing_ns + 1  # short enough to be asked ahead
            if step.bridge:  # it ended the lease, even if it was cut short for lack of requests
                flight.lease_left = min(flight.lease_left, step.bridge)
            engine.ask_ahead(flight, lambda: self._feed(following, next_decided), step.bridge)
            self._fed = self._asks_ahead = True
        elif self._asks_ahead:
            # It came to no plan, or to one that was dropped, but it changed the order in which
            # blocks were freed, and so which the cache forgets first.
            flight.due_ns = flight.computing_ns + self._cost.step_ns(flight.work)
            engine.ask_ahead(flight, lambda: None, bridge=0)
            engine.planned = None
        self._model.now_ns = step.started_ns + step.duration_ns
        engine.land(flight)
        made = engine.journal.take_turn().decision
        self._made = _gist(made.snapshot, made.plan) if made else _leased(self._made)
        self._wanted = _gist(*decided) if decided else _leased(self._wanted)
        if not np.array_equal(self._made, self._wanted) or flight.number != step.number:
            raise DivergedError(step.number)
        self._end(entry.ends)

    def _feed(self, entry: record_pb2.Entry, decided: Decided | None) -> None:
        """Do all that came before the entry's step."""
        self._recorded = decided[0] if decided else None
        if decided:
            self._cost, self.settings = decided[0].cost, self._adjust(decided[1].policy)
            if self.settings.scheduling_policy not in POLICIES:
                raise DivergedError(entry.step.number)
        for arrival in entry.arrivals:
            index, arrived_ns = self._indexes[arrival.id], arrival.arrived_ns
            submission = self._model.submission(index, arrived_ns, self._max_model_len)
            self.requests[arrival.id] = self._engine.submit(submission)
        stepped = entry.HasField("step")
        self._end(end for end in entry.ends if not stepped or end.ended_ns <= entry.step.started_ns)

    def _end(self, ends: Iterable[record_pb2.RequestRecord]) -> None:
        for end in ends:
            if end.outcome not in COMPLETED:  # the model brings those about
                self._engine.abort(end.id, Outcome(end.outcome))


def _gist(snapshot: Snapshot, plan: Plan) -> Column:
    """Who runs, who is evicted and how. Requests go by their arrivals, since numbers may differ."""
    rows = plan.rows
    acts = rows.verdict != Verdict.DEFERRED.value
    return np.array((snapshot.requests.arrived_ns, rows.tokens, rows.swap))[:, acts]


def _leased(gist: Column) -> Column:
    """The same requests, a step later."""
    return np.array((gist[0], np.sign(gist[1]), gist[2]))
