"""`kvplane router`"""

from kvplane.app.cli import extras
from kvplane.app.cli.front_end import begin_front_end
from kvplane.app.processes.preparing import prepare_router, spool_folder
from kvplane.app.settings.serving import RouterSettings


def run(settings: RouterSettings) -> int:
    extras.require_router()
    access = settings.login.to_access()
    to_nodes = settings.node_login.to_access(access)
    authenticator = begin_front_end(settings, "router", access)
    spool = spool_folder(settings.spool.folder, settings.scheduler)
    prepared = prepare_router(settings, access=access, spool=spool)
    from kvplane.app.processes.router import serve
    from kvplane.dataplane.router.discovery import Discovery

    serve(settings, prepared, authenticator, to_nodes, Discovery(settings.nodes).watch())
    return 0
