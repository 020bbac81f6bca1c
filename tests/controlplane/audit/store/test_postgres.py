"""PostgreSQL as operators run it: with standbys, behind PgBouncer, and in old encodings."""

import json
from contextlib import closing, nullcontext, suppress

import httpx
import psycopg
import pytest

from kvplane.app.cli import main
from kvplane.common.errors import UserError
from kvplane.controlplane.audit import keeper
from kvplane.controlplane.audit.store import escaping
from kvplane.controlplane.audit.store.database import Database
from support import auditing, recording
from support.processes import Process, eventually, free_port

system = pytest.mark.system
on_postgres = pytest.mark.parametrize("db_url", ["postgres"], indirect=True)


@pytest.fixture(autouse=True)
def _quick_probes(monkeypatch):
    monkeypatch.setattr(keeper, "_PROBE_EVERY_S", 0.05)


@pytest.fixture
def run(capsys):
    def command(url, *words):
        capsys.readouterr()
        status = main.run([*words, "--db", url])
        printed = capsys.readouterr()
        assert status == 0, printed
        return printed.out

    return command


def has_a_segment(url):
    with suppress(psycopg.errors.UndefinedTable), psycopg.connect(url) as connection:
        return connection.execute("SELECT 1 FROM segments").fetchone()


def name_of(url):
    return url.rpartition("/")[2]


@system
@on_postgres
@pytest.mark.parametrize("pooled", [False, True], ids=["directly", "through PgBouncer"])
def test_a_read_only_server_shows_at_once_and_is_left_by_itself(
    db_url, postgres_server, sealed_epoch, command, caplog, pooled
):
    name = name_of(db_url)
    first, *rest = sealed_epoch
    with (
        postgres_server.pgbouncer() if pooled else nullcontext(postgres_server.port) as port,
        auditing.scheduler(f"postgresql://kvplane@127.0.0.1:{port}/{name}") as scheduler,
    ):
        assert scheduler.record(first) == "OK"
        # A session keeps this setting, as one to a demoted server stays with that server.
        postgres_server.execute(
            f"ALTER DATABASE {name} SET default_transaction_read_only = on",
            "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity "
            f"WHERE datname = '{name}'",
        )
        eventually(lambda: not scheduler.serves("kvplane.audit"))  # with no segment sent
        assert scheduler.record(rest[0]) == "UNAVAILABLE"
        assert "read-only transaction. Promote the server" in scheduler.complaint
        assert scheduler.metric("audit_up") == 0
        assert scheduler.metric("segments_total", result="failed") == 1
        assert scheduler.serves("")
        assert scheduler.plans()

        postgres_server.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        for payload in rest:
            eventually(lambda payload=payload: scheduler.record(payload) == "OK", timeout_s=20)
        eventually(lambda: scheduler.serves("kvplane.audit"))
    assert "The audit cannot be committed" in caplog.text
    assert "No faults in 1 epoch, 4 segments" in command("audit", "verify")


@system
def test_of_several_hosts_the_primary_is_used_before_and_after_a_failover(
    postgres_server, sealed_epoch, run
):
    name = name_of(postgres_server.new_database())
    first, second, *rest = sealed_epoch
    with postgres_server.standby() as standby:
        ports = free_port(), standby.port, postgres_server.port
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        url = f"postgresql://kvplane:hush@{hosts}/{name}"
        assert f"kvplane:***@{hosts}/{name} is up to date" in run(url, "db", "upgrade")
        with auditing.scheduler(url) as scheduler:
            assert scheduler.record(first) == "OK"
            eventually(lambda: has_a_segment(standby.url(name)))
            postgres_server.stop()
            try:
                assert "1 segment" in run(url, "audit", "verify"), "a standby will do for reading"
                assert scheduler.record(second) == "UNAVAILABLE"
                standby.run("pg_ctl", "-w", "promote")
                assert {scheduler.record(payload) for payload in (second, *rest)} == {"OK"}
                assert "No faults in 1 epoch, 4 segments" in run(url, "audit", "verify")
            finally:
                postgres_server.start()


@pytest.mark.parametrize(
    ("hosts", "complaint"),
    [
        ("127.0.0.1:1,127.0.0.1:x/a", "HOST:PORT,HOST:PORT"),
        ("127.0.0.1:1,/a", "HOST:PORT,HOST:PORT"),
        ("/a?host=127.0.0.1,127.0.0.1&port=1,2,3", "hosts or ports"),
    ],
)
def test_a_bad_list_of_hosts_is_named(hosts, complaint):
    with pytest.raises(UserError, match=complaint) as refusal:
        Database(f"postgresql://me:hush,1@{hosts}", create=False)
    assert "hush" not in str(refusal.value)


