"""A step that is launched before the one before it has landed, and steps with ragged output."""

import pytest

from kvplane.contract.cost import StepCost, Work
from kvplane.dataplane.engine.requests.request import Phase
from support.world import MS, HashModel, World, answer_after, output_of, undisturbed


class Logged(HashModel):
    def __init__(self, windows=(0,)):
        super().__init__(2, windows)
        self.calls = []

    def swap(self, outgoing, incoming):
        self.calls.append("swap")
        super().swap(outgoing, incoming)

    def forward(self, batch):
        self.calls.append(batch.token_ids)
        super().forward(batch)

    def sample(self, batch):
        self.calls.append("sample")
        super().sample(batch)

    def collect(self):
        self.calls.append("collect")
        return super().collect()


def nothing():
    """No command comes during the step."""


@pytest.mark.parametrize("max_lease_steps", [1, 32], ids=["asked ahead", "leased"])
def test_a_forward_pass_is_queued_before_the_last_tokens_are_collected(max_lease_steps):
    world = World(model=Logged(), max_lease_steps=max_lease_steps)
    world.submit([2, 1], 3)
    world.submit([1], 2)
    for _ in range(3):
        world.step(nothing)
    assert world.model.calls == [
        *([2, 1, 1], "sample"),
        *([-1, -2], "collect", "sample"),
        *([-1], "collect", "sample"),
        "collect",
    ]
    assert [turn.step.overlapped for turn in world.turns] == [False, True, True]
    world.check_outputs()


class Watched(World):
    def ask(self, snapshot):
        self.model.calls.append("ask")
        return super().ask(snapshot)

    def publish(self, turn):
        self.model.calls.append("publish")

    def second_step(self, bridge):
        """What the loop does, in order, while the first step is yet to be published."""
        self.submit([1], 20)
        self.pace.ahead, self.pace.length = True, 0
        self._loop.step()
        self.pace.length = bridge
        self.model.calls.clear()
        self._loop.step()
        return self.model.calls


def test_a_step_whose_plan_is_there_is_launched_before_the_last_is_published():
    world = Watched(model=Logged(), kv_blocks=20, max_lease_steps=1)
    assert world.second_step(bridge=0) == ["sample", "ask", [-1], "publish", "collect"]


def test_a_bridge_is_launched_before_its_snapshot_is_taken():
    world = Watched(model=Logged(), kv_blocks=20, max_lease_steps=3)
    assert world.second_step(bridge=1) == ["sample", [-1], "ask", "publish", "collect"]


def test_tokens_that_have_landed_do_not_wait_for_a_late_plan():
    published_ns = {}

    class Stalled(World):
        def ask(self, snapshot):
            return answer_after(self, snapshot, 5000 * MS if snapshot.step == 3 else 0)

        def publish(self, turn):
            if turn.step:
                published_ns[turn.step.number] = self.now

    world = Stalled(kv_blocks=20, max_lease_steps=1)
    world.submit([1], 20)
    world.pace.ahead = True
    for _ in range(4):
        world._loop.step()
    assert published_ns[2] < 5 * MS
    assert published_ns[3] >= 5000 * MS


def test_the_row_after_a_stop_token_reaches_no_client_and_no_cache():
    first, second = undisturbed([1], 2)
    world = World(model=Logged())
    stopped = world.submit([1], 9, stop_token_ids=frozenset({first}))
    world.step(nothing)
    assert world.model.calls == [[1], "sample", [-1], "collect"]
    assert (stopped.phase, world.step(nothing).yielded) == (Phase.ENDED, [])
    follower = world.submit([1, first, second], 1)
    world.drain()
    assert (output_of(stopped), follower.cached_tokens) == ([first], 0)


def test_a_block_is_shared_once_the_token_that_fills_it_has_landed():
    first, second = undisturbed([1], 2)
    world = World()
    world.submit([1], 9)
    world.step(nothing)
    world.step(lambda: world.submit([1, first, second], 1))
    world.drain()
    assert world.requests[1].cached_tokens == 2
    world.check_outputs()


def test_an_eviction_and_a_swap_wait_for_the_running_step():
    world = World(model=Logged(), max_num_seqs=1, swap_blocks=8, prefix_caching=False)
    victim = world.submit([0] * 4, 4, priority=1)
    world.step(lambda: world.submit([1], 1))
    while victim.outcome is None:
        world.step(nothing)
    calls = world.model.calls
    assert [calls[at - 1] for at, call in enumerate(calls) if call == "swap"] == ["collect"] * 2
    world.check_outputs()


def test_window_blocks_in_swap_space_wait_for_the_running_step_too():
    """The blocks of full attention are all cached, so one block of the window is all to copy."""
    model = Logged(windows=(0, 3))
    world = World(model=model, windows=(0, 3), kv_blocks=8, swap_blocks=40, max_num_seqs=1)
    victim = world.submit([0] * 4, 2, priority=1)
    world.step(lambda: world.submit([1] * 5, 2))  # it writes over the victim's window blocks
    while victim.outcome is None:
        world.step(nothing)
    assert max(t.decision.snapshot.requests.swapped.max() for t in world.turns if t.decision) == 1
    calls = model.calls
    assert [calls[at - 1] for at, call in enumerate(calls) if call == "swap"] == ["collect"] * 2


def test_a_plan_whose_step_fails_to_launch_is_on_record():
    world = World()
    world.submit([1], 3)
    world.model.forward = None
    with pytest.raises(TypeError):
        world.step()
    turn = world.engine.take_turn()
    assert (turn.decision.snapshot.step, turn.step) == (1, None)


class Timed(World):
    """A device whose steps take 5 ms one after another, and a scheduler at some distance."""

    def __init__(self, round_trip_ns):
        super().__init__(kv_blocks=400, max_lease_steps=1, cost=StepCost())
        del self.engine.meter.note_step  # so that it measures
        self.round_trip_ns, self.stall_ns, self._ends_ns = round_trip_ns, 0, [0]
        self.model.forward, self.model.collect = self.forward, self.collect
        self.submit([1], 700)

    def forward(self, batch):
        HashModel.forward(self.model, batch)
        self._ends_ns.append(max(self.now, self._ends_ns[-1]) + 5 * MS)
        self.now += self.stall_ns

    def collect(self):
        self._ends_ns.pop(0)
        self.now = max(self.now, self._ends_ns[0])
        return self.model.output

    def ask(self, snapshot):
        return answer_after(self, snapshot, self.round_trip_ns)

    def run(self, steps):
        for _ in range(steps):
            turn = self.step(nothing, bridge=None)
            self.now -= MS
        return turn

    @property
    def estimate_ms(self):
        return self.engine.meter.cost.step_ns(Work(1, 1, self.engine.next_step, 0)) / MS


def test_the_wait_for_a_late_plan_is_not_taken_for_the_time_of_a_step():
    world = Timed(round_trip_ns=12 * MS)
    turn = world.run(40)
    assert (turn.step.duration_ns, turn.decision.waited_ns) == (5 * MS, 7 * MS)


def test_a_stall_of_the_host_does_not_make_steps_look_short():
    world = Timed(round_trip_ns=0)
    world.run(20)
    for _ in range(15):
        world.stall_ns = 9 * MS
        world.run(1)
        world.stall_ns = 0
        world.run(2)
        assert world.estimate_ms > 4.9
