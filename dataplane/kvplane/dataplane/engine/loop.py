"""The engine process's loop: take commands, run a step, record it, and only then report it."""

import contextlib
import selectors
import socket

from kvplane.contract.plan import Verdict
from kvplane.dataplane.audit.spool import SpoolWriter
from kvplane.dataplane.engine import messages
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.journal import Turn
from kvplane.dataplane.engine.messages import Abort, Command, Ended, Notice, Report
from kvplane.dataplane.engine.request import Outcome, Request


class FrontEndLink:
    def __init__(self, connection: socket.socket) -> None:
        self.closed = False
        self._connection = connection
        self._buffer = bytearray()
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    def receive(self, wait: bool) -> list[Command]:
        """Return the commands that have come. With `wait`, block until there is input."""
        while not self.closed and self._selector.select(None if wait else 0):
            wait, data = False, b""
            with contextlib.suppress(ConnectionError):
                data = self._connection.recv(1 << 18)
            self._buffer += data
            self.closed = not data
        received, start = [], 0
        while (body := start + messages.LENGTH.size) <= len(self._buffer):
            end = body + messages.LENGTH.unpack_from(self._buffer, start)[0]
            if end > len(self._buffer):
                break
            received.append(messages.commands.decode(self._buffer[body:end]))
            start = end
        del self._buffer[:start]
        return received

    def send(self, notice: Notice) -> None:
        # If the front end is gone, the next `receive` says so.
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(messages.framed(notice))


def run(engine: Engine, link: FrontEndLink, spool: SpoolWriter) -> None:
    """Serve until the front end closes the link."""

    def publish() -> None:
        if turn := engine.journal.take_turn():
            link.send(_report(engine, turn, recorded=spool.append(turn)))

    outcome, why = Outcome.ERROR, "The engine failed. The node's log has the cause."
    try:
        while not link.closed:
            if not engine.live:
                spool.close_segment()
            for command in link.receive(wait=not engine.live):
                if isinstance(command, Abort):
                    engine.abort(command.id)
                else:
                    engine.submit(command)
            publish()  # a refusal does not wait for the step
            if not link.closed:
                engine.step()
                publish()
        outcome, why = Outcome.INTERRUPTED, "The node shut down."
    finally:
        for request in list(engine.live.values()):
            engine.abort(request.id, outcome, why)
        publish()
        spool.close_segment()


def _report(engine: Engine, turn: Turn, recorded: bool) -> Report:
    decision = turn.decision
    return Report(
        accepted=[request.id for request in turn.arrivals],
        yielded=[request.id for request in turn.yielded],
        tokens=turn.tokens,
        ends=[_ended(engine, request) for request in turn.ends],
        running=len(engine.live) - len(engine.waiting),
        waiting=len(engine.waiting),
        free_blocks=engine.ledger.free_blocks,
        prompt_tokens=sum(request.prompt_tokens for request in turn.admissions),
        cached_tokens=sum(request.cached_tokens for request in turn.admissions),
        preemptions=sum(change.verdict == Verdict.PREEMPTED for change in turn.changes),
        decision_ns=decision.waited_ns if decision else None,
        fallback=bool(decision and decision.fallback),
        recorded=recorded,
    )


def _ended(engine: Engine, request: Request) -> Ended:
    assert request.outcome is not None
    queued = request.admitted_ns and request.admitted_ns - request.submission.arrived_ns
    retry_after_s = engine.retry_after_s if request.outcome is Outcome.SHED else None
    return Ended(
        request.id, request.outcome, request.detail, request.cached_tokens, queued, retry_after_s
    )
