"""The routes that an orchestrator and a scraper call."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure


def router(engine: EngineClient) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        if trouble := engine.trouble:
            raise ApiError(Failure.UNAVAILABLE, trouble)
        return Response()

    @routes.get("/health/live")
    async def live() -> Response:
        """A node that loads, drains or has lost its schedulers gains nothing from a restart."""
        if stall := engine.stall:
            raise ApiError(Failure.UNAVAILABLE, stall)
        return Response()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes
