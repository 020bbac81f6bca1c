"""The stored databases, brought to today's schema on both engines."""

import shutil
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from kvplane import migrations
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.audit.verify.chain import verify

HERE = Path(__file__).parent
USERS_QUERIES = (
    "SELECT tenant, count(*), sum(prompt_tokens), sum(output_tokens) FROM requests GROUP BY 1",
    "SELECT id, step, verdict FROM requests JOIN events ON request_id = id",
    "SELECT * FROM evictions",
)


def copy_to_postgres(file, target):
    with closing(Database(f"sqlite:///{file}", create=False)) as source:
        revision = source.revision()
        with source.transaction() as reader, target.transaction(writes=True) as writer:
            settings = config.Config(attributes={"connection": writer})
            settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
            command.upgrade(settings, revision)
            schema = sa.MetaData()
            schema.reflect(reader, only=lambda name, _: name != "alembic_version")
            for table in schema.tables.values():
                for row in reader.execute(table.select()).mappings():
                    writer.execute(table.insert(), {name: in_utc(row[name]) for name in row})


def in_utc(cell):
    return cell.replace(tzinfo=UTC) if isinstance(cell, datetime) else cell


def answers(database):
    with database.transaction() as connection:
        return [sorted(connection.exec_driver_sql(query)) for query in USERS_QUERIES]


@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3", "format-4"])
def test_an_upgrade_keeps_the_record_and_what_users_built_on_it(engine, folder, tmp_path, request):
    file = shutil.copy(HERE / folder / "audit.db", tmp_path)
    url = f"sqlite:///{file}"
    if engine == "postgres":
        url = request.getfixturevalue("postgres_server").new_database()
    with closing(Database(url, create=False)) as database:
        if engine == "postgres":
            copy_to_postgres(file, database)
        with database.transaction(writes=True) as connection:
            connection.exec_driver_sql("CREATE INDEX by_verdict ON events (verdict)")
            connection.exec_driver_sql(
                "CREATE VIEW evictions AS SELECT request_id FROM events WHERE kv IS NOT NULL"
            )
        before = answers(database)
        database.upgrade()
        assert all(before[:2])
        assert before[2] or folder == "format-4"  # which has no eviction
        assert answers(database) == before
        findings = verify(database, Selection())
        assert findings.faults == []
        assert findings.checked["events"] == len(before[1])
        with database.transaction() as connection:
            indexes = {index["name"] for index in sa.inspect(connection).get_indexes("events")}
        assert indexes == {"by_verdict", "ix_events_beneficiary", "ix_events_segment"}
