"""The node's gRPC port: its two services, with standard health and reflection."""

import asyncio
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc import inference
from kvplane.dataplane.frontend.grpc.calls import Context
from kvplane.dataplane.frontend.grpc.vllm_engine import service as vllm_engine

_SERVICES = inference.SERVICE, vllm_engine.SERVICE
_HEALTH_POLL_S = 0.2


def add_services(server: grpc.aio.Server, node: EngineClient) -> None:
    inference.add_service(server, node)
    vllm_engine.add_service(server, node)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(node), server)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)


class _Health(health_pb2_grpc.HealthServicer):
    """Answers from the node's present state, as /health does."""

    def __init__(self, node: EngineClient) -> None:
        self._node = node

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
            if (status := self._status(request.service)) != sent:
                yield (sent := status)
            await asyncio.sleep(_HEALTH_POLL_S)

    def _status(self, service: str) -> health_pb2.HealthCheckResponse:
        answer = health_pb2.HealthCheckResponse
        if service not in ("", *_SERVICES):
            return answer(status=answer.SERVICE_UNKNOWN)
        return answer(status=answer.NOT_SERVING if self._node.trouble else answer.SERVING)
