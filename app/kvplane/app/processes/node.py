"""The front-end process, from starting the engine to the last response after SIGTERM."""

import asyncio
import gc
import logging
import signal
import socket
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from kvplane.app.processes.api_settings import load_api
from kvplane.app.processes.engine_config import EngineConfig
from kvplane.app.settings.engine import queue_bounds
from kvplane.app.settings.key_file import node_gate
from kvplane.app.settings.security import node_access, port_tls
from kvplane.common.child import Child, as_socket
from kvplane.common.tracing import from_environment
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.frontend.engine_client import EngineClient, EngineLink, EngineLostError
from kvplane.dataplane.frontend.ports import open_ports
from kvplane.dataplane.models.weights.revision import fingerprint
from kvplane.dataplane.models.weights.source import ModelSource

log = logging.getLogger(__name__)

_LAST_STEP_S = 30


def serve(args: Namespace, source: ModelSource, scheduler: str, spool: Path) -> int:
    uvloop.run(_serve(args, source, scheduler, spool))
    return 0


async def _serve(args: Namespace, source: ModelSource, scheduler: str, spool: Path) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async def until_signal(task: asyncio.Task[Any]) -> bool:
        """Wait for a task or a signal. Return whether the task ended first."""
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        return not signalled.done()

    async with running_node(args, source, scheduler, spool) as running:
        node = running.node
        ports = await open_ports(
            node,
            node_gate(args),
            host=args.host,
            http_port=args.port,
            grpc_port=args.grpc_port,
            tls=port_tls(args),
            tls_on_grpc=args.ssl_grpc,
        )
        loading = asyncio.create_task(running.load())
        try:
            if await until_signal(loading):
                engine = loading.result()
                gc.freeze()
                log.info(
                    "Serving %s at %s (gRPC: %s)",
                    node.model_name,
                    ports.http_url,
                    ports.grpc_address,
                )
                if await until_signal(engine):
                    raise EngineLostError
                log.info("Finishing the requests in flight. A second signal ends them now")
                await until_signal(asyncio.create_task(node.drain(args.shutdown_timeout)))
        finally:
            loading.cancel()
            await running.stop_engine()
            await ports.close()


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

    async def stop_engine(self) -> None:
        """Have the engine end what is left and close its spool."""
        if self._relay is not None:
            with suppress(OSError), as_socket(self._child.connection) as link:
                link.shutdown(socket.SHUT_WR)
            await asyncio.wait([self._relay], timeout=_LAST_STEP_S)
        if self._relay is None or not self._relay.done():
            self._child.kill()
        if self._relay is not None:
            await self._relay


@asynccontextmanager
async def running_node(
    args: Namespace, source: ModelSource, scheduler: str, spool_path: Path
) -> AsyncIterator[RunningNode]:
    access = node_access(args)
    given = vars(args) | {
        "folder": str(source.folder),
        "revision": source.revision or fingerprint(source.folder),
        "scheduler": scheduler,
        "access": access,
        "spool": str(spool_path),
        "bounds": queue_bounds(args),
        "options": vars(args),
    }
    child = Child("kvplane.app.processes.engine:main", msgspec.convert(given, EngineConfig))
    shipper = Shipper(spool_path, scheduler, access)
    link = EngineLink(*await asyncio.open_connection(sock=as_socket(child.connection)))
    try:
        tokenizer, name, settings = load_api(args, source.folder, source.tokenizer_folder)
        tracing = from_environment("kvplane-node")
        client = EngineClient(
            link=link,
            tokenizer=tokenizer,
            model_name=name,
            settings=settings,
            stall_timeout_s=getattr(args, "stall_timeout", float("inf")),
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
