from array import array
from types import SimpleNamespace
from unittest.mock import Mock

from kvplane.dataplane.frontend.grpc.vllm_engine.cache_feed import Subscriber
from kvplane.dataplane.protocol.cache_events import Cleared, Removed, Stored

ENGINE = SimpleNamespace(block_size=16, kv_blocks=3000)


def stored(blocks):
    return Stored(None, list(range(blocks)), array("i", range(16 * blocks)).tobytes())


def test_a_long_prefix_goes_in_several_batches_that_chain():
    subscriber = Subscriber(ENGINE, Mock())
    for event in (Cleared(), stored(2500), Removed(list(range(2500)))):
        subscriber.offer(event)
    batches = list(iter(subscriber.take, []))
    events = [event for batch in batches for event in batch]
    pieces = [event.stored for event in events if event.HasField("stored")]
    last_hashes = [piece.blocks[-1].block_hash for piece in pieces[:-1]]
    assert [piece.parent_block_hash for piece in pieces[1:]] == last_hashes
    assert last_hashes[0] != 1023, "a gateway gets veiled hashes"
    assert not pieces[0].HasField("parent_block_hash")
    assert [t for p in pieces for block in p.blocks for t in block.token_ids] == list(range(40000))
    hashes = [block.block_hash for piece in pieces for block in piece.blocks]
    assert [block for e in events for block in e.removed.block_hashes] == hashes
    assert len(set(hashes)) == 2500
    assert max(sum(event.ByteSize() for event in batch) for batch in batches) < 100_000


def test_one_that_stops_reading_holds_nothing_and_starts_afresh_when_it_reads_again():
    subscriber = Subscriber(ENGINE, list_cache := Mock())
    subscriber.offer(Cleared())
    for _ in range(100):
        subscriber.offer(stored(100))
    assert not subscriber.behind
    assert list_cache.call_count == 0
    assert subscriber.take() == subscriber.take() == []
    assert list_cache.call_count == 1
    for event in (stored(1), Cleared(), stored(2)):
        subscriber.offer(event)
    cleared, listed = subscriber.take()
    assert (cleared.HasField("cleared"), len(listed.stored.blocks)) == (True, 2)
