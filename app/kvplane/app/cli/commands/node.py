"""`kvplane node`"""

from contextlib import AbstractContextManager, nullcontext

from kvplane.app.cli import extras
from kvplane.app.cli.front_end import begin_front_end
from kvplane.app.processes.preparing import prepare, spool_folder
from kvplane.app.settings.serving import NodeSettings, ServerSettings
from kvplane.common.access import Access


def run(settings: NodeSettings) -> int:
    access = settings.login.to_access()
    return run_node(
        settings,
        scheduler=nullcontext(settings.scheduler),
        access=access,
        to_peers=settings.peer_login.to_access(access),
        audit_destination=settings.scheduler,
    )


def run_node(
    settings: ServerSettings,
    *,
    scheduler: AbstractContextManager[str],
    access: Access,
    to_peers: Access,
    audit_destination: str,
) -> int:
    """`scheduler` yields a scheduler's address for as long as the node runs."""
    extras.require_node()
    authenticator = begin_front_end(settings, "node", access)
    spool = spool_folder(settings.spool.folder, audit_destination)
    with scheduler as address:
        prepared = prepare(settings, scheduler=address, access=access, spool=spool)
        from kvplane.app.processes.node import serve

        serve(settings, prepared, authenticator, to_peers)
    return 0
