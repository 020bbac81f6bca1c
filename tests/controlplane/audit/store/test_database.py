"""The audit database, on SQLite and on PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from kvplane import migrations
from kvplane.common.errors import MalformedError, UserError
from kvplane.contract.record import segment
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.query.story import stories
from kvplane.controlplane.audit.store import tables
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.verify.chain import verify
from support import recording
from support.processes import kvplane


@pytest.fixture
def payloads(tmp_path):
    return recording.record(tmp_path / "spool", recording.eventful_world().turns)


def test_the_revisions_build_the_tables_that_the_code_uses(database):
    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        opened_at = connection.scalar(sa.select(sa.func.count(tables.segments.c.opened_at)))
    assert opened_at == 0


@pytest.mark.system
def test_several_upgrades_may_run_at_once(db_url):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: kvplane("db", "upgrade", "--db", db_url), range(3)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 3


def test_a_newer_schema_is_refused(database, command):
    with database.transaction(writes=True) as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for action in (database.upgrade, database.require_current):
        with pytest.raises(UserError, match=r"schema 9999.*Upgrade kvplane"):
            action()
    for words in ("explain x", "requests", "audit verify", "audit export", "replay"):
        assert "schema 9999" in command(*words.split(), status=2)


def test_segments_may_come_twice_and_in_any_order(database, payloads):
    assert [store(database, payload) for payload in reversed(payloads)] == [True] * len(payloads)
    assert not any(store(database, payload) for payload in payloads)
    [story] = stories(database, "background")
    assert (story["outcome"], story["output_tokens"], story["preemptions"]) == ("length", 6, 1)
    assert [(e["step"], e["verdict"], e.get("beneficiary")) for e in story["events"]] == [
        (1, "granted", None),
        (3, "preempted", "urgent"),
        (4, "deferred", None),
        (5, "granted", None),
    ]


def test_times_are_utc(database, payloads):
    store(database, payloads[0])
    with database.transaction() as connection:
        opened_at = connection.scalar(sa.select(tables.segments.c.opened_at))
    assert abs(datetime.now(UTC) - opened_at) < timedelta(minutes=10)


def test_another_segment_under_a_stored_key_is_refused(database, payloads):
    store(database, payloads[0])
    header = segment.Segment.from_payload(payloads[0]).header
    with pytest.raises(MalformedError, match="another segment"):
        store(database, segment.compress(segment.frame(header)))


@pytest.mark.parametrize("password", ["a@hush", "a@hush/hush"])
def test_a_password_with_an_at_sign_is_refused_and_not_shown(password):
    with pytest.raises(UserError, match="%40") as refusal:
        Database(f"postgresql://me:{password}@127.0.0.1:1/audit", create=False)
    assert "hush" not in str(refusal.value)


def test_the_code_knows_every_revision():
    scripts = ScriptDirectory(str(Path(migrations.__file__).parent))
    assert [script.revision for script in scripts.walk_revisions()] == [*tables.REVISIONS][::-1]


def test_replicas_may_store_one_epoch_at_once(database, payloads):
    with ThreadPoolExecutor(4) as pool:
        stored = list(pool.map(lambda payload: store(database, payload), sorted(payloads * 3)))
    assert sum(stored) == len(payloads)
    assert verify(database, Selection()).faults == []


def test_a_nul_in_a_callers_text_does_not_cost_the_segment(spool, db_url, command):
    world = recording.RecordedWorld(spool)
    world.submit([0], 1, id="odd", tenant="a\0b", alias="\0")
    world.drain()
    world.ship(db_url)
    assert command("explain", "odd", "--json")[0]["tenant"] == "a\ufffdb"
    command("audit", "verify")


def test_a_new_sqlite_file_may_be_opened_by_many_at_once(tmp_path):
    def open_it(url):
        with closing(Database(url, create=True)) as database:
            together.wait()
            return database.revision()

    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        urls = [f"sqlite:///{tmp_path}/{number // 4}.db" for number in range(60)]
        assert set(pool.map(open_it, urls)) == {None}
