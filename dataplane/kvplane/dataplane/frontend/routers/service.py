"""The gRPC service through which routers use this node."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import grpc
from msgspec.structs import replace

from kvplane.common.access import Access
from kvplane.contract.fleet import Role
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.grpc.calls import Context, write
from kvplane.dataplane.frontend.moves.engine_kv import EngineKv
from kvplane.dataplane.frontend.moves.peers import EXPORT, Exporter, GrpcTransport
from kvplane.dataplane.frontend.routers.sessions import Session, Sessions
from kvplane.dataplane.protocol.router_link import (
    ROUTER_TIMEOUT_S,
    SERVICE,
    Hello,
    Identity,
    Inbox,
    LinkError,
    ToNode,
    Welcome,
    to_node,
)

log = logging.getLogger(__name__)


class Hosting(NamedTuple):
    """What a node needs to serve routers."""

    identity: Identity
    engine_is_frozen: Callable[[], bool]  # so that its requests need not wait for --stall-timeout
    to_peers: Access = Access()
    role: Role = Role.BOTH


def add_service(
    server: grpc.aio.Server,
    engine: EngineClient,
    authenticator: Authenticator,
    hosting: Hosting,
) -> None:
    """Call this before the model loads."""
    kv = EngineKv(engine)
    exporter = Exporter(engine, kv, hosting.to_peers)
    sessions = Sessions(engine, kv, GrpcTransport(engine, hosting.to_peers))
    engine.observers += sessions, kv
    run = secrets.token_hex(8)

    def require_no_stall() -> None:
        if hosting.engine_is_frozen():
            raise ApiError(Failure.UNAVAILABLE, "The engine's process has been stopped.")
        if engine.stall:
            raise ApiError(Failure.UNAVAILABLE, "The engine has reached --stall-timeout.")

    def welcome() -> Welcome:
        require_no_stall()
        ready = engine.require_open().ready
        identity = replace(hosting.identity, revision=ready.revision)
        return Welcome(
            run=run,
            model=engine.model_name,
            identity=identity,
            ready=ready,
            secret=exporter.secret,
            role=hosting.role,
        )

    async def link(pieces: AsyncIterator[bytes], context: Context) -> None:
        try:
            authenticator.require_member(context)
            await _Link(sessions, context, require_no_stall).serve(pieces, welcome)
        except ApiError as error:
            await context.abort(error.failure.grpc_status, str(error))
        except LinkError as error:
            log.warning("Dropped the link of the router at %s: %s", context.peer(), error)
            await context.abort(grpc.StatusCode.ABORTED, str(error))

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Link": grpc.stream_stream_rpc_method_handler(link),
        EXPORT: grpc.unary_stream_rpc_method_handler(exporter.export),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])


class _Link:
    def __init__(
        self, sessions: Sessions, context: Context, require_no_stall: Callable[[], None]
    ) -> None:
        self._require_no_stall = require_no_stall
        self._sessions = sessions
        self._context = context
        self._silent_s = 0.0

    async def serve(self, pieces: AsyncIterator[bytes], welcome: Callable[[], Welcome]) -> None:
        """Until either end stops. Raise LinkError or ApiError if that is by a fault."""
        messages = self._read(pieces)
        hello = await anext(messages, None)
        if not isinstance(hello, Hello):
            raise LinkError("the first message is not a hello")
        # Or a status that cuts the first write short would send them again, and be lost.
        await self._context.send_initial_metadata(())
        session = self._sessions.open(hello.link, welcome())
        jobs = self._obey(session, messages), self._beat(session), self._write(session)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._sessions.close(session)
            for task in tasks:
                task.cancel()

    async def _read(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[ToNode]:
        inbox = Inbox(to_node)
        async for piece in pieces:
            self._silent_s = 0.0
            for message in inbox.take(piece):
                yield message

    async def _write(self, session: Session) -> None:
        async for piece in session.outbox.pieces():
            await write(self._context, piece)

    async def _obey(self, session: Session, messages: AsyncIterator[ToNode]) -> None:
        async for message in messages:
            self._sessions.obey(session, message)

    async def _beat(self, session: Session) -> None:
        """Silence is counted in pauses, so that this node's own freeze is not the router's."""
        while self._silent_s < ROUTER_TIMEOUT_S:
            pause_s = session.pace.on_change_s
            await asyncio.sleep(pause_s)
            self._silent_s += pause_s
            self._require_no_stall()
            self._sessions.beat(session)
        raise LinkError(f"the router has been silent for {ROUTER_TIMEOUT_S:g} s")
