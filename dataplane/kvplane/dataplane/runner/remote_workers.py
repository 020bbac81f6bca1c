"""Workers in other processes, as worker 0 sees them, and the loop that they run.

Worker 0 sends each call down a socket. A remote worker sends back the answers that are asked for,
and a heartbeat all the while, so that worker 0 can tell a frozen one from a busy one.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

from kvplane.common.errors import SettingsError, UserError

HEARTBEAT_S = 0.25
LOADING_SILENCE_S = 600
"""Loading libraries from a slow disk holds up every thread, the heartbeat's too."""


class StepTooLargeError(SettingsError):
    """Raised in the middle of a step, so the other workers may be waiting for this one's sum."""


class _Message(Enum):
    HEARTBEAT = auto()
    ANSWER = auto()
    REFUSAL = auto()  # in place of an answer
    FAILURE = auto()  # the last message, which worker 0 must heed whatever it is waiting for


class RemoteWorker:
    def __init__(
        self, connection: Connection, rendezvous: str, on_loss: Callable[[str], NoReturn]
    ) -> None:
        """`on_loss` learns, on another thread, how it was lost. It must end this process."""
        self.rendezvous = rendezvous  # the file through which the workers meet
        self.patience_s: float = LOADING_SILENCE_S
        self._connection = connection
        self._answers: SimpleQueue[tuple[_Message, Any]] = SimpleQueue()
        threading.Thread(target=lambda: on_loss(self._listen()), daemon=True).start()

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # The listening thread sees to a lost worker.
            self._connection.send_bytes(message)

    def answer(self) -> Any:
        kind, value = self._answers.get()
        if kind is _Message.ANSWER:
            return value
        raise UserError(value)

    def _listen(self) -> str:
        """Queue the answers until the worker is lost, and return how."""
        # Counted in turns, not by the clock: a pause of the whole host is no worker's fault.
        silent_s = 0.0
        while silent_s < self.patience_s:
            try:
                if not self._connection.poll(HEARTBEAT_S):
                    silent_s += HEARTBEAT_S
                    continue
                kind, value = self._connection.recv()
            except (EOFError, OSError):
                return "has ended"
            silent_s = 0.0
            if kind is _Message.FAILURE:
                return f"has failed ({value})"
            if kind is not _Message.HEARTBEAT:
                self._answers.put((kind, value))
        return f"has been silent for {silent_s:g} s"


def call(
    remotes: Sequence[RemoteWorker], method: str, *arguments: Any, answered: bool = False
) -> None:
    """Have each of them call a method of its Worker."""
    if remotes:
        message = pickle.dumps((method, arguments, answered))
        for remote in remotes:
            remote.send(message)


def follow(
    connection: Connection, make_worker: Callable[[], object], clean_up: Callable[[], None]
) -> NoReturn:
    """Do as worker 0 says. The process ends when the socket closes, even within a call."""
    sending = threading.Lock()

    def leave() -> NoReturn:
        clean_up()
        os._exit(0)  # An orderly exit could wait for ever on the other workers.

    def send(kind: _Message, value: Any = None) -> None:
        try:
            with sending:
                connection.send((kind, value))
        except OSError:
            leave()

    def beat() -> None:
        while True:
            send(_Message.HEARTBEAT)
            time.sleep(HEARTBEAT_S)

    threading.Thread(target=beat, daemon=True).start()
    try:
        worker = None
        for method, arguments, answered in _calls(connection):
            try:
                worker = worker or make_worker()
                result = getattr(worker, method)(*arguments)
                if answered:
                    send(_Message.ANSWER, result)
            except UserError as error:
                if not answered or isinstance(error, StepTooLargeError):
                    raise
                send(_Message.REFUSAL, str(error))
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        send(_Message.FAILURE, f"{type(error).__name__}: {error}")
        # To leave at once would break worker 0's sum, and it would report that and not the cause.
        for _ in _calls(connection):
            pass
    except SystemExit as reason:
        print(reason, file=sys.stderr)
    finally:
        leave()


def _calls(connection: Connection) -> Iterator[tuple[str, tuple[Any, ...], bool]]:
    with suppress(EOFError, ConnectionError):
        while True:
            yield connection.recv()
