"""`kvplane scheduler`"""

import signal
import time

from kvplane.app.processes.preparing import export_telemetry
from kvplane.app.processes.scheduler import MetricsPort, start_scheduler
from kvplane.app.settings.serving import SchedulerSettings
from kvplane.common import logs

_SIGNAL_POLL_S = 0.1


def run(settings: SchedulerSettings) -> int:
    export_telemetry(settings.telemetry)
    logs.configure("scheduler")
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    server = start_scheduler(
        host=settings.host,
        port=settings.port,
        policy=settings.policy,
        db=settings.db,
        access=settings.security.to_access(),
        retention=settings.retention,
        metrics=MetricsPort(
            settings.metrics_host, settings.metrics_port, "--metrics-port, --metrics-host"
        ),
        patient=True,
    )
    # A handler runs only in this thread, and a signal that another thread gets does not wake it.
    while not signals:
        time.sleep(_SIGNAL_POLL_S)
    server.stop()
    return 0
