"""Copies a request's KV out of the pool or into it, a piece at a time, between two steps.

KV only grows, so the full blocks can leave while their request goes on. The last piece has all that
still changes: the last block of each group, and the recurrent state. A piece is copied before the
next step is queued, so nothing is pinned, and a transfer that is abandoned leaves nothing behind.
"""

from itertools import islice

from kvplane.dataplane.engine.requests.live import LiveRequests
from kvplane.dataplane.engine.requests.request import Phase
from kvplane.dataplane.kv.parcels import block_at, places_held, seal_of
from kvplane.dataplane.protocol.kv_transfer import (
    Copied,
    DropKv,
    Piece,
    ReadKv,
    TransferError,
    WriteKv,
)
from kvplane.dataplane.runner.interface import BlockStore

PIECE_BYTES = 2 << 20


class KvCopier:
    def __init__(
        self, requests: LiveRequests, store: BlockStore, piece_bytes: int = PIECE_BYTES
    ) -> None:
        self._requests = requests
        self._store = store
        self._footprint = requests.ledger.footprint
        self._parcels = requests.ledger.parcels
        # At least a row, so that only the last piece has blocks that are not full.
        fitting = piece_bytes // max(1, sum(store.shard_bytes))
        self._piece_blocks = max(fitting, len(self._footprint.windows))
        self._transfers: dict[str, int] = {}  # the latest to bring KV, by request id

    def obey(self, command: ReadKv | WriteKv) -> Copied:
        try:
            if isinstance(command, ReadKv):
                return Copied(command.transfer, piece=self._read(command))
            self._write(command)
        except TransferError as error:
            return Copied(command.transfer, fault=str(error))
        return Copied(command.transfer)

    def drop(self, command: DropKv) -> None:
        if self._transfers.get(command.id) == command.transfer:
            self._forget(command.id)

    def _read(self, command: ReadKv) -> Piece:
        request = self._requests.unended.get(command.id)
        if request is None or request.phase is not Phase.RUNNING:
            raise TransferError("the request no longer has KV on its source")
        account = request.account
        footprint = self._footprint
        if footprint.table_length(account.computed) <= command.first_place:
            raise TransferError("the request has been evicted on its source")
        left = places_held(footprint, account.computed, command.first_place)
        most = self._piece_blocks + footprint.state_blocks
        places = list(islice(left, most + 1))
        seal = None
        if len(places) <= most:
            seal = seal_of(
                request.submission.scope, account.tokens, account.computed, account.images
            )
        else:
            last_row = footprint.table_length(account.computed) - len(footprint.windows)
            places = [place for place in places[: self._piece_blocks] if place < last_row]
        shards = self._store.read_blocks([block_at(account, place) for place in places])
        return Piece(places=places, shards=shards, seal=seal)

    def _write(self, command: WriteKv) -> None:
        piece = command.piece
        if self._transfers.get(command.id) != command.transfer:
            self._forget(command.id)
            self._transfers[command.id] = command.transfer
            self._parcels.expected[command.id] = self._parcels.open()
        parcel = self._parcels.expected.get(command.id)
        if parcel is None:
            raise TransferError("the request has come before its KV")
        self._check(piece)
        self._store.write_blocks(self._parcels.extend(parcel, piece.places), piece.shards)
        if piece.seal:
            self._parcels.seal(parcel, piece.seal)

    def _check(self, piece: Piece) -> None:
        sizes = [len(piece.places) * each for each in self._store.shard_bytes]
        if not piece.places or sizes != [len(shard) for shard in piece.shards]:
            raise TransferError("the source's blocks are not of this node's size")
        if piece.seal and not 0 < piece.seal.tokens < self._requests.max_model_len:
            raise TransferError("the request is longer than the target's --max-model-len")

    def _forget(self, request_id: str) -> None:
        self._transfers.pop(request_id, None)
        if parcel := self._parcels.expected.pop(request_id, None):
            self._parcels.drop(parcel)
