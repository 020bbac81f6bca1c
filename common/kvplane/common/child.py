"""Child processes that live exactly as long as their parent wants them.

A child calls one function, with a connection to its parent and then the parent's arguments. It
should return when the connection closes, which also happens if the parent is killed. It ignores
the signals that a terminal or a service manager sends to the whole group, so that the parent can
stop everything in order.

`multiprocessing.Process` would import the parent's main module again, and start a second process
to track resources.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import IO

_STANDARD_ERROR = 2


class Child:
    def __init__(
        self,
        function: str,
        *arguments: object,
        output: IO[bytes] | int = _STANDARD_ERROR,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`function` is "module:name", so that the parent need not import what the child does."""
        self.connection, theirs = Pipe()
        with theirs:
            # -P keeps the working folder off the import path.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *function.split(":"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=[theirs.fileno()],
            )
        # Not on the command line, since they may hold a password. A dead child shows at `recv`.
        with suppress(ConnectionError):
            self.connection.send(arguments)

    def stop(self, timeout_s: float = 30) -> int:
        """Return the exit status."""
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        return self.kill()

    def is_frozen(self) -> bool:
        """Whether a signal has stopped it."""
        with suppress(ChildProcessError):
            return bool(
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def kill(self) -> int:
        self.process.kill()
        return self.process.wait()


def as_socket(connection: Connection) -> socket.socket:
    """For a protocol with framing of its own. The peer sees the end once both are closed."""
    return socket.socket(fileno=os.dup(connection.fileno()))


def _main(module: str, name: str, descriptor: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    parent = Connection(int(descriptor))
    arguments = parent.recv()
    getattr(import_module(module), name)(parent, *arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
