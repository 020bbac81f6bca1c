"""The engine as its front end sees it: commands come in, and reports go out.

A turn is in the audit's spool before it is reported, so no client gets a token that is off record.
"""

from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.kv_copier import KvCopier
from kvplane.dataplane.engine.link import FrontEndLink
from kvplane.dataplane.engine.loop import Loop, Pace
from kvplane.dataplane.engine.records.entries import EntryWriter
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.records.reporter import Reporter
from kvplane.dataplane.engine.requests.grammar_wait import Compiler, GrammarWait
from kvplane.dataplane.protocol.kv_transfer import DropKv, ReadKv, WriteKv
from kvplane.dataplane.protocol.messages import (
    Abort,
    Command,
    Delivered,
    ListCache,
    Submit,
    TurnAway,
)
from kvplane.dataplane.protocol.submission import Outcome, Rejection
from kvplane.dataplane.runner.interface import BlockStore


class EngineServer:
    def __init__(
        self,
        engine: Engine,
        store: BlockStore,
        compiler: Compiler,
        link: FrontEndLink,
        spool: SpoolWriter,
        *,
        audit_required: bool,
    ) -> None:
        self._engine = engine
        self._requests = engine.requests
        self._grammar_wait = GrammarWait(engine.requests, compiler, link.wake)
        self._copier = KvCopier(engine.requests, store)
        self._link = link
        self._spool = spool
        self._audit_required = audit_required
        self._entries = EntryWriter(spool, engine.requests)
        self._reporter = Reporter(engine)
        self._reported_compiling: dict[int, int] = {}

    def serve(self, pace: Pace) -> None:
        """Until the front end closes the link."""
        loop = Loop(self._engine, self, pace)
        self._entries.register()
        try:
            while not self._link.closed:
                loop.step()
        finally:
            loop.publish_all()
            self._interrupt_all("The engine failed. The node's log has the cause. Try again.")
            loop.publish_all()
            self._spool.seal()

    def take_commands(self, wait: bool) -> None:
        if wait:
            self._spool.close_segment()
        for command in self._link.receive(self._grammar_wait.patience_s() if wait else 0):
            self._obey(command)
        self._grammar_wait.settle()
        if self._link.closed:
            self._interrupt_all("The node shut down.")

    def publish(self, turn: Turn) -> None:
        cache_events = self._requests.ledger.take_cache_events()
        compiling = self._grammar_wait.by_priority
        if turn or cache_events or compiling != self._reported_compiling:
            recorded = not turn or self._entries.append(turn)
            report = self._reporter.report(turn, recorded)
            report.cache_events = cache_events
            report.compiling = self._reported_compiling = dict(compiling)
            self._link.send(report)

    def _obey(self, command: Command) -> None:
        match command:
            case Submit() if self._audit_required and not self._spool.can_record():
                why = "The node cannot write its audit, and has --audit-required. Try again later."
                self._requests.turn_away(
                    command.choices(), Outcome.INTERRUPTED, why, Rejection.AUDIT_REQUIRED
                )
            case Submit():
                self._grammar_wait.submit(command.choices())
            case TurnAway(submission, outcome, detail, rejection):
                self._requests.turn_away([submission], outcome, detail, rejection)
            case Abort():
                self._grammar_wait.abort(command.id, command.outcome, command.detail)
            case Delivered():
                self._spool.note_delivery(command.id, command.lag_ns)
            case ReadKv() | WriteKv():
                self._link.send(self._copier.obey(command))
            case DropKv():
                self._copier.drop(command)
            case ListCache():
                self._requests.ledger.announce_cache()
                self._reporter.measure_load()

    def _interrupt_all(self, why: str) -> None:
        """Another node can serve these requests, so their status must be one that is retried."""
        self._grammar_wait.abort_all(Outcome.INTERRUPTED, why)
