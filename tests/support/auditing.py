"""A scheduler as a node and an operator see its audit: `Record`, health and metrics."""

from contextlib import closing, contextmanager

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from kvplane.contract import wire
from kvplane.contract.record import segment
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.service import SchedulerServer
from kvplane.dataplane.audit import spool
from kvplane.dataplane.scheduler_client.replicas import scheduler_channel
from kvplane.v1 import scheduler_pb2, scheduler_pb2_grpc
from support.snapshots import snapshot, waiting


class Client:
    def __init__(self, address, samples):
        self.address = address
        self.samples = samples
        self._channel = scheduler_channel(address)
        self._stub = scheduler_pb2_grpc.SchedulerStub(self._channel)

    def close(self):
        self._channel.close()

    def record(self, payload):
        """The name of the call's status."""
        try:
            self.receipt = self._stub.Record(scheduler_pb2.Segment(payload=payload), 60)
        except grpc.RpcError as error:
            self.complaint = error.details()
            return error.code().name
        return "OK"

    def plans(self):
        [plan] = self._stub.Decide(iter([wire.encode_snapshot(snapshot(waiting(3), kv_blocks=4))]))
        return wire.decode_plan(plan).rows.tokens.tolist() == [3]

    def serves(self, service):
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(self._channel).Check(request)
        return answer.status == answer.SERVING

    def metric(self, name, **labels):
        named = [s for s in self.samples() if s.name == f"kvplane:scheduler_{name}"]
        [value] = [s.value for s in named if labels.items() <= s.labels.items()]
        return value


def client_of(process):
    def samples():
        url = process.wait_for(r"metrics are at (\S+)")[1]
        families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
        return [sample for family in families for sample in family.samples]

    return closing(Client(process.address, samples))


@contextmanager
def scheduler(db_url, wait_s=None, **options):
    """In this process."""
    with closing(Database(db_url, create=True, wait_s=wait_s)) as database:
        database.upgrade()
        server = SchedulerServer("127.0.0.1", 0, PolicySettings(), database, **options)

        def samples():
            return [s for family in server.metrics.registry.collect() for s in family.samples]

        try:
            with closing(Client(server.address, samples)) as client:
                yield client
        finally:
            server.stop()


def rewrite(folder, change):
    """Let `change` edit each segment of the spool's one epoch, and chain them again."""
    previous_hash = b""
    for path in spool.segments(folder):
        read = segment.Segment.from_payload(segment.compress(path.read_bytes()))
        change(read)
        read.header.previous_hash = previous_hash
        path.write_bytes(b"".join(map(segment.frame, [read.header, *read.entries])))
        previous_hash = segment.Segment.from_payload(segment.compress(path.read_bytes())).hash
