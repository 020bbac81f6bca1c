"""The scheduler process: `kvplane scheduler` itself, or a child of `serve` or `generate`."""

import gc
import logging
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from kvplane.common import logs
from kvplane.common.access import Access
from kvplane.common.errors import UserError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.database import Database, UnreachableError
from kvplane.controlplane.audit.store.pruning import keep_pruning
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.service import SchedulerServer

log = logging.getLogger(__name__)

# A node stands still while its plan waits for the GIL, which a commit may hold.
_SWITCH_INTERVAL_S = 0.0005


def start_scheduler(
    *,
    host: str,
    port: int,
    policy: PolicySettings,
    db: str,
    access: Access,
    retention: Retention,
    patient: bool,
) -> SchedulerServer:
    """A `patient` scheduler starts while its database server is away: plans do not need it."""
    database = Database(db, create=True)
    try:
        if database.is_sqlite:
            database.upgrade()
        database.require_current()
    except UnreachableError as error:
        if database.is_sqlite or not patient:
            raise
        log.warning("%s Nodes keep their audit until it answers", error)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()  # or each full collection walks all of SQLAlchemy, while nodes wait
    server = SchedulerServer(host, port, policy, database, access)
    keep_pruning(database, retention)
    log.info(
        "Scheduling by %s at %s, with the audit in %s",
        policy.scheduling_policy,
        server.address,
        database,
    )
    return server


def main(
    parent: Connection,
    port: int,
    policy: PolicySettings,
    db: str,
    access: Access,
    retention: Retention,
) -> None:
    """Tell the parent the address, or the user's mistake. Run until the parent hangs up."""
    logs.configure("scheduler")
    try:
        server = start_scheduler(
            host="127.0.0.1",
            port=port,
            policy=policy,
            db=db,
            access=access,
            retention=retention,
            patient=False,
        )
    except UserError as error:
        parent.send(UserError(str(error)))
        sys.exit(2)
    with suppress(EOFError, ConnectionError):
        parent.send(server.address)
        parent.recv()
    server.stop()
