import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from kvplane.app.cli import main
from kvplane.controlplane.audit.store.database import Database
from support import recording


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def db_url(request, tmp_path):
    """The usual two, but `make test` leaves out the slower."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_server").new_database()
    return f"sqlite:///{tmp_path}/audit.db"


@pytest.fixture(scope="session")
def empty_audit(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "audit.db"
    with closing(Database(f"sqlite:///{path}", create=True)) as opened:
        opened.upgrade()
    return path


@pytest.fixture
def premigrated(db_url, empty_audit):
    """Copying a SQLite file is quicker than running the migrations for each test."""
    path = Path(db_url.removeprefix("sqlite:///"))
    if db_url.startswith("sqlite") and not path.exists():  # another fixture may have filled it
        shutil.copy(empty_audit, path)


@pytest.fixture
def database(db_url, premigrated):
    with closing(Database(db_url, create=True)) as opened:
        opened.upgrade()
        yield opened


@pytest.fixture
def command(db_url, capsys):
    """Runs a command on the database. Returns what it prints, or with --json its objects."""

    def run(*words, status=0):
        capsys.readouterr()
        ended = main.run([*map(str, words), "--db", db_url])
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return [*map(json.loads, out.splitlines())] if "--json" in words else out + err

    return run


@pytest.fixture
def sql(database):
    def run(statement):
        with database.transaction(writes=True) as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else result.rowcount

    return run


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def sealed_epoch(spool):
    """The payloads of a whole epoch, not yet stored."""
    recording.eviction(spool).write("seal")
    return recording.payloads(spool)


@pytest.fixture
def eviction(spool, db_url, premigrated):
    return recording.eviction(spool).ship(db_url)
