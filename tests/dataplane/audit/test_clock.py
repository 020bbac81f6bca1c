"""A node with a wrong clock dates its audit by its scheduler's."""

import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from kvplane.contract.record.segment import Segment
from kvplane.controlplane.audit.store.projection import utc
from kvplane.dataplane.audit import clock, spool
from kvplane.dataplane.audit.shipper import Shipper
from support import auditing, recording
from support.processes import eventually

YEAR_NS = 365 * 86400 * 10**9


@pytest.mark.parametrize("error_ns", [YEAR_NS, -YEAR_NS])
def test_from_its_first_commit_on_a_node_has_the_right_time(
    tmp_path, monkeypatch, caplog, error_ns
):
    def write():
        writer.note_delivery("nobody", 1)
        writer.close_segment()

    folder = tmp_path / "spool"
    wrong = SimpleNamespace(**vars(time) | {"time_ns": lambda: time.time_ns() + error_ns})
    for module in (spool, clock):
        monkeypatch.setattr(module, "time", wrong)
    writer = recording.writer(folder)
    with auditing.scheduler(f"sqlite:///{tmp_path}/audit.db") as scheduler:
        with closing(Shipper(folder, scheduler.address)):
            eventually(lambda: write() or "This node's clock is 3153" in caplog.text)
        write()
        header = Segment.from_payload(recording.payloads(folder)[0]).header
        assert abs(utc(header, header.opened_ns) - datetime.now(UTC)) < timedelta(hours=1)

    error_ns = 0
    clock.follow(folder, time.time_ns())
    assert clock.told_offset_ns(folder) is None
