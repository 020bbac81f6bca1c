"""What every HTTP request passes through. A path is closed to strangers unless it is named here."""

from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from kvplane.common.access import bearer
from kvplane.dataplane.frontend.auth.caller import Caller, identify
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.http.anthropic import errors as anthropic
from kvplane.dataplane.frontend.http.cors import Cors
from kvplane.dataplane.frontend.http.openai.replies import error_object, error_of
from kvplane.dataplane.frontend.http.routes import CALLER, Routes, id_headers, json_response
from kvplane.dataplane.frontend.http.spec import Route
from kvplane.dataplane.frontend.validation import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES

OPEN_PATHS = "/health", "/health/live", "/ping"
_MAIN_ROUTES = (
    "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/models, "
    "and those in /openapi.json"
)
# aiohttp keeps both bodies of a connection's last exchange for as long as that stays open.
_MOST_IDLE_BYTES = 1 << 20
_NO_CORS = Cors()


def create_app(
    engine: EngineClient,
    authenticator: Authenticator,
    cors: Cors = _NO_CORS,
    routes: Sequence[Route] = (),
) -> web.Application:
    """`routes` are served beside those that every front end has."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if (answer := cors.preflight(request)) is not None:
                return answer
            if request.path not in OPEN_PATHS:
                request[CALLER] = _caller(request, authenticator)
            response = await handler(request)
        except ApiError as error:
            response = _error_response(request, error)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            response = _no_such_route(request, error)
        if request.content.total_bytes + (response.content_length or 0) > _MOST_IDLE_BYTES:
            response.force_close()
        return response

    most_bytes = MAX_BODY_BYTES_WITH_IMAGES if engine.settings.image_processor else MAX_BODY_BYTES
    app = web.Application(middlewares=[guard], client_max_size=most_bytes)
    if cors.origins:
        app.on_response_prepare.append(cors.add_headers)
    Routes(engine, routes).add_to(app.router)
    return app


def _caller(request: web.Request, authenticator: Authenticator) -> Caller:
    # Anthropic's clients send the second.
    key = bearer(request.headers.get("authorization", "")) or request.headers.get("x-api-key", "")
    rights = authenticator.http_rights(key, request.get_extra_info("peercert"))
    headers = (
        (name.decode().lower(), value.decode(errors="backslashreplace"))
        for name, value in request.raw_headers
    )
    return identify(rights, headers)


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    body = anthropic.error_of(error) if anthropic.has_route(request.path) else error_of(error)
    response = json_response(body, error.failure.http_status, error.headers)
    if error.request_id:
        response.headers.update(id_headers(request.path, error.request_id))
    if error.failure is Failure.UNAUTHENTICATED:
        response.headers["www-authenticate"] = "Bearer"
    if error.failure is Failure.UNAVAILABLE:
        response.force_close()  # or the retry would come to this node again
    return response


def _no_such_route(request: web.Request, error: web.HTTPException) -> web.Response:
    trimmed = request.path.rstrip("/")
    if trimmed != request.path and trimmed in (
        one.canonical for one in request.app.router.resources()
    ):
        raise web.HTTPTemporaryRedirect(request.rel_url.with_path(trimmed, keep_query=True))
    allowed = error.headers.get("allow")
    cure = f"Use {allowed}." if allowed else f"The routes are {_MAIN_ROUTES}."
    message = f"{error.reason}: {request.method} {request.path}. {cure}"
    kind = "BadRequestError" if allowed else "NotFoundError"
    body = error_object(message, kind, None, error.status)
    if anthropic.has_route(request.path):
        body = anthropic.error_object(message, error.status)
    return json_response(body, error.status, {"allow": allowed} if allowed else None)
