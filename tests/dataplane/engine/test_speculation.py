"""The engine's part in speculation. The hash model fails on any KV that a rejected token left."""

from array import array

import pytest

from kvplane.contract.cost import StepCost, Work
from kvplane.contract.settings import SHARE_SCALE, PolicySettings
from kvplane.dataplane.protocol.cache_events import Stored
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.protocol.submission import Outcome
from support.transfers import GROUPS, Transfer, node
from support.world import MS, Guesser, World, answer_after, undisturbed

PROMPT = [0, 1, 1, 2, 0]
WITHOUT_STATE = [name for name, groups in GROUPS.items() if "state_blocks" not in groups]


def drafting(faults="+", keeps_kv=False, make=World, **options):
    shape = {"kv_blocks": 200, "max_num_batched_tokens": 32, "max_lease_steps": 1}
    return make(drafter=Guesser(faults, keeps_kv=keeps_kv), eager=True, **shape | options)


def nothing():
    pass


def finish(world, meanwhile=None):
    while world.live.unended and meanwhile:
        world.step(meanwhile)
    world.drain()
    world.check_outputs()


def counts(world):
    return [(each.drafted, each.accepted) for turn in world.turns for each in turn.drafts]


def estimates(world, request):
    snapshot, _ = world.engine.snapshots.take(0, world.engine.meter.cost, 0)
    row = snapshot.row_of(request.number)
    names = "acceptance", "draft_misses", "draft_lag"
    return tuple(getattr(snapshot.requests, name).item(row) for name in names)


def test_a_step_gives_the_accepted_tokens_and_one_more_and_stops_at_max_tokens():
    world = drafting("+1-0+")
    request = world.submit(PROMPT, 13)
    finish(world)
    assert counts(world) == [(4, 4), (4, 1), (0, 0), (3, 0), (2, 2)]
    assert [len(turn.tokens) for turn in world.turns] == [1, 5, 2, 1, 1, 3]
    assert (request.drafted_tokens, request.accepted_tokens) == (13, 7)


@pytest.mark.parametrize("groups", WITHOUT_STATE)
@pytest.mark.parametrize("keeps_kv", [False, True])
def test_every_kind_of_layer_group_gives_the_tokens_of_plain_decoding(groups, keeps_kv):
    world = drafting("+20-13", keeps_kv, max_lease_steps=3, **GROUPS[groups])
    for length in (1, 3, 5):
        world.submit(PROMPT[:length], 30)
    finish(world, nothing)
    assert world.totals().keys() >= {"accepted_tokens", "rejected"}


class Counting:
    """A grammar that is complete after so many tokens."""

    fault = ""

    def __init__(self, left):
        self.left = left

    @property
    def complete(self):
        return not self.left

    def take(self, token):
        assert self.left, "it is fed a token that follows the end"
        self.left -= 1


@pytest.mark.parametrize("end", ["stop token", "stop string", "grammar"])
def test_nothing_that_follows_an_end_inside_a_draft_reaches_the_client_or_the_cache(end):
    prompt = next(p for n in range(1, 99) if _first_at(2, (p := [1] * n)) == 2)
    expected = undisturbed(prompt, 3)
    world = drafting(block_size=1)
    world.live._stop_watcher = lambda _: lambda token: token == 2
    world.ledger.announce_cache()
    fields = {
        "stop token": {"stop_token_ids": frozenset({2})},
        "stop string": {"stop": ("two",)},
        "grammar": {"grammar": Counting(3), "sampling": SamplingParams(logprobs=0)},
    }
    request = world.submit(prompt, 20, **fields[end])
    finish(world)
    assert counts(world) == [(4, 1)]
    assert [token for turn in world.turns for token in turn.tokens] == expected
    assert request.outcome is Outcome.STOP
    assert _cached(world) == prompt + expected[:-1]


def _first_at(token, prompt):
    return [*undisturbed(prompt, 9), token].index(token)


def _cached(world):
    events = world.ledger.take_cache_events()
    return [token for e in events if isinstance(e, Stored) for token in array("i", e.tokens)]


def test_rejected_rows_are_never_cached():
    world = drafting("021", block_size=1)
    world.ledger.announce_cache()
    request = world.submit(PROMPT, 20)
    finish(world)
    assert _cached(world) == request.tokens[:-1].tolist()


