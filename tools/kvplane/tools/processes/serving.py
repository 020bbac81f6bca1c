"""A node's ports, from listening to the last response after SIGTERM."""

import asyncio
import gc
import logging
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from kvplane.contract import listening
from kvplane.dataplane.api.grpc_api import create_server
from kvplane.dataplane.api.http import create_app
from kvplane.dataplane.api.node import EngineLostError
from kvplane.dataplane.models.source import ModelSource
from kvplane.tools.processes.node import running_node

log = logging.getLogger(__name__)

_LAST_BYTES_S = 5
# Longer than clients and proxies keep an idle connection, or they would reuse a closed one.
_KEEP_ALIVE_S = 75


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the node drains before its ports close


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
        http = listening.bind(args.host, args.port, "--port")
        grpc_server = create_server(node)
        grpc_address = listening.listen(grpc_server, args.host, args.grpc_port, "--grpc-port")
        await grpc_server.start()
        http_address = listening.address(args.host, http.getsockname()[1])
        http_server = _HttpServer(
            uvicorn.Config(
                create_app(node),
                log_config=None,
                access_log=False,
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_LAST_BYTES_S,
            )
        )
        http_task = asyncio.create_task(http_server.serve([http]))
        loading = asyncio.create_task(running.load())
        try:
            if await until_signal(loading):
                engine = loading.result()
                gc.freeze()
                log.info(
                    "Serving %s at http://%s (gRPC: %s)",
                    node.model_name,
                    http_address,
                    grpc_address,
                )
                if await until_signal(engine):
                    raise EngineLostError
                log.info("Finishing the requests in flight. A second signal ends them now")
                await until_signal(asyncio.create_task(node.drain(args.shutdown_timeout)))
        finally:
            loading.cancel()
            await running.stop_engine()
            http_server.should_exit = True
            await asyncio.gather(http_task, grpc_server.stop(_LAST_BYTES_S))
