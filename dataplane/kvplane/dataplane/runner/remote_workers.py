"""Ranks in other processes, as rank 0 sees them, and the loop that they run.

Rank 0 sends each call down a socket. A peer sends back the answers that are asked for, and a
heartbeat all the while, so that rank 0 can tell a frozen peer from a busy one.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

from kvplane.common.errors import UserError

HEARTBEAT_S = 0.25
LOADING_SILENCE_S = 600
"""Loading libraries from a slow disk holds up every thread, the heartbeat's too."""

_HEARTBEAT, _ANSWER, _REFUSAL = range(3)


class RemoteWorker:
    def __init__(
        self, connection: Connection, rendezvous: str, on_loss: Callable[[str], NoReturn]
    ) -> None:
        """`on_loss` learns, on another thread, how the peer was lost. It must end this process."""
        self.rendezvous = rendezvous  # the file through which the ranks meet
        self.patience_s: float = LOADING_SILENCE_S
        self._connection = connection
        self._answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        threading.Thread(target=self._watch, args=(on_loss,), daemon=True).start()

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # The watch sees to a lost peer.
            self._connection.send_bytes(message)

    def answer(self) -> Any:
        kind, value = self._answers.get()
        if kind == _ANSWER:
            return value
        raise UserError(value)

    def _watch(self, on_loss: Callable[[str], NoReturn]) -> None:
        how = "has ended"
        with suppress(EOFError, OSError):
            # Counted in turns, not by the clock: a pause of the whole host is no peer's fault.
            silent_s = 0.0
            while silent_s < self.patience_s:
                silent_s += HEARTBEAT_S
                if self._connection.poll(HEARTBEAT_S):
                    silent_s, message = 0.0, self._connection.recv()
                    if message[0] != _HEARTBEAT:
                        self._answers.put(message)
            how = f"has been silent for {silent_s:g} s"
        on_loss(how)


def call(
    peers: Sequence[RemoteWorker], method: str, *arguments: Any, answered: bool = False
) -> None:
    """Have every peer call a method of its rank."""
    if peers:
        message = pickle.dumps((method, arguments, answered))
        for peer in peers:
            peer.send(message)


def follow(
    connection: Connection, make_rank: Callable[[], object], clean_up: Callable[[], None]
) -> NoReturn:
    """Do as rank 0 says. The process ends when the socket closes, even in the middle of a call."""
    sending = threading.Lock()

    def leave() -> NoReturn:
        clean_up()
        os._exit(0)  # An orderly exit could wait for ever on the other ranks.

    def send(kind: int, value: Any = None) -> None:
        try:
            with sending:
                connection.send((kind, value))
        except OSError:
            leave()

    def beat() -> None:
        while True:
            send(_HEARTBEAT)
            time.sleep(HEARTBEAT_S)

    threading.Thread(target=beat, daemon=True).start()
    try:
        rank = None
        for method, arguments, answered in _calls(connection):
            try:
                rank = rank or make_rank()
                result = getattr(rank, method)(*arguments)
                if answered:
                    send(_ANSWER, result)
            except UserError as error:
                if not answered:
                    raise
                send(_REFUSAL, str(error))
    except Exception:
        traceback.print_exc()
    except SystemExit as reason:
        print(reason, file=sys.stderr)
    finally:
        leave()


def _calls(connection: Connection) -> Iterator[tuple[str, tuple[Any, ...], bool]]:
    with suppress(EOFError, ConnectionError):
        while True:
            yield connection.recv()
