"""The names of prefixes. Nodes and routers compute the same ones, so a router hashes a prompt once.

A block's hash covers its scope and all tokens up to its end, with each image that begins by then.
Whoever knows it can confirm a guessed prompt, so it goes to routers alone. The audit and gateways
get it through a `Veil`.

A router follows only *landmarks*: each of the first 8 blocks, then four in each doubling, and from
block 64 on every 16th. So it misses under a fifth of a hit, and at most 15 blocks of it.
"""

import hashlib
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from kvplane.dataplane.protocol.images import ImageSpan

Hasher = hashlib.blake2b

_WIDEST_GAP = 16  # blocks
_IMAGE = b"\xff" * 4  # no token has this id, so no text hashes as an image does
_START = attrgetter("start")


def start_hash(scope: str) -> Hasher:
    """`feed` it. Its digest after each block is that block's hash."""
    return Hasher(Hasher(scope.encode()).digest(), digest_size=16)


def feed(
    hasher: Hasher, tokens: "array[int]", start: int, end: int, images: Sequence[ImageSpan]
) -> None:
    """A stretch of a request's tokens. An image goes in just before its first token."""
    if images:
        for span in images[
            bisect_left(images, start, key=_START) : bisect_left(images, end, key=_START)
        ]:
            hasher.update(tokens[start : span.start])
            hasher.update(_IMAGE + span.length.to_bytes(4) + span.digest)
            start = span.start
    hasher.update(tokens[start:end])


def short_hash(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)


def landmarks(after: int, up_to: int) -> Iterator[int]:
    """Their lengths in blocks."""
    blocks = after
    while True:
        gap = min(1 << max(0, blocks.bit_length() - 3), _WIDEST_GAP)
        blocks += gap - blocks % gap
        if blocks > up_to:
            return
        yield blocks


def landmark_hashes(
    scope: str, tokens: bytes, block_sizes: Iterable[int], images: Sequence[ImageSpan] = ()
) -> dict[int, int]:
    """By length in tokens, shortest first. The last token is in none, since it must be computed."""
    usable = len(tokens) // 4 - 1
    lengths = {blocks * size for size in block_sizes for blocks in landmarks(0, usable // size)}
    hasher = start_hash(scope)
    ids = array("i", tokens)
    hashes = {}
    hashed = 0
    for length in sorted(lengths):
        feed(hasher, ids, hashed, length, images)
        hashes[length] = short_hash(hasher.digest())
        hashed = length
    return hashes


class Veil:
    """Hashes again, with a secret that ends with the process. Equal prefixes stay equal."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)

    def digests(self, hashes: Iterable[bytes], size: int) -> bytes:
        secret = self._secret
        return b"".join([Hasher(secret + each).digest()[:size] for each in hashes])

    def short(self, short: int) -> int:
        return short_hash(Hasher(self._secret + short.to_bytes(8, signed=True)).digest())
