"""`kvplane serve`"""

from contextlib import AbstractContextManager

from kvplane.app.cli import extras
from kvplane.app.cli.commands.node import run_node
from kvplane.app.cli.front_end import begin_front_end
from kvplane.app.processes.local_scheduler import local_scheduler
from kvplane.app.processes.preparing import prepare, spool_folder
from kvplane.app.settings.serving import ServeSettings
from kvplane.common.access import private_access


def run(settings: ServeSettings) -> int:
    scheduler = local_scheduler(
        settings.policy, settings.db, settings.retention, settings.scheduler_metrics_port
    )
    if settings.data_parallel_size > 1:
        return _run_fleet(settings, scheduler)
    access = private_access()
    return run_node(
        settings, scheduler=scheduler, access=access, to_peers=access, audit_destination=settings.db
    )


def _run_fleet(settings: ServeSettings, scheduler: AbstractContextManager[str]) -> int:
    """This process is the router."""
    extras.require_node()
    access = private_access()
    authenticator = begin_front_end(settings, "router", access)
    from kvplane.app.processes.local_nodes import LocalNodes, environments
    from kvplane.app.processes.router import serve

    shares = environments(settings)
    spool = spool_folder(settings.spool.folder, settings.db)
    with scheduler as address:
        prepared = prepare(settings, scheduler=address, access=access, spool=spool)
        with LocalNodes(settings, prepared, shares) as nodes:
            serve(settings.of_router(address), prepared, authenticator, access, nodes.watch())
    return 0
