"""The nodes that `serve --data-parallel-size` runs as child processes, behind its router.

They listen on loopback, share the router's spool, and are started again if they die.
"""

import asyncio
import logging
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from kvplane.app.processes import node
from kvplane.app.processes.preparing import Prepared
from kvplane.app.settings.key_file import node_authenticator
from kvplane.app.settings.security import NodeSecurity
from kvplane.app.settings.serving import ServeSettings
from kvplane.common import logs
from kvplane.common.child import Child
from kvplane.common.errors import UserError
from kvplane.common.words import counted
from kvplane.dataplane.router.discovery import Endpoint
from kvplane.kernels.host import usable_threads

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_SUPERVISE_S = 0.1
_FIRST_REST_S = 1.0
_LONGEST_REST_S = 60.0


class LocalNodes:
    def __init__(
        self, settings: ServeSettings, prepared: Prepared, environments: list[dict[str, str]]
    ) -> None:
        self._nodes = [
            _LocalNode(_of_node(settings, index), prepared, index, environment)
            for index, environment in enumerate(environments)
        ]

    def __enter__(self) -> "LocalNodes":
        for each in self._nodes:
            each.start()
        return self

    def __exit__(self, *_: object) -> None:
        children = [each.child for each in self._nodes]
        for child in children:  # so that they all stop at once
            child.connection.close()
        for child in children:
            child.stop()

    async def watch(self) -> AsyncIterator[set[Endpoint]]:
        """Yield their addresses, once all have loaded. Raise UserError if one cannot."""
        loading = set(self._nodes)
        while True:
            for each in self._nodes:
                fault = each.look()
                if fault and each in loading:
                    raise UserError(fault)
                if fault:
                    each.restart_later(fault)
                if each.address:
                    loading.discard(each)
            if not loading:
                yield {Endpoint(each.address, _LOOPBACK) for each in self._nodes if each.address}
            await asyncio.sleep(_SUPERVISE_S)


class _LocalNode:
    child: Child

    def __init__(
        self, settings: ServeSettings, prepared: Prepared, index: int, environment: dict[str, str]
    ) -> None:
        self.address = ""  # of its gRPC port, while it serves
        self._arguments = settings, prepared, index
        self._name = settings.spool.node_name
        self._environment = os.environ | environment
        self._rest_s = _FIRST_REST_S
        self._resting = False

    def start(self) -> None:
        self._resting = False
        self.child = Child(f"{__name__}:main", *self._arguments, env=self._environment)

    def look(self) -> str | None:
        """Say why it has ended, if it just has."""
        connection = self.child.connection
        if self._resting or not connection.poll():
            return None
        try:
            news = connection.recv()
        except (EOFError, ConnectionError):
            news = UserError(f"The node {self._name} has ended.")
        if isinstance(news, UserError):
            self.address = ""
            return str(news)
        self.address = news
        self._rest_s = _FIRST_REST_S
        return None

    def restart_later(self, fault: str) -> None:
        log.error("%s Starting it again in %g s", fault, self._rest_s)
        self._resting = True
        asyncio.get_running_loop().call_later(self._rest_s, self._restart)
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)

    def _restart(self) -> None:
        self.child.stop(timeout_s=0)
        self.start()


def environments(settings: ServeSettings, devices: Path = Path("/dev")) -> list[dict[str, str]]:
    """For each node, the variables that give it its own GPUs and its share of the cores."""
    nodes = settings.data_parallel_size
    options = settings.model.options
    if options.device.startswith("cuda:"):
        raise UserError(
            f"--device {options.device} names one GPU, and --data-parallel-size is {nodes}. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    threads = {"OMP_NUM_THREADS": str(max(1, usable_threads() // nodes))}
    needs_none = "cpu" in (options.device, options.kernels)
    gpus = [] if needs_none or settings.engine.fake_step_ms is not None else _gpus(devices)
    if not gpus:
        return [threads] * nodes
    each = options.tensor_parallel_size
    if len(gpus) < nodes * each:
        raise UserError(
            f"--data-parallel-size {nodes} with --tensor-parallel-size {each} needs {nodes * each} "
            f"GPUs, but this machine shows {counted(len(gpus), 'GPU')}. Lower either, or check "
            "CUDA_VISIBLE_DEVICES."
        )
    return [
        threads | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
        for index in range(nodes)
    ]


def _gpus(devices: Path) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index, _ in enumerate(devices.glob("nvidia[0-9]*"))]
    return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]


def _of_node(settings: ServeSettings, index: int) -> ServeSettings:
    stem = settings.spool.node_name or f"{socket.gethostname()}:{settings.port or os.getpid()}"
    options = replace(settings.model.options, nodes_on_host=settings.data_parallel_size)
    return replace(
        settings,
        host=_LOOPBACK,
        port=0,
        grpc_port=0,
        shutdown_timeout=0,  # the router has drained by then
        enable_log_requests=False,
        model=replace(settings.model, options=options),
        spool=replace(settings.spool, node_name=f"{stem}-{index}"),
        security=_without_tls(settings.security),
    )


def _without_tls(security: NodeSecurity) -> NodeSecurity:
    """The router's keys open a node too. If it has other guards alone, nothing does."""
    guarded = security.to_tls().mutual or security.trusted_grpc_gateways
    unknown_key = (secrets.token_urlsafe(32),) if guarded else ()
    return NodeSecurity(api_key=security.api_key + unknown_key, api_key_file=security.api_key_file)


def main(parent: Connection, settings: ServeSettings, prepared: Prepared, index: int) -> None:
    """Tell the parent the gRPC port's address, or a UserError."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ[logs.REQUESTS] = "false"  # the router logs them
    logs.configure(f"node {index}")
    try:
        authenticator = node_authenticator(settings.security, prepared.access)
        node.serve(settings, prepared, authenticator, prepared.access, parent)
    except UserError as error:
        with suppress(ConnectionError):
            parent.send(UserError(str(error)))
