"""Changes of the prefix cache, for gateways that route by it.

A hash covers a block's whole prefix and its scope. It is a signed 64-bit number.
"""

import msgspec


class Stored(msgspec.Struct, tag=True):
    """Consecutive blocks of one prefix."""

    parent: int | None  # the block before the first
    hashes: list[int]
    tokens: bytes  # of all these blocks, as int32 in this machine's byte order


class Removed(msgspec.Struct, tag=True):
    hashes: list[int]


class Cleared(msgspec.Struct, tag=True):
    """Forget all that came before. The whole cache follows."""


CacheEvent = Stored | Removed | Cleared


def short_hash(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)
