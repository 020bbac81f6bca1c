"""No failure of the control plane or the database costs a client a token."""

from contextlib import closing

import psycopg
import pytest

from support import fleet as fleets
from support.fleet import BODIES, DISTURBANCES, Load, complete
from support.processes import eventually, kvplane

pytestmark = pytest.mark.system


def test_every_request_survives_every_disturbance_and_the_audit_is_whole(tiny_model, tmp_path):
    # Three slots for five clients a node, so that plans defer and evict.
    with fleets.running(tmp_path, tiny_model, "--max-num-seqs", 3) as fleet:
        undisturbed = [complete(fleet.nodes[0], body) for body in range(len(BODIES))]
        assert [len(done.tokens) for done in undisturbed] == [b["max_tokens"] for b in BODIES]
        with closing(Load(fleet, clients=10)) as load:
            for disturbance in DISTURBANCES:
                with disturbance(fleet):
                    load.wait_for(10)
                    for node in fleet.nodes.values():
                        assert node.http.get("/health").status_code == 200
                        assert node.http.get("/health/live").status_code == 200
                assert load.failures == [], disturbance.__name__
                fleet.wait_for_decisions(fallback=False)
        assert load.failures == []
        assert all(done.tokens == undisturbed[done.body].tokens for done in load.completions)

        eventually(lambda: not fleet.unshipped())
        assert [node.stop() for node in fleet.nodes.values()] == [0, 0]
        assert not any("Traceback" in process.log for process in fleet.processes.started)
        verified = kvplane("audit", "verify", "--db", fleet.db)
        assert verified.returncode == 0, verified.stdout + verified.stderr
        with psycopg.connect(fleet.db) as sql:
            recorded = sql.execute("SELECT id, outcome, output_tokens FROM requests").fetchall()
            [[lost, fallbacks, decisions, preemptions]] = sql.execute(
                "SELECT sum(lost_entries), sum(fallback_decisions), sum(decisions),"
                " (SELECT sum(preemptions) FROM requests) FROM segments"
            )
        served = [(done.id, "length", len(done.tokens)) for done in undisturbed + load.completions]
        assert sorted(recorded) == sorted(served)
        assert (lost, preemptions > 0, 0 < fallbacks < decisions) == (0, True, True)
        print(f"{len(served)} requests, {preemptions} evictions, {fallbacks}/{decisions} fallbacks")
