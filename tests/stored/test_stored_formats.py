"""What a release has stored must open whole in every later one. Never rewrite these files."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from kvplane.contract import checker
from kvplane.contract.segment import Segment
from kvplane.controlplane.audit import tables
from kvplane.controlplane.audit.database import Database
from kvplane.controlplane.audit.store import store
from kvplane.controlplane.audit.story import stories
from support import recording

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("stored_as", ["database", "spool"])
def test_format_1_opens_whole(stored_as, tmp_path):
    if stored_as == "database":
        shutil.copy(FORMAT_1 / "audit.db", tmp_path)
    with closing(Database(f"sqlite:///{tmp_path}/audit.db", create=True)) as database:
        database.upgrade()
        for payload in recording.payloads(FORMAT_1 / "spool") if stored_as == "spool" else ():
            assert store(database, payload)
        [victim], [refused] = stories(database, "mine"), stories(database, "huge")
        with database.transaction() as connection:
            payloads = connection.scalars(sa.select(tables.segments.c.payload)).all()

    counts = [victim[name] for name in ("id", "tenant", "outcome", "output_tokens", "swaps")]
    assert counts == ["background", "acme", "length", 6, 1]
    eviction = victim["events"][1]
    assert (eviction["step"], eviction["beneficiary"], eviction["kv"]) == (4, "urgent", "swapped")
    assert refused["outcome"] == "refused"
    decisions = [each for payload in payloads for each in Segment.from_payload(payload).decisions()]
    assert [checker.faults(*decision) for decision in decisions] == [[]] * 6
    assert decisions[0][1].policy.weight_of("acme") == 2
