from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvplane.contract import wire
from kvplane.contract.record import segment
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.service import SchedulerServer
from kvplane.dataplane.scheduler_client.replicas import scheduler_channel
from kvplane.v1 import decision_pb2, record_pb2, scheduler_pb2, scheduler_pb2_grpc
from support.snapshots import snapshot, waiting


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('service')}/audit.db"
    with closing(Database(url, create=True)) as database:
        database.upgrade()
        server = SchedulerServer("127.0.0.1", 0, PolicySettings("fcfs"), database)
        with scheduler_channel(server.address) as opened:
            yield opened
        server.stop()


def test_health_and_reflection_are_standard(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "kvplane.v1.Scheduler"):
        answer = health.Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert "kvplane.v1.Scheduler" in reflected.get_services()
    [service] = reflected.FindFileContainingSymbol("kvplane.v1.Scheduler").service
    assert [method.name for method in service.method] == ["Decide", "Place", "Record"]


def test_a_plan_counts_recurrent_state_and_says_so(channel):
    state = snapshot(waiting(3), waiting(3), kv_blocks=11, state_blocks=5)
    [plan] = scheduler_pb2_grpc.SchedulerStub(channel).Decide(iter([wire.encode_snapshot(state)]))
    assert (wire.decode_plan(plan).rows.tokens.tolist(), plan.state_blocks) == ([3, 0], 5)


def test_a_malformed_snapshot_ends_only_its_own_stream(channel):
    stub = scheduler_pb2_grpc.SchedulerStub(channel)
    with pytest.raises(grpc.RpcError) as refusal:
        list(stub.Decide(iter([decision_pb2.Snapshot()])))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    states = [snapshot(waiting(size), kv_blocks=4) for size in (3, 7)]
    plans = [*map(wire.decode_plan, stub.Decide(map(wire.encode_snapshot, states)))]
    assert [plan.rows.tokens.tolist() for plan in plans] == [[3], [7]]
    assert plans[0].policy == PolicySettings("fcfs")


@pytest.mark.parametrize(
    ("payload", "code"),
    [
        (b"not zstd", grpc.StatusCode.INVALID_ARGUMENT),
        (segment.compress(b"not frames"), grpc.StatusCode.INVALID_ARGUMENT),
        (
            segment.compress(segment.frame(record_pb2.Header(format=99))),
            grpc.StatusCode.FAILED_PRECONDITION,
        ),
    ],
)
def test_a_segment_that_cannot_be_read_is_refused(channel, payload, code):
    with pytest.raises(grpc.RpcError) as refusal:
        scheduler_pb2_grpc.SchedulerStub(channel).Record(scheduler_pb2.Segment(payload=payload))
    assert refusal.value.code() == code