def test_vllm_52897_a_drafter_costs_no_block_of_a_prefix_hit():
    hits = []
    for world in World(kv_blocks=200), drafting("+1", keeps_kv=True):
        first = world.submit(PROMPT, 14)
        world.drain()
        second = world.submit([*first.tokens, 0], 9)
        finish(world)
        hits.append(second.cached_tokens)
    assert hits == [18, 18]


@pytest.mark.parametrize("swap_blocks", [0, 20])
def test_vllm_28558_no_draft_outlives_an_eviction(swap_blocks):
    world = drafting("1", True, max_num_seqs=1, swap_blocks=swap_blocks, prefix_caching=False)
    victim = world.submit(PROMPT, 20, priority=1)
    for _ in range(3):
        world.step()
    assert estimates(world, victim)[2] == 0
    world.submit([2], 2)
    world.step()
    assert (victim.preemptions, victim.swaps) == (1, bool(swap_blocks))
    assert estimates(world, victim)[2] == len(victim.tokens) - 1
    world.drafter.asks.clear()
    finish(world)
    assert world.drafter.asks[0].read == 0


def test_vllm_30916_no_draft_outlives_a_step_that_passes_its_request_over():
    world = drafting("2", max_num_batched_tokens=5)
    passed_over = world.submit([1], 30, priority=1)
    world.step()
    world.step()
    world.submit([2] * 10, 1)
    turns = [world.step(), world.step()]
    assert not any(turn.drafts or passed_over in turn.yielded for turn in turns)
    assert world.step().drafts
    finish(world)


def test_vllm_37629_no_placeholder_reaches_the_drafter_or_a_step_with_drafts():
    world = drafting("-+--1", max_lease_steps=2)
    batches = []
    forward = world.model.forward
    world.model.forward = lambda batch: batches.append(batch) or forward(batch)
    world.submit(PROMPT, 25)
    world.submit([1] * 70, 9)
    finish(world, nothing)
    assert world.totals().keys() >= {"overlapped", "accepted_tokens"}
    assert all(min(batch.token_ids) >= 0 for batch in batches if batch.drafts)


def test_vllm_49620_no_late_output_lands_on_an_evicted_request():
    world = drafting(max_num_seqs=1)
    victim = world.submit(PROMPT, 20, priority=1)
    world.step()
    world.step(lambda: world.submit([2], 2))
    assert (victim.output_tokens, victim.preemptions) == (6, 0)
    evicting = world.step()
    assert evicting.decision.snapshot.requests.known[0] == len(victim.tokens)
    assert (victim.output_tokens, victim.preemptions) == (6, 1)
    finish(world)


def test_an_abort_between_launch_and_landing_frees_the_drafts_blocks_and_gets_no_token():
    world = drafting(keeps_kv=True)
    leaving = world.submit(PROMPT, 20)
    world.step()

    def swap_places():
        world.live.abort(leaving.id)
        world.submit([2, 2], 9)

    assert world.step(swap_places).tokens == []
    assert estimates(world, world.requests[1]) == (750, 0, 1)
    finish(world)


@pytest.mark.parametrize("groups", WITHOUT_STATE)
def test_a_parcel_that_is_read_while_a_draft_runs_has_accepted_tokens_alone(groups):
    source, target = (
        drafting("02", make=node, piece_bytes=1 << 20, **GROUPS[groups]) for _ in range(2)
    )
    request = source.submit(PROMPT, 30)
    for _ in range(3):
        source.step()
    transfer = Transfer(request, source, target)
    known = len(request.tokens)
    assert source.step(transfer.advance).drafts
    assert transfer.switch().brought_tokens == known
    finish(source)
    finish(target)


def test_a_resumed_request_whose_first_step_here_has_a_draft_stops_at_max_tokens():
    world = drafting(max_num_batched_tokens=6)  # its first chunk leaves just the last token
    earlier = array("i", undisturbed(PROMPT, 2)).tobytes()
    request = world.submit(PROMPT, 6, output=earlier)
    finish(world)
    assert counts(world) == [(3, 3)]
    assert (request.outcome, request.output_tokens) == (Outcome.LENGTH, 6)


