"""The engine as its front end sees it: commands come in, and reports go out.

A turn is in the audit's spool before it is reported, so no client gets a token that is off record.
"""

from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.link import FrontEndLink
from kvplane.dataplane.engine.loop import Loop, Pace
from kvplane.dataplane.engine.records.entries import EntryWriter
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.records.reporter import Reporter
from kvplane.dataplane.engine.requests.grammar_wait import Compiler, GrammarWait
from kvplane.dataplane.protocol.messages import Abort, Command, Delivered, ListCache
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission


class EngineServer:
    def __init__(
        self,
        engine: Engine,
        compiler: Compiler,
        link: FrontEndLink,
        spool: SpoolWriter,
        *,
        audit_required: bool,
    ) -> None:
        self._engine = engine
        self._requests = engine.requests
        self._grammar_wait = GrammarWait(engine.requests, compiler, link.wake)
        self._link = link
        self._spool = spool
        self._audit_required = audit_required
        self._entries = EntryWriter(spool, engine.requests)
        self._reporter = Reporter(engine)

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
        for command in self._link.receive(wait):
            self._obey(command)
        self._grammar_wait.submit_compiled()
        if self._link.closed:
            self._interrupt_all("The node shut down.")

    def publish(self, turn: Turn) -> None:
        cache_events = self._requests.ledger.take_cache_events()
        if turn or cache_events:
            recorded = not turn or self._entries.append(turn)
            report = self._reporter.report(turn, recorded)
            report.cache_events = cache_events
            self._link.send(report)

    def _obey(self, command: Command) -> None:
        match command:
            case Submission() if self._audit_required and not self._spool.can_record():
                why = "The node cannot write its audit, and has --audit-required. Try again later."
                self._requests.turn_away(
                    command, Outcome.INTERRUPTED, why, Rejection.AUDIT_REQUIRED
                )
            case Submission():
                self._grammar_wait.submit(command)
            case Abort():
                self._grammar_wait.abort(command.id, command.outcome, command.detail)
            case Delivered():
                self._spool.note_delivery(command.id, command.lag_ns)
            case ListCache():
                self._requests.ledger.announce_cache()

    def _interrupt_all(self, why: str) -> None:
        """Another node can serve these requests, so their status must be one that is retried."""
        self._grammar_wait.abort_all(Outcome.INTERRUPTED, why)
