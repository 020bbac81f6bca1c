"""The node's gRPC port: its services, with standard health and reflection."""

import asyncio
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvplane.common.descriptors import Room
from kvplane.common.listening import SCARCE, SERVER_OPTIONS, connection_options
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc import inference
from kvplane.dataplane.frontend.grpc.calls import Context
from kvplane.dataplane.frontend.grpc.connection_limit import ConnectionLimit
from kvplane.dataplane.frontend.grpc.guard import Guard
from kvplane.dataplane.frontend.grpc.vllm_engine import service as vllm_engine
from kvplane.dataplane.frontend.routers import service as routers
from kvplane.dataplane.frontend.routers.service import Hosting
from kvplane.dataplane.frontend.validation import MAX_BODY_BYTES, MAX_GRPC_BYTES_WITH_IMAGES

_SERVICES = inference.SERVICE, vllm_engine.SERVICE
_HEALTH_POLL_S = 0.2
_UNREAD_CALLS = 1 << 14

GRPC_OPTIONS = (
    *SERVER_OPTIONS,
    # gRPC cancels calls that a busy node has yet to read, beyond 1,000 or after 30 s. They should
    # reach the queue, which sheds by class and says when to try again.
    ("grpc.server.max_pending_requests", _UNREAD_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _UNREAD_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)


def create_server(
    engine: EngineClient, authenticator: Authenticator, room: Room, hosting: Hosting | None
) -> grpc.aio.Server:
    interceptors: list[grpc.aio.ServerInterceptor] = []
    if not authenticator.is_open:
        interceptors.append(Guard(authenticator))
    if room.connections < SCARCE:
        interceptors.append(ConnectionLimit(room))
    most_bytes = MAX_GRPC_BYTES_WITH_IMAGES if engine.settings.image_processor else MAX_BODY_BYTES
    options = [
        *GRPC_OPTIONS,
        ("grpc.max_receive_message_length", most_bytes),
        *connection_options(room.connections),
    ]
    server = grpc.aio.server(options=options, interceptors=interceptors)
    inference.add_service(server, engine, authenticator)
    vllm_engine.add_service(server, engine, authenticator)
    if hosting:
        routers.add_service(server, engine, authenticator, hosting)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(engine), server)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


class _Health(health_pb2_grpc.HealthServicer):
    """Answers from the node's present state, as /health does."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    async def Check(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> health_pb2.HealthCheckResponse:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"Ask for '' or one of {_SERVICES}.")
        return response

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> AsyncIterator[health_pb2.HealthCheckResponse]:
        sent = None
        while True:
            status = self._status(request.service)
            if status != sent:
                yield status
                sent = status
            await asyncio.sleep(_HEALTH_POLL_S)

    def _status(self, service: str) -> health_pb2.HealthCheckResponse:
        answer = health_pb2.HealthCheckResponse
        if service not in ("", *_SERVICES):
            return answer(status=answer.SERVICE_UNKNOWN)
        return answer(status=answer.NOT_SERVING if self._engine.trouble else answer.SERVING)
