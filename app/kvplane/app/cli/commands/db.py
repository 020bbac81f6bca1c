"""`kvplane db upgrade`"""

from argparse import Namespace
from contextlib import closing

from kvplane.controlplane.audit.store.database import Database


def run(args: Namespace) -> int:
    with closing(Database(args.db, create=True)) as database:
        database.upgrade()
        print(f"{database} is up to date.")
    return 0
