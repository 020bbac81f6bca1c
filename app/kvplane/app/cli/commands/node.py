"""`kvplane node`"""

import signal
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext

from kvplane.app.cli import extras
from kvplane.app.settings.model import fetch
from kvplane.common import listening, logs


def run(args: Namespace) -> int:
    return run_node(args, nullcontext(args.scheduler), audit_destination=args.scheduler)


def run_node(
    args: Namespace, scheduler: AbstractContextManager[str], audit_destination: str
) -> int:
    """`scheduler` yields a scheduler's address for as long as the node runs."""
    extras.become_front_end()
    logs.configure("node")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwind, so that children are stopped
    # What fails quickly comes first, so that a mistake does not cost a download.
    with listening.bind(args.host, args.port, "--port"):
        listening.bind(args.host, args.grpc_port, "--grpc-port").close()
    from kvplane.app.settings.key_file import check_security

    check_security(args)
    from kvplane.app.processes.spools import spool_folder

    spool = spool_folder(args.spool, audit_destination)
    with scheduler as address:
        source = fetch(args)
        from kvplane.app.processes.node import serve

        return serve(args, source, address, spool)
