"""What a front end and its engine tell each other while a request's KV leaves or arrives.

A *place* says which of a request's blocks is meant: an index into its block table, or `-1 - i` for
block i of its recurrent state. Nodes of one KV layout agree on places, and on no block id.
"""

import msgspec


class Seal(msgspec.Struct, frozen=True):
    """With the pieces before it, the last piece completes the KV of a request's first tokens."""

    tokens: int
    digest: bytes  # of those tokens, their images and their cache scope


class Piece(msgspec.Struct, tag=True):
    places: list[int]
    shards: list[bytes]  # for each worker, its part of these blocks
    seal: Seal | None = None


class ReadKv(msgspec.Struct, tag=True):
    """Copy the next piece of a running request's KV. The engine answers with `Copied`."""

    transfer: int  # the front end's number for all pieces of one move
    id: str
    first_place: int


class WriteKv(msgspec.Struct, tag=True):
    """Keep a piece for a request that is to come. The engine answers with `Copied`."""

    transfer: int
    id: str
    piece: Piece


class DropKv(msgspec.Struct, tag=True):
    """Give up what a transfer has brought, unless its request has come for it."""

    transfer: int
    id: str


class Copied(msgspec.Struct, tag=True):
    transfer: int
    piece: Piece | None = None  # that was read
    fault: str = ""  # why the transfer cannot go on


class TransferError(Exception):
    """KV cannot be moved, which costs its request nothing. The message says why."""
