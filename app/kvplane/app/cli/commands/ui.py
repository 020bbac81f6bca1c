"""`kvplane ui`"""

import logging
import signal
from argparse import Namespace
from contextlib import suppress

from kvplane.common import logs
from kvplane.common.listening import address, bind
from kvplane.controlplane.audit.store.database import reading
from kvplane.tools.timeline.login import Login
from kvplane.tools.timeline.server import TimelineServer

log = logging.getLogger(__name__)


def run(args: Namespace) -> int:
    logs.configure("ui")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    login = Login(args)
    with reading(args.db) as database:
        listener = bind(args.host, args.port, "--port")
        with TimelineServer(listener, database, login) as server, suppress(KeyboardInterrupt):
            if login.is_open and not server.local:
                log.warning("Whoever reaches this port can read the audit. Set --ui-password")
            where = address(args.host, listener.getsockname()[1])
            log.info("The timeline of %s is at %s://%s/", database, login.scheme, where)
            server.serve_forever()
    return 0