@system
def test_every_command_works_through_pgbouncer(postgres_server, spool, processes, run):
    name = name_of(postgres_server.new_database("LATIN1"))
    world = recording.busy(spool, 1, "priority", asks_ahead=False)
    world.submit([0], 1, id="odd", alias="заказ-7")
    world.drain()
    recording.eviction(spool).write("seal")
    world.write("seal")
    payloads = recording.payloads(spool)
    assert len(payloads) > 8, "psycopg prepares a statement at its sixth use"
    with postgres_server.pgbouncer() as port:
        url = processes.db = f"postgresql://kvplane@127.0.0.1:{port}/{name}"
        run(url, "db", "upgrade")
        ui = processes.start(Process, "ui", "--db", url, "--port", 0)
        with auditing.client_of(processes.scheduler()) as scheduler:
            assert {scheduler.record(payload) for payload in payloads} == {"OK"}
        assert "No faults in 2 epochs" in run(url, "audit", "verify")
        assert '"type": "step"' in run(url, "audit", "export")
        assert json.loads(run(url, "explain", "заказ-7", "--json"))["id"] == "odd"
        assert "background" in run(url, "requests")
        run(url, "replay")
        page = ui.wait_for(r"is at (http://\S+)/")[1]
        for _ in range(8):
            answer = httpx.get(f"{page}/api/request", params={"id": "odd"}, trust_env=False)
            assert "заказ-7" in json.dumps(answer.json(), ensure_ascii=False)
        pruned = run(url, "audit", "prune", "--older-than", "0", "--requests-older-than", "0")
        assert f"Pruned {len(payloads)} segments" in pruned
        run(url, "audit", "verify")


NAMES = ["заказ-7", "café", "{u+0437}", '\\"{u+}', "".join(map(chr, range(0x1F600, 0x1F700)))]


@system
@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII", "WIN1251", "EUC_JP"])
def test_any_text_is_kept_and_found_in_any_encoding(postgres_server, spool, run, encoding):
    url = postgres_server.new_database(encoding)
    postgres_server.execute(f"ALTER DATABASE {name_of(url)} SET DateStyle = German")
    run(url, "db", "upgrade")
    world = recording.RecordedWorld(spool, node="узел")
    for number, name in enumerate(NAMES):
        world.submit([0], 1, id=f"r{number}", alias=name, tenant=name)
    world.drain()
    world.ship(url)
    run(url, "audit", "verify", "--node", "узел")
    for number, name in enumerate(NAMES):
        for words in (("explain", name), ("requests", "--tenant", name)):
            found = json.loads(run(url, *words, "--json"))
            assert (found["id"], found["tenant"]) == (f"r{number}", name)
    run(url, "audit", "prune", "--older-than", "0")
    assert "checked by checksum" in run(url, "audit", "verify")


@system
def test_only_what_an_encoding_lacks_is_escaped(postgres_server, spool):
    url = postgres_server.new_database("LATIN1")
    world = recording.RecordedWorld(spool)
    world.submit([0], 1, alias="café-з")
    world.drain()
    world.ship(url)
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT alias FROM requests").fetchall() == [("café-{u+0437}",)]


@system
def test_postgresql_holds_every_character_that_is_left_unescaped(postgres_server):
    with psycopg.connect(postgres_server.url("postgres")) as connection:
        listed = "SELECT pg_encoding_to_char(number) FROM generate_series(0, 34) AS number"
        held = {name: "".join(escaping.repertoire(name)) for [name] in connection.execute(listed)}
        assert sum(map(bool, held.values())) > 25
        for name, text in held.items():
            there_and_back = "SELECT convert_from(convert_to(%(text)s, %(name)s), %(name)s)"
            cells = {"text": text, "name": name}
            assert not text or connection.execute(there_and_back, cells).fetchone() == (text,)


@system
@on_postgres
def test_a_held_lock_fails_a_commit_in_place_of_hanging_it(db_url, sealed_epoch):
    with auditing.scheduler(db_url, wait_s=0.2) as scheduler:
        with closing(psycopg.connect(db_url)) as other:
            other.execute("LOCK TABLE segments")
            assert scheduler.record(sealed_epoch[0]) == "UNAVAILABLE"
            assert "lock timeout" in scheduler.complaint
            assert not scheduler.serves("kvplane.audit")
        assert scheduler.record(sealed_epoch[0]) == "OK"
        assert scheduler.serves("kvplane.audit")


@system
@on_postgres
def test_a_server_that_does_not_answer_shows_too(db_url, monkeypatch):
    monkeypatch.setattr(keeper, "_PROBE_TIMEOUT_S", 0.2)
    with auditing.scheduler(db_url) as scheduler:
        with closing(psycopg.connect(db_url)) as other:
            other.execute("LOCK TABLE epochs")  # with no `wait_s`, the probe hangs
            eventually(lambda: not scheduler.serves("kvplane.audit"))
        eventually(lambda: scheduler.serves("kvplane.audit"))
