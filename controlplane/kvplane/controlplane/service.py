"""The scheduler's gRPC service. No call depends on an earlier one, and no plan on the database."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvplane.common.access import Access, interceptors
from kvplane.common.descriptors import for_clients
from kvplane.common.errors import MalformedError, UserError
from kvplane.common.listening import SERVER_OPTIONS, connection_options, listen
from kvplane.contract import fleet_wire, wire
from kvplane.contract.record.segment import NewerFormatError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.keeper import Keeper
from kvplane.controlplane.audit.store.cells import DamagedError
from kvplane.controlplane.audit.store.database import Database, RowError
from kvplane.controlplane.audit.store.retention import Retention
from kvplane.controlplane.metrics import METRICS_CONNECTIONS, Metrics
from kvplane.controlplane.plugins.installed import PolicyError
from kvplane.controlplane.traced import TracedPolicy
from kvplane.v1 import decision_pb2, placement_pb2, scheduler_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

SERVICE = scheduler_pb2.DESCRIPTOR.services_by_name["Scheduler"].full_name
# A name of its own in the health service. Were a replica unready for its database's sake, nodes
# would lose its plans too.
AUDIT = "kvplane.audit"

# A node or router keeps one call open for its decisions, and makes one at a time for its audit.
MAX_CALLS = 1024
_OPTIONS = (
    *SERVER_OPTIONS,
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # Without pings, a node that vanished would keep its call, and a thread, for hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_OPEN = Access()


class _Scheduler(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self, policy: TracedPolicy, keeper: Keeper, metrics: Metrics) -> None:
        self._policy = policy
        self._keeper = keeper
        self._metrics = metrics

    def Decide(
        self, request_iterator: Iterator[decision_pb2.Snapshot], context: grpc.ServicerContext
    ) -> Iterator[decision_pb2.Plan]:
        with self._metrics.nodes.track_inprogress():
            for message in request_iterator:
                yield self._plan(message, context)

    def Place(
        self, request_iterator: Iterator[placement_pb2.FleetSnapshot], context: grpc.ServicerContext
    ) -> Iterator[placement_pb2.Placement]:
        for message in request_iterator:
            yield self._placement(message, context)

    def Record(
        self, request: scheduler_pb2.Segment, context: grpc.ServicerContext
    ) -> scheduler_pb2.Receipt:
        """After UNAVAILABLE a node waits. After other failures it goes on to its next segment."""
        try:
            is_new = self._keeper.record(request.payload)
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except NewerFormatError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except (RowError, DamagedError) as error:
            context.abort(grpc.StatusCode.INTERNAL, str(error))
        except UserError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Exception:
            context.abort(grpc.StatusCode.INTERNAL, "the scheduler failed on it, and logs why")
        return scheduler_pb2.Receipt(duplicate=not is_new, now_ns=self._keeper.clock.trusted_ns())

    def _plan(
        self, message: decision_pb2.Snapshot, context: grpc.ServicerContext
    ) -> decision_pb2.Plan:
        began = time.perf_counter()
        try:
            wire.require_size(message)
            snapshot = wire.decode_snapshot(message)
            plan = wire.encode_plan(self._policy.decide(snapshot))
            plan.state_blocks = snapshot.footprint.state_blocks
        except MalformedError as error:
            self._metrics.decision_failures.inc()
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Exception as error:
            self._metrics.decision_failures.inc()
            log.exception("The policy failed on step %d of %s", message.step, context.peer())
            why = error if isinstance(error, PolicyError) else "the policy failed on the snapshot"
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(why))
        if len(snapshot):  # an empty one is a node's greeting
            self._metrics.decisions.inc()
            self._metrics.decision_seconds.observe(time.perf_counter() - began)
        return plan

    def _placement(
        self, message: placement_pb2.FleetSnapshot, context: grpc.ServicerContext
    ) -> placement_pb2.Placement:
        began = time.perf_counter()
        try:
            snapshot = fleet_wire.decode_snapshot(message)
            fleet_wire.require_size(snapshot)
            fleet_wire.require_placeable(snapshot)
            placement = fleet_wire.encode_placement(self._policy.place(snapshot, message.asked_ns))
        except MalformedError as error:
            self._metrics.placement_failures.inc()
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Exception:
            self._metrics.placement_failures.inc()
            log.exception("The placement rule failed on a snapshot of %s", context.peer())
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the rule failed on the snapshot")
        if len(snapshot):  # an empty one is a router's greeting
            self._metrics.placements.inc(len(snapshot))
            self._metrics.placement_seconds.observe(time.perf_counter() - began)
        return placement


class SchedulerServer:
    def __init__(
        self,
        host: str,
        port: int,
        settings: PolicySettings,
        database: Database,
        access: Access = _OPEN,
        retention: Retention | None = None,
    ) -> None:
        """Start serving. Port 0 takes a free one. Without a `retention`, nothing is pruned."""
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CALLS),
            options=[*_OPTIONS, *connection_options(for_clients() - METRICS_CONNECTIONS)],
            interceptors=interceptors(access),
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self.address = listen(self._server, host, port, "--port", access.tls)
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.metrics = Metrics(settings)
        self._policy = TracedPolicy(settings)
        self._keeper = Keeper(database, retention, self.metrics, self._note_audit)
        scheduler = _Scheduler(self._policy, self._keeper, self.metrics)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, self._server)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        # Decide streams never end by themselves. The grace is for a commit in progress.
        self._server.stop(grace=0.5).wait()
        self._keeper.close()
        self._policy.close()

    def _note_audit(self, up: bool) -> None:
        status = health_pb2.HealthCheckResponse
        self._health.set(AUDIT, status.SERVING if up else status.NOT_SERVING)
