"""Changes of the prefix cache, for the routers and gateways that place by it.

A hash covers a block's whole prefix and its scope. It is a signed 64-bit number, which
prefix_hashes.py makes.
"""

import msgspec

from kvplane.dataplane.protocol.prefix_hashes import landmarks


class Stored(msgspec.Struct, tag=True):
    """Consecutive blocks of one prefix."""

    parent: int | None  # the block before the first
    hashes: list[int]
    tokens: bytes  # of all these blocks, as int32 in this machine's byte order
    start: int = 0  # how many blocks come before the first


class Removed(msgspec.Struct, tag=True):
    hashes: list[int]
    start: int = 0


class Cleared(msgspec.Struct, tag=True):
    """Forget all that came before. The whole cache follows."""


CacheEvent = Stored | Removed | Cleared


def for_routers(events: list[CacheEvent]) -> list[CacheEvent]:
    """Only the landmarks, and no prompt, since a router gets none that did not pass through it."""
    kept: list[CacheEvent] = []
    for event in events:
        if isinstance(event, Cleared):
            kept.append(event)
            continue
        lengths = landmarks(event.start, event.start + len(event.hashes))
        if hashes := [event.hashes[length - event.start - 1] for length in lengths]:
            kept.append(Stored(None, hashes, b"") if isinstance(event, Stored) else Removed(hashes))
    return kept
