"""A request's KV goes from one engine to another, and the request follows."""

import random
from array import array
from collections import Counter
from itertools import count

import pytest
from msgspec.structs import replace

from kvplane.dataplane.engine.requests.request import Phase
from kvplane.dataplane.protocol.submission import Outcome
from support.transfers import GROUPS, Transfer, node
from support.world import VOCABULARY, output_of, undisturbed

PROMPT = [0, 1, 2, 2, 1, 0, 1, 1, 2, 0, 0]
_numbers = count()


def running(source, prompt=PROMPT, max_tokens=40, **fields):
    request = source.submit(prompt, max_tokens, id="moving", **fields)
    while not request.output_tokens:
        source.step()
    return request


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("groups", GROUPS)
def test_the_target_computes_only_the_tokens_since_the_last_piece(groups, prefix_caching):
    source = node(3072, **GROUPS[groups])
    target = node(prefix_caching=prefix_caching, **GROUPS[groups])
    transfer = Transfer(running(source), source, target).complete()
    assert target.ledger.free_blocks == target.ledger.kv_blocks, "a parcel counts as free"
    moved = transfer.switch()
    assert target.step().yielded == [moved]
    assert target.model.spans == [(transfer.seal.tokens, 2)]
    target.drain()
    assert output_of(moved) == undisturbed(PROMPT, 40)


@pytest.mark.parametrize(
    "change",
    [{"tenant": "other"}, {"cache_scope": "salted"}, {"prompt": array("i", [2] * 11).tobytes()}],
)
def test_kv_is_only_for_the_tokens_and_scope_that_it_was_computed_for(change):
    source, target = node(), node()
    Transfer(running(source), source, target).complete().switch(**change)
    target.step()
    assert target.model.spans[0][0] == 0
    assert target.ledger.parcels.idle_blocks == 0


def test_a_replay_can_stand_in_for_a_transfer():
    source, target = node(**GROUPS["hybrid"]), node(**GROUPS["hybrid"])
    transfer = Transfer(running(source), source, target).complete()
    moved = transfer.switch()
    again = node(**GROUPS["hybrid"])
    again.ledger.parcels.pretend(moved.submission, moved.brought_tokens)
    assert again.live.submit(moved.submission).account.brought == transfer.seal.tokens


def test_a_target_without_room_refuses_and_evicts_nobody():
    source, target = node(), node(kv_blocks=12)
    resident = target.submit([1] * 15, 4)
    target.step()
    target.step()
    assert "too few free" in Transfer(running(source), source, target).complete().fault
    target.drain()
    assert resident.preemptions == 0


def test_a_parcel_gives_way_to_the_targets_own_requests():
    source, target = node(), node(kv_blocks=24)
    transfer = Transfer(running(source, max_tokens=20), source, target).complete()
    target.submit([1] * 44, 2)
    target.drain()
    moved = transfer.switch()
    target.step()
    assert target.model.spans[0][0] == 0
    target.drain()
    assert output_of(moved) == undisturbed(PROMPT, 20)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda piece: replace(piece, shards=[piece.shards[0][1:]]), "not of this node's size"),
        (lambda piece: replace(piece, places=[0] * len(piece.places)), "twice"),
        (lambda piece: replace(piece, places=[p + 1 for p in piece.places]), "left out"),
        (lambda piece: replace(piece, seal=replace(piece.seal, tokens=10**12)), "max-model-len"),
    ],
)
def test_a_malformed_piece_is_refused(spoil, fault):
    source, target = node(1 << 20), node()
    transfer = Transfer(running(source), source, target)
    transfer.write(spoil(transfer.read()))
    assert fault in transfer.fault
    transfer.drop()
    assert target.ledger.parcels.idle_blocks == 0


def test_moves_between_crowded_engines_change_no_token_and_leak_no_block():
    seen = Counter()
    for seed, groups in enumerate(GROUPS.values()):
        seen += _crowded_run(random.Random(seed), groups)
    assert min(seen[each] for each in ("with KV", "failed", "preemptions")) > 0, seen


def _crowded_run(rng, groups):
    width = len(groups.get("windows", [0]))
    worlds = [
        node(
            piece_bytes=rng.choice([3, 12]) * width * 1024,
            kv_blocks=(22 if 0 in groups.get("windows", [0]) else 14)
            + rng.choice([8, 24]) * (width - 1)
            + rng.choice([0, 18])
            + 3 * groups.get("state_blocks", 0),
            swap_blocks=rng.choice([0, 30]),
            prefix_caching=rng.random() < 0.8,
            scheduling_policy=rng.choice(["priority", "slo"]),
            **groups,
        )
        for _ in range(2)
    ]
    transfers, seen = {}, Counter()

    def act():
        """What the engine of `here` may be told between two steps."""
        there = worlds[here is worlds[0]]
        if rng.random() < 0.2 and len(here.live) < 5:
            prompt = PROMPT[: rng.randint(1, 11)] + rng.choices(range(VOCABULARY), k=3)
            here.submit(prompt, rng.randint(12, 28), id=f"r{next(_numbers)}")
        for request in there.live:
            if request.id not in transfers and request.output_tokens and rng.random() < 0.2:
                transfers[request.id] = Transfer(request, there, here)
                transfers[request.id].piece = None
        for transfer in list(transfers.values()):
            request = transfer.request
            if transfer.source is here:
                if transfer.seal and not transfer.fault:
                    here.live.abort(request.id, Outcome.MOVED)
                elif not (transfer.piece or transfer.fault):
                    transfer.piece = transfer.read()
            elif request.outcome is Outcome.MOVED:
                seen["with KV"] += bool(transfer.switch().brought_tokens)
                transfers.pop(request.id).drop()
            elif transfer.fault or request.phase in (Phase.ENDED, Phase.FINISHING):
                transfers.pop(request.id).drop()
                seen["failed"] += 1
            elif transfer.piece:
                transfer.write(transfer.piece)
                transfer.piece = None

    for _ in range(100):
        here = rng.choice(worlds)
        if here.takes_commands and rng.random() < 0.6:
            act()
            here.step()
        else:
            here.step(meanwhile=act, bridge=rng.choice([0, 0, 2]))
    for transfer in transfers.values():
        transfer.drop()
    for world in worlds:
        world.drain()
        world.check_outputs()
        assert world.ledger.parcels.idle_blocks == 0
        seen += world.totals()
    return seen
