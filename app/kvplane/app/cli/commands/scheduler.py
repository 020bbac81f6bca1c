"""`kvplane scheduler`"""

import signal
import time
from argparse import Namespace

from kvplane.app.processes.scheduler import start_scheduler
from kvplane.app.settings.audit import retention
from kvplane.app.settings.policy import policy_settings
from kvplane.app.settings.security import scheduler_access
from kvplane.common import logs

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
