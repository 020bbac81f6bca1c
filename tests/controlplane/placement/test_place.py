from collections import Counter

import pytest

from kvplane.contract.cost import StepCost
from kvplane.contract.fleet import Role, State, Why
from kvplane.tools.simulator.cost_file import DEFAULT_COST
from support.placing import Fleet, queue, request

FULL = {"free_blocks": 10, "running": 30, "streams": 30, "context_tokens": 63_000}


def test_a_request_follows_its_prefix_and_the_answer_has_both_nodes_numbers():
    fleet = Fleet()
    fleet.cache("b", request(3100, text=1))
    fleet.report("b", queues=(queue(500),))
    answer = fleet.place(request(3300, text=1))
    assert (answer.node, answer.why, answer.cached_tokens) == ("b", Why.CACHED, 3072)
    assert answer.runner_up_cached_tokens == 0
    assert answer.price < answer.runner_up_price
    # 728 and 3,300 tokens at 27 microseconds, with their attention and a step's fixed cost
    assert 20e6 < answer.first_token_ns < 32e6
    assert 90e6 < answer.runner_up_first_token_ns < 110e6


def test_a_prefix_is_not_worth_any_queue():
    fleet = Fleet()
    fleet.cache("b", request(3100, text=1))
    fleet.report("b", queues=(queue(50_000),))
    answer = fleet.place(request(3300, text=1))
    assert (answer.node, answer.why) == ("a", Why.SOONEST)


@pytest.mark.parametrize(("others_streams", "chosen"), [(8, "b"), (2, "a")])
def test_a_prefix_is_duplicated_only_when_its_holder_is_hot(others_streams, chosen):
    def running(streams):
        return {"running": streams, "streams": streams, "context_tokens": 1000 * streams}

    fleet = Fleet()
    fleet.cache("b", request(1100, text=1))
    fleet.report("a", **running(others_streams))
    fleet.report("b", **running(20))
    assert fleet.place(request(1500, text=1, priority=2)).node == chosen


def test_a_request_is_not_made_far_late_to_keep_its_prefix_on_one_node():
    fleet = Fleet(free_blocks=10**6)
    fleet.cache("b", request(3100, text=1))
    fleet.report("a", queues=(queue(200_000, priority=2),))
    fleet.report("b", free_blocks=10**6, queues=(queue(200_000, priority=0),))
    assert fleet.place(request(3700, text=1)).node == "a"


def test_a_prefix_that_everyone_wants_spreads_to_every_node():
    fleet = Fleet("abcd", free_blocks=10**6)
    fleet.cache("a", request(2100, text=1))
    nodes = [fleet.place(request(2100, text=1, priority=2), send=True).node for _ in range(40)]
    assert min(map(nodes.count, "abcd")) >= 5


def test_a_step_of_a_mixture_of_experts_reads_only_some_of_them():
    sparse = StepCost(floor_ps=80 * 10**9, token_ps=50 * 10**6, expert_permille=125)
    answer = Fleet(cost=sparse).place(request(20))
    assert answer.first_token_ns == pytest.approx(80e6 / 8 + 20 * 50e3, rel=0.01)


def test_only_its_own_class_and_better_ones_are_ahead_of_a_request():
    fleet = Fleet()
    fleet.report("a", queues=(queue(30_000, priority=2),))
    fleet.report("b", queues=(queue(3_000, priority=0),))
    assert fleet.place(request(priority=0)).node == "a"
    assert fleet.place(request(priority=2)).node == "b"


def test_a_faster_node_gets_more():
    fleet = Fleet()
    fleet.report("a", cost=DEFAULT_COST.scaled(3))
    nodes = Counter(each.node for each in fleet.place_all([request() for _ in range(40)]))
    assert nodes["b"] > 2 * nodes["a"] > 0


@pytest.mark.parametrize("measured", ["", "a"])
def test_a_node_that_has_measured_nothing_gets_its_share(measured):
    fleet = Fleet(cost=StepCost())
    for name in measured:
        fleet.report(name, cost=DEFAULT_COST.scaled(50))
    nodes = Counter(each.node for each in fleet.place_all([request() for _ in range(8)]))
    assert nodes == {"a": 4, "b": 4}


def test_a_burst_computes_its_shared_prefix_once():
    answers = Fleet().place_all([request(8193, text=1) for _ in range(3)])
    assert len({each.node for each in answers}) == 1
    assert [each.cached_tokens for each in answers] == [0, 8192, 8192]


def test_long_streams_with_one_short_prompt_spread():
    nodes = Counter(each.node for each in Fleet().place_all([request(40, 1) for _ in range(8)]))
    assert min(nodes["a"], nodes["b"]) >= 3


def test_it_sheds_only_when_no_node_is_left():
    fleet = Fleet("abc", roles={"c": Role.DECODE}, queues=(queue(10**8),))
    fleet.view.set_open("a", False)
    assert fleet.place(request()).node == "b"
    assert fleet.place(request(), barred={"b"}).node == "c"
    answer = fleet.place(request(), barred={"b", "c"})
    assert (answer.node, answer.why) == (None, Why.SHED)


def test_roles():
    fleet = Fleet(roles={"a": Role.PREFILL, "b": Role.DECODE})
    assert fleet.place(request()).node == "a"
    assert fleet.place(request(output=5)).node == "b"
    assert fleet.place(request(), source="a", state=State.RUNNING).why is Why.STAYS
    answer = fleet.place(request(output=1), source="a", state=State.RUNNING)
    assert (answer.node, answer.why) == ("b", Why.HAND_OVER)


def test_a_draining_node_s_streams_go_only_as_far_as_there_is_room():
    fleet = Fleet()
    fleet.view.set_open("a", False)
    fleet.report("b", free_blocks=150)
    streams = [request(output=24) for _ in range(3)]  # of 64 blocks each
    answers = fleet.place_all(streams, source="a", state=State.RUNNING)
    assert [each.why for each in answers] == [Why.DRAIN, Why.DRAIN, Why.STAYS]
    answers = fleet.place_all([request() for _ in range(3)], source="a", state=State.WAITING)
    assert {each.node for each in answers} == {"b"}


def test_only_as_many_streams_move_as_spare_an_eviction():
    fleet = Fleet()
    streams = [request(output=24) for _ in range(2)]
    assert fleet.place(streams[0], source="a", state=State.RUNNING).why is Why.STAYS
    fleet.report("a", **FULL | {"free_blocks": 100})  # where 30 streams want 120
    assert fleet.view.crowded == ["a"]
    answers = fleet.place_all(streams, source="a", state=State.RUNNING)
    assert [(each.node, each.why) for each in answers] == [("b", Why.ROOM), ("a", Why.STAYS)]


def test_a_stream_that_is_cheaper_to_recompute_stays():
    fleet = Fleet()
    fleet.report("a", **FULL)
    assert fleet.place(request(20, output=2), source="a", state=State.RUNNING).why is Why.STAYS


def test_a_stuck_request_goes_to_a_node_with_room():
    fleet = Fleet()
    fleet.report("a", queues=(queue(8000),), **FULL)
    assert fleet.place(request(), source="a", state=State.WAITING).why is Why.ROOM
    fleet.report("b", **FULL)
    assert fleet.place(request(), source="a", state=State.WAITING).why is Why.STAYS
