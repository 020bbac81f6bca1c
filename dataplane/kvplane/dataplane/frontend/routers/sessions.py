"""The routers that are linked to this node, and which of them each request came from.

A router hears only of its own requests, and can abort no others. They end when its link does.
"""

import re
import time
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from kvplane.contract.settings import ServiceClass
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.moves.engine_kv import EngineKv
from kvplane.dataplane.frontend.moves.fetches import Fetches, Transport
from kvplane.dataplane.frontend.routers.checks import check_shape, fault_of
from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.cache_events import CacheEvent, for_routers
from kvplane.dataplane.protocol.messages import Abort, Ended, Ready, Report, Submit
from kvplane.dataplane.protocol.router_link import (
    PULSE_S,
    Assign,
    DrainHeard,
    EndMove,
    Fetch,
    LinkError,
    Outbox,
    Pulse,
    ToNode,
    Update,
    Welcome,
    moved,
)
from kvplane.dataplane.protocol.submission import Outcome, Submission

_ROUTER_LEFT = "The link to the request's router ended."
_ABORTS = Outcome.ABORTED, Outcome.EXPIRED, Outcome.INTERRUPTED, Outcome.MOVED
_SHORTEST_PAUSE_S = 0.01
_IP_AND_PORT = re.compile(r"([\d.]+|\[[\da-f:.]+(%\w+)?\]):\d+")  # gRPC would dial much else


class Session:
    """One router's link."""

    def __init__(self, name: str, kv: EngineKv, transport: Transport) -> None:
        self.name = name
        self.outbox = Outbox()
        self.fetches = Fetches(kv, transport, self.outbox.send)
        self.requests: set[str] = set()
        self.cache_events: list[CacheEvent] = []  # not yet sent
        self.classes: tuple[ServiceClass, ...] | None = None  # the last that were sent
        self.pace = Pulse(on_change_s=0.05, at_least_s=0.25)
        self.told_at = time.monotonic()
        self.behind = False  # the load has changed since


