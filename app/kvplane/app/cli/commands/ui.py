"""`kvplane ui`"""

import signal
from argparse import Namespace

from kvplane.app.settings.security import port_tls
from kvplane.common import logs
from kvplane.common.errors import UserError
from kvplane.controlplane.audit.store.database import reading
from kvplane.tools.timeline.server import serve


def run(args: Namespace) -> int:
    logs.configure("ui")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tls = port_tls(args)
    tls.context()  # a mistake in these files is named before one in --db
    if args.ui_password == "":
        raise UserError("--ui-password is empty. Give one, or leave the flag out.")
    with reading(args.db) as database:
        serve(database, host=args.host, port=args.port, tls=tls, password=args.ui_password)
    return 0
