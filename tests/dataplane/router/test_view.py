from array import array
from collections import Counter

import pytest

from kvplane.contract.footprint import Footprint
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.cache_events import Cleared, for_routers
from kvplane.dataplane.protocol.prefix_hashes import Veil, landmarks
from kvplane.dataplane.router.view import HOLDERS, SAMPLE
from support.placing import Fleet, request


def compute(ledger, submission):
    account = ledger.open(1, array("i", submission.prompt), submission.scope)
    list(ledger.changed_holdings())
    ledger.apply([], [(account, submission.prompt_tokens)])
    ledger.reserve([account], [submission.prompt_tokens])
    ledger.close(account)


def owed(fleet):
    return fleet.view.question([fleet.view.ask([request()])]).snapshot.queues.owed_tokens.sum()


@pytest.mark.parametrize("listed_later", [False, True])
def test_a_router_s_hashes_find_what_a_ledger_caches_in_that_scope_alone(listed_later):
    fleet = Fleet("a")
    ledger = Ledger(Footprint(16), 100, prefix_caching=True)

    def hit(**fields):
        fleet.view.note_cache("a", for_routers(ledger.take_cache_events()))
        return fleet.place(request(1500, text=1, **fields)).cached_tokens

    ledger.announce_cache()
    compute(ledger, request(1300, text=1))
    if listed_later:
        ledger.announce_cache()
    assert hit() == 1280
    assert hit(tenant="other") == hit(cache_scope="salted") == 0
    compute(ledger, request(58 * 16))  # which leaves 42 blocks
    assert hit() == 40 * 16
    fleet.view.note_cache("a", [Cleared()])
    assert hit() == 0


def test_landmarks_miss_little_and_are_the_same_from_wherever_they_are_counted():
    every = list(landmarks(0, 400))
    for blocks in range(1, 400):
        missed = blocks - max(each for each in every if each <= blocks)
        assert missed < min(16, blocks / 5)
        assert list(landmarks(blocks, 400)) == [each for each in every if each > blocks]


def test_a_veil_keeps_equality_and_has_its_own_secret():
    one = Veil()
    assert one.digests([b"x"], 8) == one.digests([b"x"], 8) != Veil().digests([b"x"], 8)
    assert one.short(-5) == one.short(-5) != Veil().short(-5)


def test_what_was_sent_counts_until_a_load_must_include_it():
    fleet = Fleet("a")
    sent = request(1000)
    fleet.place(sent, send=True)
    fleet.report("a")
    assert owed(fleet) == 1000
    fleet.report("a", routers=2)
    fleet.view.note_accepted(sent.id)
    assert owed(fleet) == 2000
    fleet.report("a")
    assert owed(fleet) == 0


def test_a_router_that_hears_nothing_spreads_its_requests():
    fleet = Fleet("abcd")
    nodes = Counter(fleet.place(request(), send=True).node for _ in range(12))
    assert set(nodes.values()) == {3}


def test_routers_that_know_the_same_do_not_herd():
    routers = [Fleet("abcd", seed=seed) for seed in range(24)]
    for router in routers:
        router.report("a", streams=100, context_tokens=20_000)
        for name in "bcd":
            router.report(name, streams=101, context_tokens=20_200)
    nodes = Counter(router.place(request()).node for router in routers)
    assert len(nodes) >= 3
    assert max(nodes.values()) <= 16


@pytest.mark.parametrize(("windows", "afterwards"), [((0,), 0), ((128,), 1024)])
def test_a_prompt_on_its_way_counts_as_cached(windows, afterwards):
    """Afterwards the node's listing counts, or the router's memory if the node has none."""
    fleet = Fleet("a", footprint=Footprint(16, windows))
    first = request(1025, text=1)
    fleet.place(first, send=True)
    assert fleet.place(request(1100, text=1)).cached_tokens == 1024
    fleet.view.note_token(first.id)
    assert fleet.place(request(1100, text=1)).cached_tokens == afterwards


def test_a_node_that_is_removed_leaves_nothing_behind():
    fleet = Fleet("a")
    fleet.cache("a", request())
    fleet.place(request(), send=True)
    fleet.view.remove("a")
    assert fleet.place(request()).node is None
    assert not fleet.view._index._holders
    assert not fleet.view._sent


def test_a_large_fleet_s_snapshot_has_the_best_holder_and_a_sample():
    names = [str(number) for number in range(300)]
    fleet = Fleet(names)
    for name in names:
        fleet.cache(name, request(100, text=1))
    fleet.cache("217", request(2000, text=1))
    asked = request(2000, text=1)
    assert len(fleet.view.question([fleet.view.ask([asked])]).keys) <= HOLDERS + SAMPLE
    assert fleet.place(asked).node == "217"
    assert fleet.place(asked, barred=set(names[1:])).node == "0"
