"""`kvplane ui`"""

import signal

from kvplane.app.settings.serving import UiSettings
from kvplane.common import logs
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store.database import reading
from kvplane.tools.timeline.server import serve


def run(settings: UiSettings) -> int:
    logs.configure("ui")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tls = settings.tls.to_tls()
    tls.context()  # a mistake in these files is named before one in --db
    if settings.ui_password == "":
        raise UserError("--ui-password is empty. Give one, or leave the flag out.")
    with reading(settings.db) as database:
        serve(
            database, host=settings.host, port=settings.port, tls=tls, password=settings.ui_password
        )
    return 0
