"""Child processes that live exactly as long as their parent wants them.

A child gets its settings on standard input, and one end of a socket. It stops when that socket
closes, which also happens if the parent is killed. It ignores the signals that a terminal or
a service manager sends to the whole group, so that the parent can stop everything in order.
"""

import signal
import socket
import subprocess
import sys
from typing import TypeVar

import msgspec

Config = TypeVar("Config")

_EXIT_TIMEOUT_S = 30


class Child:
    def __init__(self, module: str, config: msgspec.Struct) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working folder off the import path. Settings go by pipe, since they
            # may hold a password.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
            )
        assert self.process.stdin is not None
        with self.process.stdin as pipe:
            pipe.write(msgspec.json.encode(config))

    def stop(self) -> None:
        self.socket.close()
        try:
            self.process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def attach(kind: type[Config]) -> tuple[Config, socket.socket]:
    """In the child: return its settings and its socket."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=kind)
    return config, socket.socket(fileno=int(sys.argv[1]))
