"""The prefix cache's changes, for each gateway that subscribes.

There is no history. A subscriber starts from a `Cleared` and a listing of the whole cache, and so
does one that has fallen too far behind.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from smg_grpc_proto.generated import common_pb2 as pb

from kvplane.dataplane.frontend.streams import Observer, TokenStream
from kvplane.dataplane.protocol.cache_events import CacheEvent, Cleared, Removed, Stored
from kvplane.dataplane.protocol.messages import Ready, Report
from kvplane.dataplane.protocol.prefix_hashes import Veil

# A batch stays far below gRPC's usual 4 MB, and building it holds up no stream for long.
_BATCH_TOKENS = 16_384
# Room for a listing, and for the whole pool to turn over while that is read.
_BACKLOG_POOLS = 3
_VEIL = Veil()  # or a gateway, which gets the tokens, could confirm a guessed salt


class Subscriber:
    def __init__(self, ready: Ready, list_cache: Callable[[], None]) -> None:
        self.news = asyncio.Event()  # set at each of the engine's reports
        self._list_cache = list_cache
        self._batch_blocks = max(1, _BATCH_TOKENS // ready.block_size)
        self._most_blocks = _BACKLOG_POOLS * ready.kv_blocks
        self._backlog: deque[CacheEvent] = deque()
        self._backlog_blocks = 0
        self._in_step = False  # it has missed nothing since the last `Cleared`
        self._asked = False  # for a listing, which has not yet come

    @property
    def behind(self) -> bool:
        return bool(self._backlog)

    def offer(self, event: CacheEvent) -> None:
        cleared = isinstance(event, Cleared)
        if cleared or self._backlog_blocks + _blocks(event) > self._most_blocks:
            self._backlog.clear()
            self._backlog_blocks = 0
            self._in_step = cleared
            self._asked = False
        if self._in_step:
            self._backlog.extend(_pieces(event, self._batch_blocks))
            self._backlog_blocks += _blocks(event)

    def take(self) -> list[pb.KvCacheEvent]:
        """The next batch. Only a subscriber that still reads costs the engine a listing."""
        if not self._in_step and not self._asked:
            self._asked = True
            self._list_cache()
        events = []
        room = self._batch_blocks
        while self._backlog and _blocks(self._backlog[0]) <= room:
            event = self._backlog.popleft()
            room -= _blocks(event)
            self._backlog_blocks -= _blocks(event)
            events.append(_message(event))
        return events


class CacheFeed(Observer):
    def __init__(self, list_cache: Callable[[], None]) -> None:
        self._list_cache = list_cache
        self._subscribers: set[Subscriber] = set()

    def subscribe(self, ready: Ready) -> Subscriber:
        subscriber = Subscriber(ready, self._list_cache)
        self._subscribers.add(subscriber)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.remove(subscriber)

    def note_report(self, report: Report, in_flight: Mapping[str, TokenStream]) -> None:
        for subscriber in self._subscribers:
            for event in report.cache_events:
                subscriber.offer(event)
            subscriber.news.set()


def _blocks(event: CacheEvent) -> int:
    return 0 if isinstance(event, Cleared) else len(event.hashes)


def _pieces(event: CacheEvent, most: int) -> Iterator[CacheEvent]:
    if isinstance(event, Cleared) or len(event.hashes) <= most:
        yield event
        return
    for at in range(0, len(event.hashes), most):
        hashes = event.hashes[at : at + most]
        if isinstance(event, Removed):
            yield Removed(hashes=hashes)
        else:
            size = len(event.tokens) // len(event.hashes)
            parent = event.hashes[at - 1] if at else event.parent
            yield Stored(
                parent=parent, hashes=hashes, tokens=event.tokens[at * size : (at + most) * size]
            )


def _message(event: CacheEvent) -> pb.KvCacheEvent:
    if isinstance(event, Cleared):
        return pb.KvCacheEvent(cleared=pb.KvCacheCleared())
    hashes = list(map(_VEIL.short, event.hashes))
    if isinstance(event, Removed):
        return pb.KvCacheEvent(removed=pb.KvBlocksRemoved(block_hashes=hashes))
    parent = None if event.parent is None else _VEIL.short(event.parent)
    tokens = memoryview(event.tokens).cast("i").tolist()
    size = len(tokens) // len(event.hashes)
    blocks = (
        pb.KvBlock(block_hash=block, token_ids=tokens[at * size : (at + 1) * size], block_size=size)
        for at, block in enumerate(hashes)
    )
    return pb.KvCacheEvent(stored=pb.KvBlocksStored(blocks=blocks, parent_block_hash=parent))