def test_the_next_plan_is_on_its_way_while_a_draft_is_verified():
    world = drafting("+1")
    world.ask = lambda snapshot: answer_after(world, snapshot, MS // 2)
    world.submit(PROMPT, 30)
    finish(world, nothing)
    decisions = [turn.decision for turn in world.turns if turn.drafts]
    assert len(decisions) > 5
    assert all(decision.asked_ahead for decision in decisions)


def test_a_plan_that_accepted_drafts_have_outgrown_is_asked_for_again():
    world = drafting(block_size=1, kv_blocks=16, max_num_seqs=2, prefix_caching=False)
    world.submit([1], 15)
    world.step()
    world.step(lambda: world.submit([2] * 11, 1))  # it would fit if no draft were accepted
    assert not world.step().decision.asked_ahead
    finish(world)


def test_a_lease_ends_when_its_drafts_fare_much_worse_than_planned():
    def plans(faults):
        world = drafting(faults, kv_blocks=400)
        world.submit(PROMPT, 200)
        world.step()
        world.settings = PolicySettings(max_lease_steps=8)
        return sum(bool(world.step().decision) for _ in range(4))

    assert plans("+3") == 1
    assert plans("0") > 1


def test_a_lease_outlasts_the_bad_luck_of_one_stream_in_many():
    world = drafting("0+++", kv_blocks=400, max_num_seqs=4)
    for tenant in "abcd":
        world.submit(PROMPT, 200, tenant=tenant)
    world.step()
    world.settings = PolicySettings(max_lease_steps=8)
    assert sum(bool(world.step().decision) for _ in range(4)) == 1


def test_an_estimate_follows_a_requests_own_drafts_and_no_other_tenants():
    def first_requests(other_faults):
        world = drafting("".join(own + other_faults for own in "+0-1"))
        request = world.submit(PROMPT, 90, tenant="a")
        world.submit(PROMPT, 90, tenant="b")
        return [world.step() and estimates(world, request) for _ in range(9)]

    assert first_requests("+") == first_requests("0")
    assert first_requests("+")[:4] == [(750, 0, 0), (892, 0, 0), (780, 0, 0), (780, 62, 0)]


def test_a_request_starts_from_the_acceptance_of_its_own_tenant():
    world = drafting("0", kv_blocks=400)
    world.submit(PROMPT, 90, tenant="a")
    for _ in range(7):
        world.step()
    assert estimates(world, world.submit(PROMPT, 90, tenant="a"))[0] < 300
    assert estimates(world, world.submit(PROMPT, 90, tenant="b"))[0] == 750


def test_an_estimate_recovers_while_nothing_is_drafted():
    world = drafting("0", kv_blocks=400, block_size=8)
    request = world.submit(PROMPT, 900)
    for _ in range(7):
        world.step()
    low = estimates(world, request)[0]
    world.live.table.columns.known[request.index] += 400  # as many steps without a draft would
    assert low < 300
    assert estimates(world, request)[0] > 400


def test_a_tenant_is_charged_for_accepted_tokens_and_not_for_rejected_ones():
    world = drafting("+01", fair_shares=True)
    request = world.submit(PROMPT, 40)
    for _ in range(6):
        world.step()
    assert world.live.shares.served[request.share] == (len(request.tokens) - 1) * SHARE_SCALE


def test_a_draft_model_that_stops_early_is_measured_by_the_passes_that_it_made():
    world = drafting("-", keeps_kv=True)
    measured = []
    world.engine.meter.note_step = lambda work, *_: measured.append(work)
    world.submit(PROMPT, 60)
    for _ in range(4):
        world.step()
    assert world.drafter.asks[-1].most == 4
    assert (measured[-1].draft_passes, measured[-1].draft_tokens) == (1, 1)


def test_the_drafters_time_includes_the_overlap_that_it_loses_and_the_models_does_not():
    world = drafting("-", cost=StepCost())
    del world.engine.meter.note_step  # so that it measures

    def taking(ms, function):
        def timed(*arguments):
            world.now += ms * MS
            return function(*arguments)

        return timed

    world.model.collect = taking(20, world.model.collect)
    world.drafter.propose = taking(2, world.drafter.propose)
    world.submit(PROMPT, 60)
    for _ in range(35):
        world.step(nothing)  # the host takes 1 ms between steps
    cost = world.engine.meter.cost
    asking = Work(1, 1, 30, 0, draft_passes=4, draft_tokens=4)
    assert cost.drafter_ps(asking) == pytest.approx(3 * MS * 1000, rel=0.05)
    assert cost.step_ns(asking) == pytest.approx(23 * MS, rel=0.02)