class Sessions(Observer):
    def __init__(self, engine: EngineClient, kv: EngineKv, transport: Transport) -> None:
        self._engine = engine
        self._kv = kv
        self._transport = transport
        self._by_name: dict[str, Session] = {}
        self._owners: dict[str, Session] = {}  # by request id
        self._load = Report.empty()  # the last report

    def open(self, name: str, welcome: Welcome) -> Session:
        if earlier := self._by_name.get(name):
            self.close(earlier)
        session = self._by_name[name] = Session(name, self._kv, self._transport)
        session.outbox.send(welcome)
        self._tell(session, self._load.without_news())
        self._engine.list_cache()
        return session

    def close(self, session: Session) -> None:
        if self._by_name.get(session.name) is not session:
            return
        del self._by_name[session.name]
        session.outbox.close()
        session.fetches.close()
        for request_id in session.requests:
            del self._owners[request_id]
            self._engine.command(Abort(request_id, Outcome.INTERRUPTED, _ROUTER_LEFT))
        session.requests.clear()
        self._engine.stop_waiting_for(session.name)

    def obey(self, session: Session, message: ToNode) -> None:
        """Raise LinkError for a message that no router would send."""
        if self._by_name.get(session.name) is not session:
            return
        match message:
            case Assign():
                self._assign(session, message)
            case Abort() if message.outcome in _ABORTS and message.detail.isprintable():
                if message.id in session.requests:
                    self._engine.command(message)
            case DrainHeard():
                self._engine.stop_waiting_for(session.name)
            case Fetch() if _IP_AND_PORT.fullmatch(message.address):
                session.fetches.begin(message)
            case EndMove():
                session.fetches.cancel(message.move)
            case Pulse() if _SHORTEST_PAUSE_S <= message.on_change_s <= PULSE_S:
                session.pace = message
            case _:
                raise LinkError(f"this {type(message).__name__} makes no sense here")

    def beat(self, session: Session) -> None:
        """Tell a router that has had no news for a while how the node is."""
        pace = session.pace
        pause_s = pace.on_change_s if session.behind else pace.at_least_s
        if time.monotonic() - session.told_at >= pause_s:
            self._tell(session, self._load.without_news())

    def note_ready(self, ready: Ready) -> None:
        self._load = replace(self._load, free_blocks=ready.kv_blocks, classes=ready.classes)

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        self._load = replace(report, classes=report.classes or self._load.classes)
        if not self._by_name:
            return
        events = for_routers(report.cache_events)
        for session in self._by_name.values():
            session.cache_events += events
            session.behind = True
        for session, news in self._split(report).items():
            self._tell(session, news)

    def note_end(self, end: Ended, stream: TokenStream) -> None:
        """An end that was in no report is one that the engine did not live to give."""
        if session := self._owners.pop(end.id, None):
            session.requests.remove(end.id)
            self._end(session, [end])

    def note_drain(self) -> None:
        for session in self._by_name.values():
            self._engine.wait_for(session.name)
            self._tell(session, self._load.without_news())

    def note_stop(self) -> None:
        for session in list(self._by_name.values()):
            self.close(session)

    def _assign(self, session: Session, assign: Assign) -> None:
        check_shape(assign.submit)
        assert self._engine.ready is not None
        by_ns = time.monotonic_ns() - assign.sent_ns
        prompts = [_on_this_clock(each, by_ns) for each in assign.submit.prompts]
        submit = Submit(prompts, assign.submit.n, assign.submit.trace_ids)
        choices = submit.choices()
        ids = [choice.id for choice in choices]
        if not session.requests.isdisjoint(ids):
            raise LinkError(f"{ids[0][:80]!r} is assigned twice")
        if fault := fault_of(submit, self._engine.ready.vocab_size):
            self._end(session, [Ended(each, Outcome.REFUSED, fault) for each in ids])
        elif why := self._engine.adopt(submit, choices):
            self._end(session, [Ended(each, Outcome.INTERRUPTED, why) for each in ids])
        else:
            session.requests.update(ids)
            self._owners |= dict.fromkeys(ids, session)

    def _end(self, session: Session, ends: list[Ended]) -> None:
        self._tell(session, replace(self._load.without_news(), ends=ends))

    def _tell(self, session: Session, report: Report) -> None:
        report.cache_events = session.cache_events
        report.classes = self._load.classes if self._load.classes != session.classes else None
        session.classes = self._load.classes
        update = Update(report, draining=self._engine.draining, routers=len(self._by_name))
        session.outbox.send(update)
        session.cache_events = []
        session.told_at = time.monotonic()
        session.behind = False

    def _split(self, report: Report) -> Mapping[Session, Report]:
        """The part of a report that concerns each router, in one pass however many there are."""
        parts: defaultdict[Session, Report] = defaultdict(self._load.without_news)
        owner = self._owners.get
        for request_id in report.accepted:
            if session := owner(request_id):
                parts[session].accepted.append(request_id)
        for request_id, token in zip(report.yielded, report.tokens, strict=True):
            if session := owner(request_id):
                part = parts[session]
                part.yielded.append(request_id)
                part.tokens.append(token)
        for request_id, logprobs in report.logprobs.items():
            if session := owner(request_id):
                parts[session].logprobs[request_id] = logprobs
        for request_id, logprobs in report.prompt_logprobs.items():
            if session := owner(request_id):
                parts[session].prompt_logprobs[request_id] = logprobs
        for change in report.changes:
            if session := owner(change.id):
                parts[session].changes.append(change)
        for draft in report.drafts:
            if session := owner(draft.id):
                parts[session].drafts.append(draft)
        for span in report.encodes:
            if session := owner(span.id):
                parts[session].encodes.append(span)
        for end in report.ends:
            if session := self._owners.pop(end.id, None):
                session.requests.remove(end.id)
                parts[session].ends.append(end)
        return parts


def _on_this_clock(submission: Submission, by_ns: int) -> Submission:
    now_ns = time.monotonic_ns()
    return replace(
        submission,
        arrived_ns=min(max(1, submission.arrived_ns + by_ns), now_ns),
        admitted_ns=moved(submission.admitted_ns, by_ns),
        resumed_ns=now_ns if submission.attempt else None,
        deadline_ns=moved(submission.deadline_ns, by_ns),
        first_token_ns=moved(submission.first_token_ns, by_ns),
    )
