"""`kvplane generate`"""

import signal
from tempfile import TemporaryDirectory

from kvplane.app.cli import extras
from kvplane.app.processes.local_scheduler import local_scheduler
from kvplane.app.processes.preparing import prepare, spool_folder
from kvplane.app.settings.serving import GenerateSettings
from kvplane.common import logs
from kvplane.common.access import private_access


def run(settings: GenerateSettings) -> int:
    extras.become_front_end()
    logs.configure("node")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="kvplane-") as scratch:
        db = settings.db or f"sqlite:///{scratch}/audit.db"
        spool = spool_folder(settings.spool.folder or (None if settings.db else scratch), db)
        with local_scheduler(settings.policy, db) as address:
            prepared = prepare(settings, scheduler=address, access=private_access(), spool=spool)
            from kvplane.app.processes.printing import print_completions

            print_completions(settings, prepared)
    return 0
