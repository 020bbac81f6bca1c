"""A listener that follows the cache's events knows what would hit."""

import random
from array import array

import pytest

from kvplane.dataplane.protocol.cache_events import Cleared, Removed
from support.world import VOCABULARY, World

BLOCK_SIZE = 2


def follow(prefixes, events):
    for event in events:
        if isinstance(event, Cleared):
            prefixes.clear()
        elif isinstance(event, Removed):
            for digest in event.hashes:
                del prefixes[digest]
        else:
            prefix = () if event.parent is None else prefixes[event.parent]
            tokens = tuple(array("i", event.tokens))
            assert len(tokens) == BLOCK_SIZE * len(event.hashes)
            for count, digest in enumerate(event.hashes, 1):
                assert digest not in prefixes
                prefixes[digest] = prefix + tokens[: count * BLOCK_SIZE]


@pytest.mark.parametrize("listens_from", [0, 20])
def test_events_predict_each_hit(listens_from):
    world, dice, prefixes = World(block_size=BLOCK_SIZE, kv_blocks=20), random.Random(5), {}
    ledger, hits = world.ledger, 0
    for number in range(120):
        if number == listens_from:
            assert ledger.take_cache_events() == []
            ledger.announce_cache()
        follow(prefixes, ledger.take_cache_events())
        stem = (
            dice.choice(world.requests[-4:]).account.tokens[: dice.randrange(12)] if number else []
        )
        prompt = (*stem, *dice.choices(range(VOCABULARY), k=dice.randint(1, 8)))
        request = world.submit(prompt, 3)
        world.drain()
        if number >= listens_from:
            known = [len(p) for p in prefixes.values() if prompt[:-1][: len(p)] == p]
            assert request.cached_tokens == max(known, default=0)
            hits += bool(known)
    assert hits > 30
