"""The scheduler's gRPC service. It holds settings and a database handle, and no other state."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvplane.common.access import Access, interceptors
from kvplane.common.errors import MalformedError, UserError
from kvplane.common.listening import SERVER_OPTIONS, listen
from kvplane.contract import wire
from kvplane.contract.record.segment import NewerFormatError
from kvplane.contract.settings import PolicySettings
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.controlplane.traced import TracedPolicy
from kvplane.v1 import decision_pb2, scheduler_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

SERVICE = scheduler_pb2.DESCRIPTOR.services_by_name["Scheduler"].full_name

# A node keeps one call open for its plans and makes one at a time for its audit.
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
    def __init__(self, policy: TracedPolicy, database: Database) -> None:
        self._policy = policy
        self._database = database
        self._schema_checked = False

    def Decide(
        self, request_iterator: Iterator[decision_pb2.Snapshot], context: grpc.ServicerContext
    ) -> Iterator[decision_pb2.Plan]:
        for message in request_iterator:
            try:
                wire.require_size(message)
                plan = self._policy.decide(wire.decode_snapshot(message))
            except MalformedError as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except Exception:
                log.exception("The policy failed on step %d of %s", message.step, context.peer())
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the policy failed on the snapshot")
            yield wire.encode_plan(plan)

    def Record(
        self, request: scheduler_pb2.Segment, context: grpc.ServicerContext
    ) -> scheduler_pb2.Receipt:
        try:
            if not self._schema_checked:  # the database may have been away at start-up
                self._database.require_current()
                self._schema_checked = True
            return scheduler_pb2.Receipt(duplicate=not store(self._database, request.payload))
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except NewerFormatError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except UserError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


class SchedulerServer:
    def __init__(
        self,
        host: str,
        port: int,
        settings: PolicySettings,
        database: Database,
        access: Access = _OPEN,
    ) -> None:
        """Start serving. Port 0 takes a free one."""
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CALLS),
            options=_OPTIONS,
            interceptors=interceptors(access),
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._policy = TracedPolicy(settings)
        scheduler = _Scheduler(self._policy, database)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(scheduler, self._server)
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        self.address = listen(self._server, host, port, "--port", access.tls)
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        # Decide streams never end by themselves. The grace is for a commit in progress.
        self._server.stop(grace=0.5).wait()
        self._policy.close()
