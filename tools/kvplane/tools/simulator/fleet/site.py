"""Real engines behind routers with the real view and `place`, on one simulated clock.

A request reaches its node at once. All that a router hears of a node is `delay_ns` old. A move
copies while the source decodes, and the stream pauses only for the fixed part of the copy.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle

from msgspec.structs import replace

from kvplane.contract.fleet import Role, State, Why
from kvplane.contract.settings import PolicySettings
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.requests.request import Phase, Request
from kvplane.dataplane.protocol.cache_events import for_routers
from kvplane.dataplane.protocol.load import Load
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission
from kvplane.dataplane.router.attempts import MOST_REJECTIONS
from kvplane.dataplane.router.rounds import (
    OF_A_CROWD,
    REST_AFTER_MOVING_NS,
    REST_AFTER_STAYING_NS,
    ROUND_S,
)
from kvplane.dataplane.router.view import COPY_NS, COPY_TOKEN_NS, Ask
from kvplane.tools.simulator.fleet.router import Choice, News, SimulatedRouter
from kvplane.tools.simulator.simulated_model import TimedModel
from kvplane.tools.simulator.simulator import COMPLETED, OneNode, SimulatedNode
from kvplane.tools.traces.trace import NS_PER_S

_ROUND_NS = round(ROUND_S * NS_PER_S)


@dataclass(frozen=True)
class FleetShape:
    nodes: int
    prefill_nodes: int = 0  # of those. If there are any, the others have the decode role.
    moves: bool = True
    routers: int = 2
    delay_ns: int = 50_000_000
    new_router: Callable[[int, int, PolicySettings], SimulatedRouter] = SimulatedRouter

    def new_site(self, node: SimulatedNode, new_model: Callable[[], TimedModel]) -> "Fleet":
        return Fleet(self, node, new_model)

    def role_of(self, number: int) -> Role:
        if not self.prefill_nodes:
            return Role.BOTH
        return Role.PREFILL if number < self.prefill_nodes else Role.DECODE


@dataclass(eq=False)
class _Node:
    key: str
    role: Role
    site: OneNode
    commands: list[Callable[[], None]] = field(default_factory=list)  # for before its next step
    is_due: bool = False  # its next step is among the events
    serials: Iterator[int] = field(default_factory=partial(count, 1))


@dataclass(eq=False)
class _Flight:
    submission: Submission
    router: SimulatedRouter
    node: _Node | None = None
    request: Request | None = None  # once its node's engine has it
    refusers: set[str] = field(default_factory=set)
    earlier: list[Request] = field(default_factory=list)  # on the nodes that it has moved from
    is_moving: bool = False
    rests_until_ns: int = 0  # it is not asked about before then


class Fleet:
    """A `Site` of the simulator. Each call of `step` handles one event."""

    def __init__(
        self, shape: FleetShape, node: SimulatedNode, new_model: Callable[[], TimedModel]
    ) -> None:
        self.moves = 0
        self._shape = shape
        self._request_ns = node.request_ns
        self._routers = [
            shape.new_router(number, shape.routers, node.policy) for number in range(shape.routers)
        ]
        self._next_router = cycle(self._routers)
        self._nodes: dict[str, _Node] = {}
        self._flights: dict[str, _Flight] = {}
        self._events: list[tuple[int, int, Callable[[], None]]] = []
        self._order = count()
        self._clock_ns = 0
        self._unsubmitted = 0
        self._review_is_due = False
        self._ends: list[Request] = []
        for number in range(shape.nodes):
            self._add_node(number, node, new_model())

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def now_ns(self) -> int:
        """That of the next event. Whatever arrives by then must be submitted before it."""
        return self._events[0][0] if self._flights else self._clock_ns

    @property
    def waiting(self) -> int:
        queued = sum(node.site.waiting for node in self._nodes.values())
        return self._unsubmitted + queued

    @property
    def steps(self) -> int:
        return sum(node.site.steps for node in self._nodes.values())

    def idle_until(self, time_ns: int) -> None:
        while self._events and self._events[0][0] <= time_ns:
            self.step()
        self._clock_ns = max(self._clock_ns, time_ns)

    def submit(self, submission: Submission, kv_tokens: int = 0) -> None:
        assert not kv_tokens, "a fleet makes its own moves"
        flight = self._flights[submission.id] = _Flight(submission, next(self._next_router))
        self._unsubmitted += 1
        self._at(submission.arrived_ns + self._request_ns, partial(self._place, flight))

    def abort(self, request_id: str) -> None:
        flight = self._flights.get(request_id)
        if flight and flight.node and flight.request:
            self._tell(flight.node, partial(self._abort_at, flight.node, request_id))
        elif flight:  # it is on its way
            self._at(self._clock_ns + COPY_NS, partial(self.abort, request_id))

    def step(self) -> list[Request]:
        self._clock_ns, _, event = heapq.heappop(self._events)
        self._ends = []
        event()
        return self._ends

    def progress(self) -> Iterator[tuple[str, int | None, int]]:
        for flight in self._flights.values():
            if request := flight.request:
                first_token_ns = request.submission.first_token_ns or request.first_token_ns
                yield request.id, first_token_ns, max(self._clock_ns, first_token_ns or 0)

    def _add_node(self, number: int, node: SimulatedNode, model: TimedModel) -> None:
        key = str(number)
        added = _Node(key, self._shape.role_of(number), OneNode(node, model))
        self._nodes[key] = added
        added.site.engine.requests.ledger.announce_cache()
        ready = Ready(
            max_model_len=node.max_model_len,
            vocab_size=0,
            eos_token_ids=frozenset(),
            block_size=node.block_size,
            kv_blocks=node.limits.kv_blocks,
            max_num_seqs=node.limits.max_num_seqs,
            classes=node.policy.classes,
        )
        for router in self._routers:
            router.view.add(key, ready, added.role)
            router.view.note_load(key, _load(added), router.routers)

    def _at(self, time_ns: int, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time_ns, self._clock_ns), next(self._order), event))

    def _tell(self, node: _Node, command: Callable[[], None]) -> None:
        node.commands.append(command)
        self._wake(node)

    def _wake(self, node: _Node) -> None:
        if not node.is_due:
            node.is_due = True
            self._at(node.site.now_ns, partial(self._run, node))

    # From a router to a node, and back

    def _place(self, flight: _Flight) -> None:
        router = flight.router
        ask = router.view.ask([flight.submission], barred=flight.refusers)
        (choice,) = router.choose([ask])
        router.view.note_sent(choice.node, ask, choice.cached_tokens)
        node = self._assign(flight, self._nodes[choice.node])
        self._tell(node, partial(self._submit_at, node, flight))
        if self._shape.moves and not self._review_is_due:
            self._review_is_due = True
            self._at(self._clock_ns + _ROUND_NS, self._review)

    def _assign(self, flight: _Flight, node: _Node) -> _Node:
        flight.node = node
        flight.router.in_flight[node.key] += 1
        return node

    def _detach(self, flight: _Flight) -> None:
        assert flight.node is not None
        flight.router.in_flight[flight.node.key] -= 1
        flight.node = None
        flight.request = None

    def _submit_at(self, node: _Node, flight: _Flight, kv_tokens: int = 0) -> None:
        self._unsubmitted -= 1
        requests = node.site.engine.requests
        if kv_tokens:
            requests.ledger.parcels.pretend(flight.submission, kv_tokens)
        flight.request = requests.submit(flight.submission)

    def _abort_at(self, node: _Node, request_id: str) -> None:
        if request_id in node.site.engine.requests.unended:
            node.site.abort(request_id)
        else:  # it has moved meanwhile, or ended
            self._at(self._clock_ns + COPY_NS, partial(self.abort, request_id))

    def _run(self, node: _Node) -> None:
        node.site.idle_until(self._clock_ns)
        commands = node.commands
        node.commands = []
        for command in commands:
            command()
        turns = node.site.turns()
        node.is_due = False
        if node.site or node.commands:
            self._wake(node)
        self._publish(node, turns)

    def _publish(self, node: _Node, turns: list[Turn]) -> None:
        now_ns = node.site.now_ns
        decided = any(turn.decision for turn in turns)
        yielded = (request for turn in turns for request in turn.yielded) if decided else ()
        started = [request for request in yielded if request.first_token_ns == now_ns]
        ends = [request for turn in turns for request in turn.ends]
        ended = [request.id for request in ends if self._take_end(request)]
        events = for_routers(node.site.engine.requests.ledger.take_cache_events())
        accepted = [request.id for turn in turns for request in turn.arrivals]
        heard_ns = now_ns + self._shape.delay_ns
        if accepted:  # as a real node does, before the load that includes them
            self._at(heard_ns, partial(self._hear, node, News(None, [], accepted, [], [])))
        if decided or ends or events:
            load = _load(node) if decided or ends else None
            news = News(load, events, [], [request.id for request in started], ended)
            self._at(heard_ns, partial(self._hear, node, news))
        if node.role is Role.PREFILL and started:  # tokens reach a router at once
            self._at(now_ns, partial(self._hand_over, started))

    def _hear(self, node: _Node, news: News) -> None:
        for router in self._routers:
            router.hear(node.key, news)

    def _take_end(self, request: Request) -> bool:
        """Whether it is the request's last, and not that of a move or of one node's refusal."""
        flight = self._flights.get(request.id)
        if flight is None or flight.request is not request:
            return False
        assert flight.node is not None
        assert request.ended_ns is not None
        key = flight.node.key
        self._detach(flight)
        if request.rejection not in (None, Rejection.QUEUE_TIMEOUT):
            flight.refusers.add(key)
            if len(flight.refusers) < min(MOST_REJECTIONS, len(self._nodes)):
                self._unsubmitted += 1
                self._at(request.ended_ns, partial(self._place, flight))
                return False
        del self._flights[request.id]
        if request.outcome in COMPLETED:
            flight.router.view.note_completed(request.output_tokens)
        self._ends.append(_over_all_nodes(request, flight.earlier))
        return True

    # From node to node

    def _review(self) -> None:
        self._review_is_due = bool(self._flights)
        if self._flights:
            self._at(self._clock_ns + _ROUND_NS, self._review)
        for router in self._routers:
            self._consider(router, list(self._worth_asking_about(router)))

    def _worth_asking_about(self, router: SimulatedRouter) -> Iterator[_Flight]:
        """As a real router's `Departures` chooses them."""
        crowded = router.view.crowded
        for node in self._nodes.values():
            is_crowded = node.key in crowded and len(crowded) < len(self._nodes)
            if not is_crowded and node.role is not Role.PREFILL:
                continue
            own = [each for each in node.site.engine.requests if self._may_move(router, each)]
            chosen = [each for each in own if each.output_tokens]
            if node.role is not Role.PREFILL:
                streams = (each for each in chosen if not each.waits)
                chosen = [each for each in own if each.waits][:OF_A_CROWD]
                chosen += heapq.nsmallest(OF_A_CROWD, streams, key=lambda each: len(each.tokens))
            yield from (self._flights[each.id] for each in chosen)

    def _may_move(self, router: SimulatedRouter, request: Request) -> bool:
        flight = self._flights.get(request.id)
        if flight is None or flight.request is not request or flight.router is not router:
            return False
        return not flight.is_moving and flight.rests_until_ns <= self._clock_ns

    def _hand_over(self, started: list[Request]) -> None:
        for router in self._routers:
            own = [self._flights[each.id] for each in started if self._may_move(router, each)]
            self._consider(router, own)

    def _consider(self, router: SimulatedRouter, flights: list[_Flight]) -> None:
        asks = list(map(_ask_to_move, flights))
        choices = router.choose(asks) if asks else []
        for flight, ask, choice in zip(flights, asks, choices, strict=True):
            flight.rests_until_ns = self._clock_ns + REST_AFTER_STAYING_NS
            if choice.why is not Why.STAYS:
                flight.rests_until_ns = self._clock_ns + REST_AFTER_MOVING_NS
                flight.is_moving = True
                router.view.note_sent(choice.node, ask, choice.cached_tokens)
                copy_ns = COPY_TOKEN_NS * ask.known_tokens * (ask.state is State.RUNNING)
                leave = partial(self._leave, flight, choice)
                self._at(self._clock_ns + copy_ns, partial(self._tell_its_node, flight, leave))

    def _tell_its_node(self, flight: _Flight, command: Callable[[], None]) -> None:
        if flight.node:
            self._tell(flight.node, command)
        else:
            flight.is_moving = False

    def _leave(self, flight: _Flight, choice: Choice) -> None:
        """Unless it has ended meanwhile, or its target has lost the room."""
        flight.is_moving = False
        request = flight.request
        if request is None or request.phase is Phase.ENDED:
            return
        assert flight.node is not None
        target = self._nodes[choice.node]
        computed = 0 if request.waits else request.account.computed
        if not _has_room(target, computed):
            flight.router.view.note_gone(request.id)
            return
        self.moves += 1
        flight.submission = _as_it_stands(request)
        flight.earlier.append(request)
        flight.node.site.engine.requests.abort(request.id, Outcome.INTERRUPTED)
        self._detach(flight)
        self._assign(flight, target)
        self._unsubmitted += 1
        arrive = partial(self._submit_at, target, flight, computed)
        self._at(self._clock_ns + COPY_NS, partial(self._tell, target, arrive))


