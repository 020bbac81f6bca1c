"""The engine's KV as the front end reaches it: in pieces, and only so many between two steps."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from itertools import count

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.streams import Observer
from kvplane.dataplane.protocol.kv_transfer import (
    Copied,
    DropKv,
    Piece,
    ReadKv,
    TransferError,
    WriteKv,
)

_AT_ONCE = 8  # each way


class EngineKv(Observer):
    """Its methods raise TransferError."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._numbers = count(1)
        self._answers: dict[int, asyncio.Future[Copied]] = {}  # by transfer
        self._reading = asyncio.Semaphore(_AT_ONCE)
        self._writing = asyncio.Semaphore(_AT_ONCE)

    async def read(self, request_id: str) -> AsyncGenerator[Piece]:
        """A few requests go at full speed and the others wait, so that some soon finish."""
        transfer = next(self._numbers)
        first_place = 0
        async with self._reading:
            while True:
                piece = (await self._ask(ReadKv(transfer, request_id, first_place))).piece
                assert piece is not None
                yield piece
                if piece.seal:
                    return
                first_place = piece.places[-1] + 1

    @contextmanager
    def expecting(self, request_id: str) -> Iterator[int]:
        """Yield a transfer to `write` with. What its request has not come for is then given up."""
        transfer = next(self._numbers)
        try:
            yield transfer
        finally:
            self._engine.command(DropKv(transfer, request_id))

    async def write(self, transfer: int, request_id: str, piece: Piece) -> None:
        async with self._writing:
            await self._ask(WriteKv(transfer, request_id, piece))

    def note_copied(self, copied: Copied) -> None:
        answer = self._answers.get(copied.transfer)
        if answer and not answer.done():
            answer.set_result(copied)

    async def _ask(self, command: ReadKv | WriteKv) -> Copied:
        answer = self._answers[command.transfer] = asyncio.Future[Copied]()
        self._engine.command(command)
        try:
            copied = await answer
        finally:
            del self._answers[command.transfer]
        if copied.fault:
            raise TransferError(copied.fault)
        return copied
