"""`kvplane node`"""

import signal
import sys
from contextlib import AbstractContextManager, nullcontext

from kvplane.app.cli import extras
from kvplane.app.processes.preparing import export_telemetry, prepare, spool_folder
from kvplane.app.settings.serving import NodeSettings, ServerSettings
from kvplane.common import listening, logs
from kvplane.common.access import Access


def run(settings: NodeSettings) -> int:
    return run_node(
        settings,
        scheduler=nullcontext(settings.scheduler),
        access=settings.login.to_access(),
        audit_destination=settings.scheduler,
    )


def run_node(
    settings: ServerSettings,
    *,
    scheduler: AbstractContextManager[str],
    access: Access,
    audit_destination: str,
) -> int:
    """`scheduler` yields a scheduler's address for as long as the node runs."""
    extras.become_front_end()
    export_telemetry(settings.telemetry, settings.enable_log_requests)
    logs.configure("node")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwind, so that children are stopped
    # What fails quickly comes first, so that a mistake does not cost a download.
    with listening.bind(settings.host, settings.port, "--port"):
        listening.bind(settings.host, settings.grpc_port, "--grpc-port").close()
    from kvplane.app.settings.key_file import node_authenticator

    authenticator = node_authenticator(settings.security)
    spool = spool_folder(settings.spool.folder, audit_destination)
    with scheduler as address:
        prepared = prepare(settings, scheduler=address, access=access, spool=spool)
        from kvplane.app.processes.node import serve

        serve(settings, prepared, authenticator)
    return 0
