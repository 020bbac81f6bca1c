"""The node's link to scheduler replicas that come, go and misbehave."""

import socket
import time
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.scheduler_client import replicas
from kvplane.dataplane.scheduler_client.decider import InProcess
from kvplane.dataplane.scheduler_client.remote import Remote
from kvplane.dataplane.scheduler_client.replicas import Recorder, Replica, Replicas
from kvplane.v1 import scheduler_pb2
from support.processes import eventually, free_port
from support.schedulers import POLICY, Moody
from support.snapshots import snapshot, waiting

STATE = snapshot(waiting(5), kv_blocks=4)


@pytest.fixture
def own(monkeypatch):
    """Closes what it is given when the test ends."""
    monkeypatch.setattr(replicas, "_LOOKUP_S", 0)
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


def remote_to(found, timeout_s=30, folder=None):
    return Remote(found, timeout_s, InProcess(decide, PolicySettings()), folder)


def two_behind_a_name(own):
    """The two schedulers, in the node's order; the hosts that DNS lists; and the node's view."""
    first = own(Moody("127.0.0.1"))
    by_address = {each.address: each for each in (first, own(Moody("127.0.0.2", first.port)))}
    listed = ["127.0.0.1", "127.0.0.2"]
    found = Replicas(f"schedulers.test:{first.port}", lookup=lambda host: list(listed))
    return [by_address[replica.address] for replica in found.ranked()], listed, found


@pytest.mark.parametrize("fault", ["silent", "greedy", "failing"])
def test_the_node_decides_by_the_last_policy_and_then_returns_to_the_service(own, fault):
    scheduler = own(Moody())
    remote = own(remote_to(Replicas(scheduler.address), timeout_s=1))
    assert remote.wait_until_connected(30)
    scheduler.fault = fault
    plan, fallback, _ = remote(STATE)
    assert (fallback, plan.policy, plan.rows.tokens.tolist()) == (True, POLICY, [5])
    eventually(lambda: not remote(STATE).fallback)


def test_a_scheduler_that_does_not_count_recurrent_state_gives_a_hybrid_no_plans(own, caplog):
    hybrid = snapshot(waiting(5), kv_blocks=9, state_blocks=3)
    scheduler = own(Moody())
    remote = own(remote_to(Replicas(scheduler.address)))
    assert remote.wait_until_connected(30)
    scheduler.edit = lambda plan: setattr(plan, "state_blocks", 3)
    assert not remote(hybrid).fallback
    scheduler.edit = lambda plan: None
    assert remote(hybrid).fallback
    eventually(lambda: "does not count recurrent state. Upgrade it" in caplog.text)


def test_asking_does_not_wait_and_each_answer_goes_to_its_own_snapshot(own):
    scheduler = own(Moody())
    remote = own(remote_to(Replicas(scheduler.address)))
    assert remote.wait_until_connected(30)
    scheduler.thawed.clear()
    _, second, third = (remote.ask(snapshot(waiting(owed), kv_blocks=4)) for owed in (1, 2, 3))
    thawed_ns = time.monotonic_ns()
    scheduler.thawed.set()
    answers = third(), second()
    assert [(a.plan.rows.tokens.tolist(), a.fallback) for a in answers] == [([3], 0), ([2], 0)]
    assert thawed_ns <= answers[1].came_ns <= answers[0].came_ns


def test_a_plan_that_was_asked_of_a_dying_replica_is_made_in_process(own):
    scheduler = own(Moody())
    remote = own(remote_to(Replicas(scheduler.address), timeout_s=3600))
    assert remote.wait_until_connected(30)
    scheduler.fault = "failing"
    pending = [remote.ask(STATE) for _ in range(3)]
    assert pending[0]().fallback
    assert [answer().plan.rows.tokens.tolist() for answer in pending[1:]] == [[5], [5]]


def test_nodes_spread_evenly_and_a_new_replica_moves_only_its_own_share(own):
    listed = [f"127.0.0.{number}" for number in range(1, 5)]
    nodes = [Replicas("schedulers.test:1", lookup=lambda host: list(listed)) for _ in range(2000)]
    before = [node.ranked()[0].address for node in nodes]
    assert all(380 < share < 620 for share in Counter(before).values())  # 6 standard deviations
    listed.append("127.0.0.5")
    after = [node.ranked()[0].address for node in nodes]
    moved = Counter(new for old, new in zip(before, after, strict=True) if old != new)
    assert list(moved) == ["127.0.0.5:1"]
    assert 290 < moved.total() < 510


