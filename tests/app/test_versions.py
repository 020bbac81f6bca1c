"""A node and a scheduler that are one release apart."""

import json
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest

from kvplane.contract import wire
from kvplane.contract.plan import Verdict
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.policy import VERSION, decide
from support import needs
from support.processes import events, eventually, kvplane, story
from support.released import Release
from support.schedulers import POLICY, Moody
from support.snapshots import decoding, snapshot, waiting

PROTO = needs.REPOSITORY / "proto"
UNKNOWN_FIELD = b"\xa2\x06\x03new"  # number 100


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("released"))


def breaking_changes(folder, released, cache):
    command = [needs.program("buf"), "breaking", folder, "--against", released.proto]
    run = subprocess.run(command, capture_output=True, text=True, env={"BUF_CACHE_DIR": cache})
    assert run.returncode == (100 if run.stdout else 0), run.stderr
    return run.stdout


@pytest.mark.system
def test_the_protos_break_nothing_that_was_released(released, tmp_path):
    assert breaking_changes(PROTO, released, tmp_path / "cache") == ""

    copy = shutil.copytree(PROTO, tmp_path / "proto")
    edited = copy / "kvplane/v1/decision.proto"
    edited.write_text(edited.read_text().replace("bytes leaf = 8;", "bytes leaf = 99;"))
    assert '"leaf"' in breaking_changes(copy, released, tmp_path / "cache")


def test_a_scheduler_ignores_a_later_nodes_fields_and_fills_in_an_earlier_nodes_columns():
    state = snapshot(decoding(5), waiting(9), kv_blocks=8)
    message = wire.encode_snapshot(state)
    for part in (message, message.limits, message.requests, message.cost):
        part.MergeFromString(UNKNOWN_FIELD)
    for column in ("swapped", "served", "first_token_ns"):
        message.requests.ClearField(column)
    plan = decide(wire.decode_snapshot(message), POLICY)
    assert np.array_equal(plan.rows, decide(state, POLICY).rows)


def as_an_earlier_release(plan):
    for column in ("swap", "outlook", "rank"):
        plan.ClearField(column)
    plan.policy.ClearField("aging_ns")


def as_a_later_release(plan):
    plan.policy.scheduling_policy, plan.policy.version = "lottery", VERSION + 1
    for part in (plan, plan.policy):
        part.MergeFromString(UNKNOWN_FIELD)
    deferred = np.frombuffer(plan.verdict, "<i8") == Verdict.DEFERRED
    plan.reason = plan.outlook = (deferred * 77).astype("<i8").tobytes()


@pytest.mark.system
@pytest.mark.parametrize(
    ("release", "policy", "reason"),
    [(as_an_earlier_release, "fcfs", "no_slot"), (as_a_later_release, "priority", "code_77")],
)
def test_a_node_follows_and_records_the_plans_of_another_release(
    tiny_model, processes, release, policy, reason
):
    with closing(Moody()) as scheduler:
        scheduler.edit = release
        flags = ["--scheduler", scheduler.address, "--fake-step-ms", 1, "--max-num-seqs", 1]
        node = processes.node(tiny_model, *flags)
        with closing(node.stream()) as running, closing(node.stream(max_tokens=2)) as queued:
            eventually(lambda: node.metric("kvplane:decisions_total") >= 2)
            running.close()
            *_, last = events(queued)
        assert last["choices"][0]["finish_reason"] == "length"
        assert node.metric("kvplane:fallback_decisions_total") == 0
        eventually(lambda: not processes.unshipped())
    assert node.complete().status_code == 200  # in process, by a policy that it knows
    kept = json.loads((processes.spool / "policy.json").read_text())
    assert (kept["scheduling_policy"], kept["long_prefill_token_threshold"]) == (policy, 3)
    assert "Traceback" not in node.log

    with closing(Database(processes.db, create=True)) as database:
        database.upgrade()
        for payload in scheduler.segments:
            store(database, payload)
    assert story(processes.db, last["id"])["events"][0]["reason"] == reason
    told = kvplane("explain", last["id"], "--db", processes.db)
    assert told.returncode == 0, told.stderr
