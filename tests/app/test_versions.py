"""A node and a scheduler that are one release apart."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest

from kvplane.contract import wire
from kvplane.contract.plan import Verdict
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.policy import VERSION, decide
from support import needs
from support.processes import events, eventually, free_port, kvplane, story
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
    plan.added["lookahead"] = plan.verdict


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
    lines = map(json.loads, kvplane("audit", "export", "--db", processes.db).stdout.splitlines())
    first = next(line["plan"] for line in lines if "plan" in line)
    assert first.get("lookahead") == ([Verdict.GRANTED] if release is as_a_later_release else None)


@pytest.mark.system
def test_the_release_runs_with_nothing_of_this_tree(released):
    probe = "import kvplane.tools.cli, importlib.util as u; print(u.find_spec('kvplane.app'))"
    environment = {"PYTHONPATH": released.search_path}
    run = subprocess.run([sys.executable, "-Pc", probe], env=environment, capture_output=True)
    assert run.stdout == b"None\n", run.stderr


def contend(node):
    """One request waits for another's slot. Return the id of the one that waited."""
    before = node.metric("kvplane:decisions_total")
    running = node.stream(priority=2)  # a class so patient that `slo` evicts for nobody
    with closing(running), closing(node.stream(priority=2, max_tokens=2)) as queued:
        eventually(lambda: node.metric("vllm:num_requests_waiting") == 1)
        running.close()
        *_, last = events(queued)
    assert last["choices"][0]["finish_reason"] == "length"
    assert node.metric("kvplane:decisions_total") > before
    return last["id"]


@pytest.mark.system
@pytest.mark.parametrize("node_is_released", [True, False], ids=["released node", "new node"])
def test_a_scheduler_is_upgraded_and_rolled_back_under_a_node_of_either_release(
    released, tiny_model, processes, node_is_released
):
    port = free_port()
    flags = ["--scheduler", f"127.0.0.1:{port}", "--fake-step-ms", 1, "--max-num-seqs", 1]
    backup = processes.folder / "backup.db"
    restored = "--db", f"sqlite:///{backup}"
    upgraded = "--db", processes.db

    def start_scheduler(policy, *flags):
        return processes.scheduler("--port", port, "--scheduling-policy", policy, *flags)

    def serve_by(policy):
        node.wait_for(f"decides, by {policy}")
        waited = contend(node)
        eventually(lambda: not processes.unshipped())  # so this scheduler has stored it
        assert node.metric("kvplane:fallback_decisions_total") == 0
        return waited

    with released.installed():
        scheduler = start_scheduler("priority")
    with released.installed() if node_is_released else nullcontext():
        node = processes.node(tiny_model, *flags)
    waited = [serve_by("priority")]
    with (
        closing(sqlite3.connect(processes.db.removeprefix("sqlite:///"))) as original,
        closing(sqlite3.connect(backup)) as copy,
    ):
        original.backup(copy)
    kvplane("db", "upgrade", *upgraded, check=True)
    waited.append(serve_by("priority"))  # the running release writes to the new schema
    assert scheduler.stop() == 0
    scheduler = start_scheduler("slo")
    waited.append(serve_by("slo"))
    assert scheduler.stop() == 0
    findings = json.loads(kvplane("audit", "verify", "--json", *upgraded, check=True).stdout)
    assert (findings["gaps"], findings["checked"]["requests"]) == ([], 2 * len(waited))
    assert findings["checked"]["decisions"] > 2 * len(waited)
    assert {story(processes.db, each)["events"][0]["reason"] for each in waited} == {"no_slot"}

    # A migration cannot be undone, so a rollback takes the backup.
    with released.installed():
        assert "does not know" in kvplane("audit", "verify", *upgraded).stderr
        scheduler = start_scheduler("fcfs", *restored)
        last = serve_by("fcfs")
        assert (node.stop(), scheduler.stop()) == (0, 0)
        explained = kvplane("explain", last, "--json", *restored, check=True)
        old_export = kvplane("audit", "export", *restored, check=True).stdout
    assert json.loads(explained.stdout)["events"][0]["reason"] == "no_slot"
    assert [path.name for path in processes.spool.iterdir()] == ["policy.json"]
    new_export = kvplane("audit", "export", *restored, check=True).stdout
    # Columns that this release has added are the only difference allowed.
    for old, new in zip(old_export.splitlines(), new_export.splitlines(), strict=True):
        assert is_within(json.loads(old), json.loads(new))


def is_within(old, new):
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    return old == new
