"""`kvplane generate`"""

import signal
from argparse import Namespace
from tempfile import TemporaryDirectory

from kvplane.app.cli import extras
from kvplane.app.processes.local_scheduler import local_scheduler
from kvplane.app.processes.spools import spool_folder
from kvplane.app.settings.model import fetch
from kvplane.app.settings.policy import policy_settings
from kvplane.common import logs
from kvplane.common.errors import UserError


def run(args: Namespace) -> int:
    extras.become_front_end()
    logs.configure("node")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for text in (*args.prompts, *args.stop):
        if text != text.encode(errors="replace").decode():
            raise UserError(f"{text!a} is not valid UTF-8. Check the terminal's encoding.")

    with TemporaryDirectory(prefix="kvplane-") as scratch:
        db = args.db or f"sqlite:///{scratch}/audit.db"
        spool = spool_folder(args.spool or (None if args.db else scratch), db)
        with local_scheduler(policy_settings(args), db) as scheduler:
            source = fetch(args)
            from kvplane.app.processes.printing import print_completions

            return print_completions(args, source, scheduler, spool)
