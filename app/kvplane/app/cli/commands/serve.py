"""`kvplane serve`"""

from kvplane.app.cli.commands.node import run_node
from kvplane.app.processes.local_scheduler import local_scheduler
from kvplane.app.settings.serving import ServeSettings
from kvplane.common.access import private_access


def run(settings: ServeSettings) -> int:
    return run_node(
        settings,
        scheduler=local_scheduler(
            settings.policy, settings.db, settings.retention, settings.scheduler_metrics_port
        ),
        access=private_access(),
        audit_destination=settings.db,
    )
