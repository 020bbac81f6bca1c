"""A scheduler's SQLite file is deleted, moved, replaced or locked."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from kvplane.common.errors import UserError
from kvplane.controlplane.audit import keeper
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.store.tables import REVISIONS, segments
from support import auditing
from support.processes import eventually, kvplane, story

pytestmark = pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)


@pytest.fixture
def path(tmp_path, premigrated):
    return tmp_path / "audit.db"


def sequences(path):
    with closing(sqlite3.connect(path)) as connection:
        return [number for [number] in connection.execute("SELECT sequence FROM segments")]


def delete(path, _):
    path.unlink()


def delete_all(path, _):
    for each in path.parent.glob("audit.db*"):
        each.unlink()


def move(path, _):
    path.rename(path.with_name("moved.db"))


def replace(path, empty):
    shutil.copy(empty, path.with_name("new.db"))
    path.with_name("new.db").replace(path)


def overwrite(path, empty):
    shutil.copy(empty, path)


def truncate(path, _):
    path.write_bytes(b"")


@pytest.mark.parametrize("mishap", [delete, delete_all, move, replace, overwrite, truncate])
def test_what_is_acknowledged_is_at_the_path(
    path, db_url, empty_audit, sealed_epoch, command, caplog, mishap
):
    with auditing.scheduler(db_url) as scheduler:
        assert {scheduler.record(payload) for payload in sealed_epoch[:2]} == {"OK"}
        mishap(path, empty_audit)
        for payload in sealed_epoch[2:]:
            eventually(lambda payload=payload: scheduler.record(payload) == "OK", timeout_s=20)
        assert sorted(sequences(path)) == [2, 3]
        assert scheduler.serves("kvplane.audit")
        if mishap not in (overwrite, truncate):  # SQL that deletes every row looks the same
            assert scheduler.metric("database_replacements_total") >= 1
            assert "was deleted, moved or replaced" in caplog.text
    assert "begins here at segment 2" in command("audit", "verify")
    if mishap is move:
        assert sorted(sequences(path.with_name("moved.db"))) == [0, 1]


def test_a_commit_to_a_file_that_went_meanwhile_is_not_acknowledged(path, database, sealed_epoch):
    sa.event.listen(database._engine, "commit", lambda _: path.unlink(), once=True)
    with pytest.raises(UserError, match="deleted, moved or replaced"):
        store(database, sealed_epoch[0])


def test_a_file_that_is_moved_under_a_reader_can_be_given_its_log(path, database, sealed_epoch):
    store(database, sealed_epoch[0])
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM segments").fetchall()
        store(database, sealed_epoch[1])
        move(path, None)
        with pytest.raises(UserError, match="deleted, moved or replaced"):
            store(database, sealed_epoch[2])
    [log] = path.parent.glob("audit.db-wal.*")
    log.rename(path.with_name("moved.db-wal"))
    assert sorted(sequences(path.with_name("moved.db"))) == [0, 1]


def test_a_connection_that_cannot_write_is_not_kept(database, sealed_epoch):
    with database.transaction() as connection:
        connection.exec_driver_sql("PRAGMA query_only = on")  # root ignores a file's mode
    with pytest.raises(UserError, match="readonly database"):
        store(database, sealed_epoch[0])
    assert store(database, sealed_epoch[0])


def test_two_schedulers_follow_one_file(path, db_url, sealed_epoch, command):
    with auditing.scheduler(db_url) as one, auditing.scheduler(db_url) as other:
        assert one.record(sealed_epoch[0]) == other.record(sealed_epoch[1]) == "OK"
        path.unlink()
        eventually(lambda: one.record(sealed_epoch[2]) == "OK", timeout_s=20)
        eventually(lambda: other.record(sealed_epoch[3]) == "OK", timeout_s=20)
    assert "No faults in 1 epoch, 2 segments" in command("audit", "verify")


def test_a_reader_follows_the_path_and_leaves_no_file(path, db_url, empty_audit, eviction):
    def count():
        with reader.transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(segments))

    with closing(Database(db_url, create=False)) as reader:
        assert count() == 4
        path.unlink()
        with pytest.raises(UserError, match="no audit database"):
            count()
        shutil.copy(empty_audit, path)
        assert count() == 0


def test_a_running_scheduler_writes_on_to_a_later_schema_even_after_a_failure(
    path, db_url, sealed_epoch, monkeypatch
):
    monkeypatch.setattr(keeper, "_PROBE_EVERY_S", 600)
    with auditing.scheduler(db_url, wait_s=0.2) as scheduler:
        eventually(lambda: scheduler.record(sealed_epoch[0]) == "OK")
        with closing(sqlite3.connect(path)) as migration, migration:
            migration.execute("UPDATE alembic_version SET version_num = '9999'")
            assert scheduler.record(sealed_epoch[1]) == "UNAVAILABLE"
        assert scheduler.record(sealed_epoch[1]) == "OK"


@pytest.mark.system
def test_serve_starts_on_a_locked_file_and_catches_up(tmp_path, db_url, processes, tiny_model):
    with closing(sqlite3.connect(tmp_path / "audit.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        node = processes.serve(tiny_model, "--fake-step-ms", 0)
        request_id = node.complete(max_tokens=2).json()["id"]
        assert node.metric("kvplane:fallback_decisions_total") == 0
        node.wait_for("cannot be committed.*database is locked. End the other")
    node.wait_for("The audit can be committed again")
    assert story(db_url, request_id)["outcome"] == "length"


@pytest.mark.system
def test_a_file_that_is_no_database_still_stops_the_start(tmp_path, db_url):
    (tmp_path / "audit.db").write_text("a letter " * 100)
    run = kvplane("scheduler", "--port", 0, "--db", db_url)
    assert (run.returncode, "not a database" in run.stderr) == (2, True)


def test_threads_may_upgrade_different_files_at_once(db_url):
    def upgraded(number):
        with closing(Database(f"{db_url}.{number}", create=True)) as database:
            database.upgrade()
            return database.revision()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(upgraded, range(8))) == {REVISIONS[-1]}
