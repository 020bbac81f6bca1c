"""Many nodes behind the link that a front end has to one engine.

Every request that is submitted ends exactly once. Until then it is at one node or waits for one,
and the router keeps its output, so that any node can go on with it.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from kvplane.common.words import counted
from kvplane.contract.plan import Verdict
from kvplane.dataplane.protocol.cache_events import Cleared
from kvplane.dataplane.protocol.classes import in_class
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import (
    Abort,
    Command,
    Delivered,
    Ended,
    ListCache,
    Notice,
    Report,
    Submit,
    TurnAway,
)
from kvplane.dataplane.protocol.router_link import (
    Assign,
    DrainHeard,
    Fetched,
    Identity,
    LinkError,
    ToRouter,
    Update,
)
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.dataplane.protocol.waiting import time_limit
from kvplane.dataplane.router import attempts
from kvplane.dataplane.router.departures import Departures
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.members import Members
from kvplane.dataplane.router.moving import Move, Mover
from kvplane.dataplane.router.node import Node
from kvplane.dataplane.router.placing import BATCH, Choice, Party, Place, Placer
from kvplane.dataplane.router.recorder import Recorder

log = logging.getLogger(__name__)

_RETRY_S = 0.25
_NO_NODE = "No node can be used."


@dataclass(frozen=True, kw_only=True)
class Patience:
    max_resumes: int
    node_wait_s: float
    queue: QueueBounds


class Router:
    def __init__(
        self, identity: Identity, patience: Patience, place: Place, recorder: Recorder
    ) -> None:
        self.listens = True
        self.members = Members(identity)
        self._patience = patience
        self._recorder = recorder
        self._view = self.members.view
        self._placer = Placer(self.members, place)
        self._mover = Mover(self._view, self._hand_over)
        self.departures = Departures(self.members, self._placer, self._mover)
        self._flights: dict[str, Flight] = {}
        self._unplaced: list[Party] = []  # for the next placement
        self._parked: dict[str, Flight] = {}  # no node could take them when they were last tried
        self._to_place = asyncio.Event()
        self._notices: asyncio.Queue[Notice | None] = asyncio.Queue()
        self._resized = False  # nodes have come or gone since the front end last heard

    async def run(self) -> None:
        """Place requests, until this is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_placing())
            tasks.create_task(self.departures.run())
            while True:
                await asyncio.sleep(_RETRY_S)
                self._retry_parked()
                self._announce()

    # As the front end's link

    @property
    def trouble(self) -> str | None:
        return None if self.members.open else _NO_NODE

    def send(self, command: Command) -> None:
        if not self.listens:
            return
        match command:
            case Submit():
                flights = [Flight(choice) for choice in command.choices()]
                self._flights.update((flight.id, flight) for flight in flights)
                self._queue(Party(command, flights))
            case Abort() if flight := self._flights.get(command.id):
                self._abort(flight, command)
            case TurnAway(submission, outcome, detail, rejection):
                flight = self._flights[submission.id] = Flight(submission)
                self._end(flight, Ended(flight.id, outcome, detail, rejection=rejection))
            case Delivered():
                self._recorder.note_delivery(command)
            case ListCache():
                # A gateway has no use for the blocks: the router places by them itself.
                self._report(replace(Report.empty(), cache_events=[Cleared()]))

    def hang_up(self) -> None:
        if not self.listens:
            return
        self.listens = False
        for flight in list(self._flights.values()):
            self._end(flight, Ended(flight.id, Outcome.INTERRUPTED, "The router shut down."))
        self._notices.put_nowait(None)

    async def receive(self) -> Notice | None:
        return await self._notices.get()

    # As the listener of the links

    def join(self, node: Node) -> None:
        streams_wait = any(flight.output for flight in self._parked.values())
        self.members.add(node, streams_wait=streams_wait)
        log.info("Using the node %s at %s", node.name, node.address)
        self._resized = True
        if len(self.members.nodes) == 1:
            self._announce()
        self._retry_parked()

    def review(self, node: Node) -> None:
        self.members.review(node)

    def hear(self, node: Node, message: ToRouter) -> None:
        if isinstance(message, Fetched):
            self._mover.hear(node, message)
            return
        if not isinstance(message, Update):
            raise LinkError("it has sent a second welcome")
        if message.draining and not node.draining:
            log.info("The node %s drains, and gets no more requests", node.name)
            node.draining = True
            node.draining_since_ns = time.monotonic_ns()
            self.members.review(node)
            node.outbox.send(DrainHeard())
            self.departures.note_drain(node)
        self.members.note_load(node, message.report)
        if message.report.load:
            self._view.note_load(node.run, message.report.load, message.routers)
        self._view.note_cache(node.run, message.report.cache_events)
        for end in message.report.ends:
            self._note_left(node, end)
        if self.listens:
            self._take(node, message.report, by_ns=time.monotonic_ns() - message.sent_ns)

    def lose(self, node: Node, why: str) -> None:
        self.members.remove(node)
        self._resized = True
        level = logging.INFO if node.draining and not node.flights else logging.WARNING
        with_it = counted(len(node.flights), "request")
        log.log(level, "Lost the node %s, with %s on it: %s", node.name, with_it, why)
        self._mover.lose(node)
        for flight in node.leaving.values():
            flight.left.remove(node.run)
        for flight in list(node.flights.values()):
            flight.refusals.clear()
            self._try_again(flight, lost=True)
        self._report(Report.empty())

    # From a node to the front end

    def _take(self, node: Node, news: Report, by_ns: int) -> None:
        flights = node.flights
        if not all(map(flights.__contains__, _subjects(news))):
            news = _only_of(flights, news)
        now_ns = time.monotonic_ns()
        for request_id in news.accepted:
            flights[request_id].accepted = True
            self._view.note_accepted(request_id)
        for change in news.changes:
            change.at_ns += by_ns
            flight = flights[change.id]
            if change.verdict == Verdict.GRANTED:
                flight.resident = True
                flight.admitted_ns = flight.admitted_ns or change.at_ns
                if not flight.output:
                    flight.cached_tokens = change.cached_tokens
            elif change.verdict == Verdict.PREEMPTED:
                flight.resident = False
        for request_id, token in zip(news.yielded, news.tokens, strict=True):
            flight = flights[request_id]
            if not flight.advanced:
                flight.first_token_ns = flight.first_token_ns or now_ns
                self._view.note_token(request_id)
                self.departures.note_first_token(flight, node)
            flight.output.append(token)
        changed = news.classes if news.classes != self._placer.classes else None
        self._placer.classes = changed or self._placer.classes
        self._report(replace(news, ends=[], classes=changed, cache_events=[]))
        for end in news.ends:
            self._take_end(node, flights[end.id], end)
        self._mover.note_tokens(news.yielded)

    def _take_end(self, node: Node, flight: Flight, end: Ended) -> None:
        if flight.abort or not attempts.is_for_another_node(end, flight):
            self._end(flight, end)
            return
        flight.refusals[node.run] = end
        self._try_again(flight, lost=attempts.is_a_loss(end, flight, node))

    def _report(self, news: Report) -> None:
        if self._placer.classes:  # else the front end has yet to hear of any node
            self._notices.put_nowait(self.members.with_total_load(news))

    def _announce(self) -> None:
        if self._resized and self.members.nodes:
            self._resized = False
            ready = self.members.as_one()
            self._placer.classes = self._placer.classes or ready.classes
            self._notices.put_nowait(replace(ready, classes=self._placer.classes))

    def _end(self, flight: Flight, end: Ended) -> None:
        """Its times are the router's, and span all of its nodes."""
        self._detach(flight)
        del self._flights[flight.id]
        self._parked.pop(flight.id, None)
        by_an_engine = end.ended_ns is not None  # which has settled its class, and recorded it
        if not by_an_engine:
            end = replace(end, priority=in_class(flight.submission, self._placer.classes).priority)
        if end.outcome in (Outcome.STOP, Outcome.LENGTH):
            self._view.note_completed(len(flight.output))
        if flight.output:  # KV that it has brought to a later node is no cache hit
            end = replace(end, cached_tokens=flight.cached_tokens)
        end = replace(
            end,
            admitted_ns=flight.admitted_ns,
            first_token_ns=flight.first_token_ns,
            ended_ns=time.monotonic_ns(),
        )
        if not by_an_engine:
            self._recorder.note_end(flight, end, self._placer.classes)
        report = replace(Report.empty(), ends=[end])
        if flight.admitted_ns:
            report.prompt_tokens = flight.submission.prompt_tokens
            report.cached_tokens = end.cached_tokens
        self._report(report)

    def _abort(self, flight: Flight, abort: Abort) -> None:
        if flight.node is None:
            self._end(flight, Ended(flight.id, abort.outcome, abort.detail))
        elif not flight.abort:
            flight.abort = abort
            flight.node.outbox.send(abort)

    # From node to node

    def _detach(self, flight: Flight) -> None:
        if node := flight.node:
            del node.flights[flight.id]
            flight.node = None
            self._mover.end(flight)
            self._view.note_gone(flight.id)

    def _hand_over(self, move: Move) -> None:
        """What the source still says of the request is dropped, so the target need not wait."""
        flight = move.flight
        self._detach(flight)
        move.source.outbox.send(Abort(flight.id, Outcome.MOVED, f"To {move.target.name}."))
        move.source.leaving[flight.id] = flight
        flight.left.add(move.source.run)
        self._give(Party.of(flight), move.target, move.choice, moved=True)

    def _note_left(self, node: Node, end: Ended) -> None:
        if flight := node.leaving.pop(end.id, None):
            flight.left.remove(node.run)

    def _try_again(self, flight: Flight, *, lost: bool) -> None:
        self._detach(flight)
        if abort := flight.abort:
            self._end(flight, Ended(flight.id, abort.outcome, abort.detail))
        elif lost and (end := attempts.note_loss(flight, self._patience.max_resumes)):
            self._end(flight, end)
        else:
            if flight.accepted:
                flight.waiting_since_ns = None
            self._queue(Party.of(flight))

    def _queue(self, party: Party) -> None:
        self._unplaced.append(party)
        self._to_place.set()

    async def _keep_placing(self) -> None:
        """One placement at a time, so that each knows where the earlier ones went."""
        while True:
            await self._to_place.wait()
            self._to_place.clear()
            await self._place_some()

    async def _place_some(self) -> None:
        """In a frame that ends, or an idle router would keep their images in --image-memory."""
        unplaced = self._unplaced[:BATCH]
        del self._unplaced[:BATCH]
        if self._unplaced:
            self._to_place.set()
        if parties := [*filter(None, map(self._with_bars, unplaced))]:
            choices = await self._placer.place(parties)
            for party, choice in zip(parties, choices, strict=True):
                self._assign(party, choice)

    def _with_bars(self, party: Party) -> Party | None:
        """None if no node is left for it."""
        nodes = self.members.open
        barred = {*attempts.barred(party.flights[0], nodes.values())}
        if any(run not in barred for run in nodes):
            return party._replace(barred=barred)
        for flight in self._unended(party):
            self._park(flight)
        return None

    def _assign(self, party: Party, choice: Choice) -> None:
        """Much may have happened while it was being placed."""
        flights = self._unended(party)
        node = choice.node
        nodes = self.members.open
        if len(flights) < len(party.flights):
            for flight in flights:
                self._queue(Party.of(flight))
        elif not node or nodes.get(node.run) is not node or not attempts.may_join(flights[0], node):
            self._queue(party)
        else:
            self._give(party, node, choice)

    def _give(self, party: Party, node: Node, choice: Choice, *, moved: bool = False) -> None:
        node.outbox.send(Assign(party.submit))
        self._view.note_sent(node.run, choice.ask, choice.cached_tokens)
        for flight in party.flights:
            self._recorder.note(choice.placed, choice.row, flight, moved=moved)
            node.flights[flight.id] = flight
            flight.node = node
            flight.attempts += 1
            flight.accepted = False
            flight.resident = False
            flight.copy_failed = False
            flight.output_before = len(flight.output)

    def _unended(self, party: Party) -> list[Flight]:
        return [flight for flight in party.flights if flight.id in self._flights]

    def _park(self, flight: Flight) -> None:
        """If nodes have shed it, that is its answer. Otherwise it waits for one, for a while."""
        now_ns = time.monotonic_ns()
        flight.waiting_since_ns = flight.waiting_since_ns or now_ns
        most = self._patience.queue.max_num_queued_reqs
        if flight.rejections and not flight.output:
            self._end(flight, flight.rejections[-1])
        elif end := self._out_of_time(flight, now_ns):
            self._end(flight, end)
        elif most and len(self._parked) >= most and not flight.attempts:
            why = f"{_NO_NODE} {most} requests wait for one already. Try again later."
            full = Ended(flight.id, Outcome.SHED, why, rejection=Rejection.QUEUED_REQUESTS)
            self._end(flight, replace(full, retry_after_s=1))
        else:
            self._parked[flight.id] = flight

    def _out_of_time(self, flight: Flight, now_ns: int) -> Ended | None:
        assert flight.waiting_since_ns is not None
        bounds = QueueBounds() if flight.output else self._patience.queue
        if (limit := time_limit(flight.submission, bounds)) and limit.at_ns <= now_ns:
            return Ended(flight.id, limit.outcome, limit.why, rejection=limit.rejection)
        wait_s = self._patience.node_wait_s
        if now_ns - flight.waiting_since_ns >= wait_s * 1e9:
            why = f"No node has taken the request in {wait_s:g} s. Try again later."
            return Ended(flight.id, Outcome.INTERRUPTED, why)
        return None

    def _retry_parked(self) -> None:
        parked = self._parked
        self._parked = {}
        for flight in parked.values():
            flight.refusals.clear()
            self._queue(Party.of(flight))


def _subjects(news: Report) -> Iterable[str]:
    return chain(
        news.accepted,
        news.yielded,
        (change.id for change in news.changes),
        (draft.id for draft in news.drafts),
        (span.id for span in news.encodes),
        (end.id for end in news.ends),
    )


def _only_of(flights: dict[str, Flight], news: Report) -> Report:
    """Without the requests that the router has taken from the node."""
    kept = [at for at, request_id in enumerate(news.yielded) if request_id in flights]
    return replace(
        news,
        accepted=[each for each in news.accepted if each in flights],
        yielded=[news.yielded[at] for at in kept],
        tokens=[news.tokens[at] for at in kept],
        logprobs={each: values for each, values in news.logprobs.items() if each in flights},
        prompt_logprobs={k: values for k, values in news.prompt_logprobs.items() if k in flights},
        changes=[change for change in news.changes if change.id in flights],
        drafts=[draft for draft in news.drafts if draft.id in flights],
        encodes=[span for span in news.encodes if span.id in flights],
        ends=[end for end in news.ends if end.id in flights],
    )
