"""The engine process's loop: take commands, run a step, record it, and only then report it."""

from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.link import FrontEndLink
from kvplane.dataplane.engine.records.journal import Turn
from kvplane.dataplane.engine.records.reporter import Reporter
from kvplane.dataplane.engine.requests.grammar_wait import Intake
from kvplane.dataplane.protocol.messages import Abort, Command, Delivered, ListCache
from kvplane.dataplane.protocol.submission import Outcome, Rejection, Submission


class Loop:
    def __init__(
        self,
        engine: Engine,
        intake: Intake,
        link: FrontEndLink,
        spool: SpoolWriter,
        *,
        audit_required: bool,
        asks_ahead: bool,
    ) -> None:
        """`asks_ahead` is for an executor whose `submit` returns while the step still runs."""
        self._engine, self._intake, self._link, self._spool = engine, intake, link, spool
        self._audit_required, self._asks_ahead = audit_required, asks_ahead
        self._reporter = Reporter(engine)
        self._unpublished = Turn()

    def run(self) -> None:
        """Serve until the front end closes the link."""
        self._spool.register(self._engine)
        # Another node can serve these requests, so their status must be one that is retried.
        why = "The engine failed. The node's log has the cause. Try again."
        try:
            while not self._link.closed:
                if not self._engine.await_plan():
                    self._between_steps()
                if not self._link.closed:
                    self._step()
            why = "The node shut down."
        finally:
            self._publish_all()
            self._intake.abort_all(Outcome.INTERRUPTED, why)
            self._publish_all()
            self._spool.seal()

    def _between_steps(self) -> None:
        self._publish_all()
        if idle := not self._engine.live:
            self._spool.close_segment()
        self._take_commands(wait=idle)
        self._publish_all()  # a refusal does not wait for the step

    def _step(self) -> None:
        engine = self._engine
        if (flight := engine.launch()) is None:
            return
        if self._asks_ahead:
            engine.ask_ahead(flight, self._take_commands)
            self._publish_last()  # while the snapshot is on its way
        engine.land(flight)
        self._unpublished = engine.journal.take_turn()

    def _take_commands(self, wait: bool = False) -> None:
        for command in self._link.receive(wait):
            self._obey(command)
        self._intake.admit_compiled()

    def _obey(self, command: Command) -> None:
        match command:
            case Submission() if self._audit_required and not self._spool.can_record():
                why = "The node cannot write its audit, and has --audit-required. Try again later."
                self._engine.turn_away(command, Outcome.INTERRUPTED, why, Rejection.AUDIT_REQUIRED)
            case Submission():
                self._intake.submit(command)
            case Abort():
                self._intake.abort(command.id, command.outcome, command.detail)
            case Delivered():
                self._spool.note_delivery(command.id, command.lag_ns)
            case ListCache():
                self._engine.ledger.announce_cache()

    def _publish_all(self) -> None:
        self._publish_last()
        while turn := self._engine.journal.take_turn():
            self._publish(turn)

    def _publish_last(self) -> None:
        turn, self._unpublished = self._unpublished, Turn()
        self._publish(turn)

    def _publish(self, turn: Turn) -> None:
        cache_events = self._engine.ledger.take_cache_events()
        if turn or cache_events:
            report = self._reporter.report(turn, recorded=not turn or self._spool.append(turn))
            report.cache_events = cache_events
            self._link.send(report)
