"""A release adds a column to each table, and its records share a database with older ones."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from kvplane.app.cli import main
from kvplane.contract import schema
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from support import auditing, recording
from support.later_release import LaterRelease
from support.processes import kvplane
from support.released import Release

FORMAT_2 = Path(__file__).parent / "format-2"
FORMAT_2_DECISIONS = 6  # of an earlier policy version, so they are not decided again
LATER_SLOTS = 3  # tells the later release's snapshots apart
ADDED = {"requests.extra", "runs.extra", "backlog.extra", "verdicts.extra"}


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return LaterRelease(tmp_path_factory.mktemp("later"))


@pytest.fixture(scope="module")
def url(later, tmp_path_factory):
    """Format 2's fixture, an epoch of this release, and one of the later release."""
    folder = tmp_path_factory.mktemp("mixed")
    url = f"sqlite:///{shutil.copy(FORMAT_2 / 'audit.db', folder)}"
    for node, slots in (("present", 1), ("later", LATER_SLOTS)):
        world = recording.RecordedWorld(folder / node, max_num_seqs=slots, waiting_window=1)
        for index in range(5):
            world.submit([0, 0, 0, 0, index % 3], 3, id=f"{node}-{index}")
        world.drain()
        world.write("seal")
    later.run("rewrite", folder / "later")
    with closing(Database(url, create=False)) as database:
        database.upgrade()
        for payload in recording.payloads(folder / "present") + recording.payloads(
            folder / "later"
        ):
            assert store(database, payload)
    return url


@pytest.fixture(scope="module")
def exported_later(later, url):
    return decisions(later.run("audit", "export", "--db", url))


def decisions(export):
    """The old ones and the new ones, each as its four tables."""
    old = []
    new = []
    for line in map(json.loads, export.splitlines()):
        if "plan" in line:
            tables = {name: line["snapshot"][name] for name in ("requests", "runs", "backlog")}
            is_new = line["snapshot"]["limits"]["max_num_seqs"] == LATER_SLOTS
            (new if is_new else old).append(tables | {"plan": line["plan"]})
    assert len(old) > FORMAT_2_DECISIONS
    assert len(new) > 1
    return old, new


def only(keep, decisions):
    """With the columns that `keep` takes."""
    return [
        {
            name: {c: cells for c, cells in table.items() if keep(c, cells)}
            for name, table in d.items()
        }
        for d in decisions
    ]


def without_extra(decisions):
    return only(lambda column, _: column != "extra", decisions)


def in_format_2(decisions):
    later = {name for table in schema.FROZEN for name in schema.KNOWN[table]} | {"extra"}
    later -= {name for names in schema.FROZEN.values() for name in names}
    return only(lambda column, _: column not in later, decisions)


def test_the_later_release_reads_old_and_new_together(later, url, exported_later):
    old, new = exported_later
    for tables in old:
        rows = len(tables["requests"]["number"])
        assert tables["requests"]["extra"] == tables["plan"]["extra"] == [0] * rows
    for tables in new:
        requests = tables["requests"]
        products = [k * n for k, n in zip(requests["known"], requests["number"], strict=True)]
        assert requests["extra"] == products
        assert tables["plan"]["extra"] == [tokens + 100 for tokens in tables["plan"]["tokens"]]
        assert tables["runs"]["extra"] == [blocks + 200 for blocks in tables["runs"]["blocks"]]
        assert tables["backlog"]["extra"] == [first + 300 for first in tables["backlog"]["first"]]

    findings = json.loads(later.run("audit", "verify", "--json", "--db", url))
    assert findings["checked"]["replayed"] == len(old + new) - FORMAT_2_DECISIONS
    assert findings["unknown_columns"] == {}


def test_this_release_keeps_the_columns_that_it_does_not_know(url, exported_later, capsys):
    old, new = exported_later
    assert main.run(["audit", "export", "--db", url]) == 0
    with_rows = only(lambda column, cells: column != "extra" or cells, new)
    assert decisions(capsys.readouterr().out) == (without_extra(old), with_rows)

    assert main.run(["audit", "verify", "--json", "--db", url]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["checked"]["replayed"] == len(old + new) - FORMAT_2_DECISIONS
    assert findings["unknown_columns"].keys() == ADDED
    assert findings["unknown_columns"]["requests.extra"] == len(new)

    assert main.run(["replay", "--json", "--db", url]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert len(replayed["epochs"]) == 3
    assert replayed["after"] == replayed["before"]


@pytest.mark.system
def test_the_last_release_reads_the_columns_that_it_knows(url, exported_later, processes, tmp_path):
    """It stores the segments itself, since it cannot open today's schema."""
    old, new = exported_later
    spools = Path(url.removeprefix("sqlite:///")).parent
    url = f"sqlite:///{shutil.copy(FORMAT_2 / 'audit.db', tmp_path / 'format-2.db')}"
    forever = "--audit-retention", "forever", "--audit-request-retention", "forever"
    (tmp_path / "release").mkdir()
    with Release(tmp_path / "release").installed():
        with auditing.client_of(processes.scheduler("--db", url, *forever)) as scheduler:
            for node in ("present", "later"):
                assert set(map(scheduler.record, recording.payloads(spools / node))) == {"OK"}
        export = kvplane("audit", "export", "--db", url, check=True)
        verify = kvplane("audit", "verify", "--json", "--db", url, check=True)
    assert decisions(export.stdout) == (in_format_2(old), in_format_2(new))
    assert json.loads(verify.stdout)["checked"]["decisions"] == len(old + new)
