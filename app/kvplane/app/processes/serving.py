"""A node's ports, from listening to the last response after SIGTERM."""

import asyncio
import gc
import logging
import signal
from argparse import Namespace
from pathlib import Path
from typing import Any

import uvloop

from kvplane.app.processes.node import running_node
from kvplane.app.processes.ports import open_ports
from kvplane.dataplane.frontend.engine_client import EngineLostError
from kvplane.dataplane.models.weights.source import ModelSource

log = logging.getLogger(__name__)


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
        ports = await open_ports(node, args)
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
