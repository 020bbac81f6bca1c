"""The scheduler that `serve` and `generate` run as a child process."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvplane.common.access import private_access
from kvplane.common.child import Child
from kvplane.common.errors import UserError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.retention import KEEP_ALL, Retention

log = logging.getLogger(__name__)

_SUPERVISE_S = 1.0


@contextmanager
def local_scheduler(
    policy: PolicySettings,
    db: str,
    retention: Retention = KEEP_ALL,
    metrics_port: int | None = None,
) -> Iterator[str]:
    """Yield the address of a scheduler, which is started again if it dies."""

    def start(port: int) -> tuple[Child, str]:
        settings = policy, db, private_access(), retention, metrics_port
        child = Child("kvplane.app.processes.scheduler:main", port, *settings)
        try:
            answer = child.connection.recv()
        except (EOFError, ConnectionError):
            answer = UserError("The scheduler did not start. Its error is above.")
        if isinstance(answer, UserError):
            child.stop()
            raise answer
        return child, answer

    child, address = start(port=0)
    port = int(address.rpartition(":")[2])
    stopping = threading.Event()

    def supervise() -> None:
        nonlocal child
        while not stopping.wait(_SUPERVISE_S):
            if (status := child.process.poll()) is not None:
                log.error("The scheduler ended with status %d. Starting it again", status)
                try:
                    child, _ = start(port)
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
