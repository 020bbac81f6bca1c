"""`kvplane db upgrade`"""

from contextlib import closing

from kvplane.app.settings.audit import DatabaseSettings
from kvplane.controlplane.audit.store.database import Database


def run(settings: DatabaseSettings) -> int:
    with closing(Database(settings.db, create=True)) as database:
        database.upgrade()
        print(f"{database} is up to date.")
    return 0
