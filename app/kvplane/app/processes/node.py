"""The front-end process, from starting the engine to the last response after SIGTERM."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection

import uvloop

from kvplane.app.processes.api_settings import api_settings_for, chat_template
from kvplane.app.processes.front_end import Signals, serve_until_stopped
from kvplane.app.processes.preparing import Prepared
from kvplane.app.settings.api import ApiOptions
from kvplane.app.settings.serving import EngineProcessSettings, NodeSettings, ServerSettings
from kvplane.common.access import Access
from kvplane.common.child import Child, as_socket
from kvplane.common.tracing import from_environment
from kvplane.contract.fleet import Role
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.frontend.auth.credentials import Authenticator
from kvplane.dataplane.frontend.engine_client import EngineClient, EngineLink, EngineLostError
from kvplane.dataplane.frontend.identity import identity_of
from kvplane.dataplane.frontend.routers.service import Hosting
from kvplane.dataplane.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LAST_STEP_S = 30


def serve(
    settings: ServerSettings,
    prepared: Prepared,
    authenticator: Authenticator,
    to_peers: Access,
    parent: Connection | None = None,
) -> None:
    uvloop.run(_serve(settings, prepared, authenticator, to_peers, parent))


async def _serve(
    settings: ServerSettings,
    prepared: Prepared,
    authenticator: Authenticator,
    to_peers: Access,
    parent: Connection | None,
) -> None:
    signals = Signals(parent)
    async with running_node(settings, prepared, settings.api, settings.stall_timeout) as running:
        node = running.node
        hosting = Hosting(
            identity=identity_of(prepared.model_folder, node.tokenizer, prepared.revision),
            engine_is_frozen=running.engine_is_frozen,
            to_peers=to_peers,
            role=Role[settings.role.upper()] if isinstance(settings, NodeSettings) else Role.BOTH,
        )
        await serve_until_stopped(settings, node, running, authenticator, signals, hosting)


class RunningNode:
    def __init__(self, node: EngineClient, child: Child) -> None:
        self.node = node
        self._child = child
        self._relay: asyncio.Task[None] | None = None

    async def load(self) -> asyncio.Task[None]:
        """Wait for the model. Return a task that ends if the engine does."""
        try:
            await self.node.load()
        except EngineLostError:
            self._child.stop()  # let it exit with its own status, which the log then gives
            raise
        self._relay = asyncio.create_task(self.node.relay())
        return self._relay

    def engine_is_frozen(self) -> bool:
        return self._child.is_frozen()

    async def stop_engine(self) -> None:
        """Have the engine end what is left and close its spool."""
        if self._relay is not None:
            self.node.hang_up()
            await asyncio.wait([self._relay], timeout=_LAST_STEP_S)
        if self._relay is None or not self._relay.done():
            self._child.kill()
        if self._relay is not None:
            await self._relay


@asynccontextmanager
async def running_node(
    settings: EngineProcessSettings, prepared: Prepared, api: ApiOptions, stall_timeout_s: float
) -> AsyncIterator[RunningNode]:
    child = Child("kvplane.app.processes.engine:main", settings, prepared)
    shipper = Shipper(prepared.spool, prepared.scheduler, prepared.access)
    link = EngineLink(*await asyncio.open_connection(sock=as_socket(child.connection)))
    try:
        name = (api.served_model_name or [settings.model.name])[0]
        of_model = api_settings_for(api, prepared.model_folder, settings.model.options.images)
        api_settings = replace(of_model, queue=settings.queue)
        tokenizer = Tokenizer(prepared.tokenizer_folder, chat_template(api))
        tracing = from_environment("kvplane-node")
        client = EngineClient(
            link=link,
            tokenizer=tokenizer,
            model_name=name,
            settings=api_settings,
            stall_timeout_s=stall_timeout_s,
            tracing=tracing,
        )
        client.metrics.watch_audit(shipper)
        running = RunningNode(client, child)
        with closing(tracing) if tracing else nullcontext():
            try:
                yield running
            finally:
                await running.stop_engine()
    except EngineLostError:
        status = child.process.wait()
        hint = " The system may have run out of memory: lower --kv-blocks." if status == -9 else ""
        log.error("The engine process ended with status %d.%s", status, hint)
        raise SystemExit(1) from None
    finally:
        link.writer.close()
        child.kill()
        await asyncio.to_thread(shipper.close)