def test_a_node_follows_dns_and_no_decision_falls_back_on_the_way(own):
    (best, other), listed, found = two_behind_a_name(own)
    listed[:] = [other.host]
    remote = own(remote_to(found))
    assert remote.wait_until_connected(30)

    def decides(scheduler):
        assert not remote(STATE).fallback
        return remote.address == scheduler.address

    assert decides(other)
    listed.append(best.host)
    eventually(lambda: decides(best))
    listed.remove(best.host)
    eventually(lambda: decides(other))


def test_a_node_leaves_a_frozen_replica_returns_to_it_and_leaves_a_dead_one(own):
    (best, other), _, found = two_behind_a_name(own)
    remote = own(remote_to(found, timeout_s=1))
    eventually(lambda: remote.address == best.address)
    best.thawed.clear()
    assert remote(STATE).fallback
    eventually(lambda: remote.address == other.address and not remote(STATE).fallback)
    best.thawed.set()
    eventually(lambda: remote.address == best.address)
    best.close()
    eventually(lambda: remote.address == other.address)


def test_a_replica_that_is_slower_than_the_timeout_is_never_waited_for(own):
    scheduler = own(Moody())
    scheduler.delay_s = 0.3
    remote = own(remote_to(Replicas(scheduler.address), timeout_s=0.05))
    eventually(lambda: "no answer within 0.05 s" in remote.last_fault)
    assert remote.address is None
    assert remote(STATE).fallback


def test_a_replica_that_keeps_costing_time_rests_ever_longer(monkeypatch):
    monkeypatch.setattr(replicas, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    found, replica = Replicas("127.0.0.1:1"), Replica("127.0.0.1:1", "127.0.0.1")
    for costly, rest_s in zip([1, 1, 0, 1, 1, 1, 1], [1, 2, 1, 4, 8, 16, 16], strict=True):
        found.rest(replica, costly=costly)
        assert found.rest_left_s(replica) == rest_s


def test_the_last_addresses_outlive_a_fault_of_dns(own):
    answers = [["127.0.0.1", "::1"]]

    def lookup(host):
        if answers:
            return answers.pop()
        raise socket.gaierror

    found = Replicas("schedulers.test:7", lookup=lookup)
    for _ in range(2):
        assert {replica.address for replica in found.ranked()} == {"127.0.0.1:7", "[::1]:7"}
    with pytest.raises(OSError, match=r"no address is known for other\.test:7"):
        Recorder(Replicas("other.test:7", lookup=lookup)).record(scheduler_pb2.Segment(), 1)


def test_the_audit_goes_to_a_live_replica(own):
    (best, other), _, found = two_behind_a_name(own)
    recorder = own(Recorder(found))
    recorder.record(scheduler_pb2.Segment(payload=b"1"), 30)
    best.close()
    recorder.record(scheduler_pb2.Segment(payload=b"2"), 30)
    assert (best.segments, other.segments) == ([b"1"], [b"2"])


def test_a_node_that_starts_alone_decides_by_the_policy_on_its_disk(own, tmp_path, caplog):
    nowhere, scheduler = f"127.0.0.1:{free_port()}", own(Moody())
    assert own(remote_to(Replicas(scheduler.address), folder=tmp_path)).wait_until_connected(30)
    assert own(remote_to(Replicas(nowhere), folder=tmp_path))(STATE).plan.policy == POLICY

    for damaged in (b"", b"\xff", b"[]", b'{"max_lease_steps": 0}'):
        caplog.clear()
        (tmp_path / "policy.json").write_bytes(damaged)
        assert own(remote_to(Replicas(nowhere), folder=tmp_path)).settings == PolicySettings()
        assert "Ignoring the policy settings" in caplog.text


@pytest.mark.parametrize("fault", ["raises", "unsafe"])
def test_if_the_policy_fails_in_the_node_too_the_default_one_decides(own, caplog, fault):
    def faulty(state, settings):
        plan = decide(state, settings)
        if settings == POLICY:
            assert fault == "unsafe", "a bug in the policy"
            plan.rows.tokens[:] = 99
        return plan

    scheduler = own(Moody())
    remote = own(Remote(Replicas(scheduler.address), 1, InProcess(faulty, PolicySettings())))
    assert remote.wait_until_connected(30)
    scheduler.fault = "failing"
    for _ in range(2):
        plan, fallback, _ = remote(STATE)
        assert (fallback, plan.policy, plan.rows.tokens.tolist()) == (True, PolicySettings(), [5])
    assert remote.settings == POLICY
    assert caplog.text.count("the default policy decides") == 1
