"""How `serve`, `node` and `router` all begin."""

import signal
import sys
from typing import TYPE_CHECKING

from kvplane.app.cli import extras
from kvplane.app.processes.preparing import export_telemetry
from kvplane.app.settings.serving import FrontEndSettings
from kvplane.common import listening, logs
from kvplane.common.access import Access

if TYPE_CHECKING:
    from kvplane.dataplane.frontend.auth.credentials import Authenticator


def begin_front_end(settings: FrontEndSettings, role: str, access: Access) -> "Authenticator":
    """What fails quickly comes first, so that a mistake does not cost a download."""
    extras.do_without_torch()
    export_telemetry(settings.telemetry, settings.enable_log_requests)
    logs.configure(role)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwind, so that children are stopped
    with listening.bind(settings.host, settings.port, "--port"):
        listening.bind(settings.host, settings.grpc_port, "--grpc-port").close()
    from kvplane.app.settings.key_file import node_authenticator

    return node_authenticator(settings.security, access)
