"""The KV that this node fetches for one router, ahead of the requests that the router will move."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from kvplane.dataplane.frontend.moves.engine_kv import EngineKv
from kvplane.dataplane.protocol.kv_transfer import Piece, TransferError
from kvplane.dataplane.protocol.router_link import Fetch, Fetched


class Transport(Protocol):
    def pieces(self, fetch: Fetch) -> AsyncGenerator[Piece]:
        """Only from a source that has proved itself. Raise TransferError for any fault."""


class Fetches:
    def __init__(self, kv: EngineKv, transport: Transport, tell: Callable[[Fetched], None]) -> None:
        self._kv = kv
        self._transport = transport
        self._tell = tell
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by move

    def begin(self, fetch: Fetch) -> None:
        self.cancel(fetch.move)
        self._tasks[fetch.move] = asyncio.create_task(self._fetch(fetch))

    def cancel(self, move: int) -> None:
        if task := self._tasks.pop(move, None):
            task.cancel()

    def close(self) -> None:
        for move in list(self._tasks):
            self.cancel(move)

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            with self._kv.expecting(fetch.id) as transfer:
                self._tell(await self._copy(fetch, transfer))
                # A cancellation is lost if it meets the end of a read.
                if self._tasks.get(fetch.move) is asyncio.current_task():
                    await asyncio.Future()  # until the move ends, or the router's link does
        except TransferError as error:
            self._tell(Fetched(fetch.move, fault=str(error)))
        self._tasks.pop(fetch.move, None)

    async def _copy(self, fetch: Fetch, transfer: int) -> Fetched:
        size = 0
        async with aclosing(self._transport.pieces(fetch)) as pieces:
            async for piece in pieces:
                await self._kv.write(transfer, fetch.id, piece)
                size += sum(map(len, piece.shards))
                if piece.seal:
                    return Fetched(fetch.move, tokens=piece.seal.tokens, kv_bytes=size)
        raise TransferError("the source has stopped before the last piece")