def _load(node: _Node) -> Load:
    engine = node.site.engine
    return engine.load(next(node.serials))


def _ask_to_move(flight: _Flight) -> Ask:
    assert flight.node is not None
    assert flight.request is not None
    return flight.router.view.ask(
        [_as_it_stands(flight.request)],
        barred=flight.refusers,
        source=flight.node.key,
        state=State.WAITING if flight.request.waits else State.RUNNING,
    )


def _as_it_stands(request: Request) -> Submission:
    submission = request.submission
    return replace(
        submission,
        attempt=submission.attempt + 1,
        output=request.tokens[request.prompt_tokens :].tobytes(),
        first_token_ns=submission.first_token_ns or request.first_token_ns,
    )


def _has_room(node: _Node, tokens: int) -> bool:
    requests = node.site.engine.requests
    blocks = requests.ledger.footprint.blocks(tokens, requests.limits.max_num_batched_tokens)
    return blocks <= requests.ledger.free_blocks


def _over_all_nodes(last: Request, earlier: list[Request]) -> Request:
    last.first_token_ns = last.submission.first_token_ns or last.first_token_ns
    for request in reversed(earlier):
        last.submission = request.submission
        if request.admitted_ns is not None:
            last.cached_tokens = request.cached_tokens
        last.preemptions += request.preemptions
        last.swaps += request.swaps
        last.recomputed_tokens += request.recomputed_tokens
        last.drafted_tokens += request.drafted_tokens
        last.accepted_tokens += request.accepted_tokens
        last.encoded_tokens += request.encoded_tokens
    return last
