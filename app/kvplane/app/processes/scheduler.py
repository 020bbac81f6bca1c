"""The scheduler that `serve` and `generate` run in a process of its own."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from kvplane.common import logs
from kvplane.common.access import Access, private_access
from kvplane.common.child import Child, attach
from kvplane.common.errors import UserError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.retention import KEEP_ALL, Retention

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_SUPERVISE_S = 1.0


class _Config(msgspec.Struct):
    port: int
    settings: PolicySettings
    db: str
    retention: Retention
    access: Access = msgspec.field(default_factory=private_access)


class _Started(msgspec.Struct):
    address: str = ""
    mistake: str = ""


@contextmanager
def local_scheduler(
    settings: PolicySettings, db: str, retention: Retention = KEEP_ALL
) -> Iterator[str]:
    """Yield the address of a scheduler, which is started again if it dies."""
    child, address = _start(_Config(0, settings, db, retention))
    again = _Config(int(address.rpartition(":")[2]), settings, db, retention)
    stopping = threading.Event()

    def supervise() -> None:
        nonlocal child
        while not stopping.wait(_SUPERVISE_S):
            if (status := child.process.poll()) is not None:
                log.error("The scheduler ended with status %d. Starting it again", status)
                try:
                    child, _ = _start(again)
                except UserError as error:
                    log.error("%s", error)

    supervisor = threading.Thread(target=supervise, name="supervisor", daemon=True)
    supervisor.start()
    try:
        yield address
    finally:
        stopping.set()
        supervisor.join()
        child.stop()


def _start(config: _Config) -> tuple[Child, str]:
    child = Child(__spec__.name, config)
    with child.socket.makefile("rb") as lines:
        line = lines.readline()
    started = msgspec.json.decode(line, type=_Started) if line else _Started()
    if not started.address:
        child.stop()
        raise UserError(started.mistake or "The scheduler did not start. Its error is above.")
    return child, started.address


def _main() -> None:
    config, parent = attach(_Config)
    logs.configure("scheduler")
    from kvplane.app.cli.commands.scheduler import start_scheduler

    try:
        server = start_scheduler(
            _LOOPBACK,
            config.port,
            config.settings,
            config.db,
            config.access,
            config.retention,
            patient=False,
        )
    except UserError as error:
        parent.sendall(msgspec.json.encode(_Started(mistake=str(error))) + b"\n")
        sys.exit(2)
    with suppress(ConnectionError):
        parent.sendall(msgspec.json.encode(_Started(server.address)) + b"\n")
        parent.recv(1)
    server.stop()


if __name__ == "__main__":
    _main()
