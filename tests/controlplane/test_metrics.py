"""A scheduler's own metrics, from the real command."""

import pytest

from support import auditing, recording
from support.processes import eventually, kvplane

pytestmark = pytest.mark.system


def test_each_scheduler_of_a_host_tells_its_policy_and_its_work(processes, tmp_path):
    other = processes.scheduler()
    process = processes.scheduler(
        "--scheduling-policy", "slo", "--fair-shares", "--audit-retention", "1s"
    )
    port = process.wait_for(r"metrics are at http://127\.0\.0\.1:(\d+)/metrics")[1]
    recording.eviction(tmp_path / "spool").write("seal")
    payloads = recording.payloads(tmp_path / "spool")
    with auditing.client_of(process) as scheduler, auditing.client_of(other) as usual:
        assert scheduler.metric("policy_info", policy="slo", fair_shares="true") == 1
        assert usual.metric("policy_info", policy="priority", fair_shares="false") == 1
        assert scheduler.metric("last_commit_timestamp_seconds") == 0

        assert scheduler.plans()
        assert scheduler.metric("decisions_total") == 1
        assert scheduler.metric("decision_seconds_count") == 1
        assert scheduler.metric("nodes") == 0

        for payload in (*payloads, payloads[0], b"junk"):
            scheduler.record(payload)
        counts = {"committed": 4, "duplicate": 1, "refused": 1, "failed": 0}
        assert {r: scheduler.metric("segments_total", result=r) for r in counts} == counts
        assert scheduler.metric("last_commit_timestamp_seconds") > 0
        assert scheduler.metric("audit_up") == 1
        eventually(lambda: scheduler.metric("pruned_rows_total", table="segments") == 4)
    assert "Refusing a segment" in process.log

    taken = kvplane("scheduler", "--port", 0, "--metrics-port", port, "--db", processes.db)
    assert (taken.returncode, "another --metrics-port" in taken.stderr) == (2, True)
    assert process.stop() == 0
