"""`kvplane scheduler`"""

import gc
import logging
import signal
import sys
import time
from argparse import Namespace

from kvplane.app.settings.audit import retention
from kvplane.app.settings.policy import policy_settings
from kvplane.app.settings.security import scheduler_access
from kvplane.common import logs
from kvplane.common.access import Access
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.database import Database, UnreachableError
from kvplane.controlplane.audit.store.pruning import keep_pruning
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.service import SchedulerServer

log = logging.getLogger(__name__)

# A node stands still while its plan waits for the GIL, which a commit may hold.
_SWITCH_INTERVAL_S = 0.0005
_SIGNAL_POLL_S = 0.1


def run(args: Namespace) -> int:
    logs.configure("scheduler")
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    settings, access = policy_settings(args), scheduler_access(args)
    server = start_scheduler(
        args.host, args.port, settings, args.db, access, retention(args), patient=True
    )
    # A handler runs only in this thread, and a signal that another thread gets does not wake it.
    while not signals:
        time.sleep(_SIGNAL_POLL_S)
    server.stop()
    return 0


def start_scheduler(
    host: str,
    port: int,
    settings: PolicySettings,
    db: str,
    access: Access,
    kept: Retention,
    *,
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
    server = SchedulerServer(host, port, settings, database, access)
    keep_pruning(database, kept)
    policy = settings.scheduling_policy
    log.info("Scheduling by %s at %s, with the audit in %s", policy, server.address, database)
    return server
