"""Layer groups with sliding windows, in one pool."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvplane.common.errors import SettingsError
from support.world import CLASSES, VOCABULARY, World, output_of, undisturbed

LONGEST = 60
WINDOWS = st.lists(st.just(0) | st.integers(2, 20), min_size=1, max_size=5).map(sorted).map(tuple)
NODES = st.fixed_dictionaries(
    {
        "windows": WINDOWS,
        "state_blocks": st.sampled_from([0, 0, 1, 6]),
        "block_size": st.sampled_from([1, 2, 3, 4, 8]),
        "kv_blocks": st.integers(2, 90),
        "swap_blocks": st.sampled_from([0, 12, 200]),
        "max_num_batched_tokens": st.integers(1, 40),
        "max_num_seqs": st.integers(1, 5),
        "prefix_caching": st.sampled_from([True, True, False]),
        "scheduler_reserve_full_isl": st.booleans(),
        "scheduling_policy": st.sampled_from(["priority", "fcfs", "slo"]),
    }
)
# The prompt's length, its stem, max_tokens, the priority, and steps until the next arrival.
ARRIVALS = st.lists(
    st.tuples(*(st.integers(*span) for span in [(1, 45), (0, 1), (1, 20), (0, 2), (0, 6)])),
    max_size=8,
)


def text(length, stem=0):
    return [(at * at + at // 3 + stem * (at > 9)) % VOCABULARY for at in range(length)]


def step_within_footprint(world):
    footprint, budget = world.ledger.footprint, world.live.limits.max_num_batched_tokens
    if world.step().step:
        for (start, length), held in zip(world.model.spans, world.model.held, strict=True):
            peak = footprint.peak(start, length)
            assert held + footprint.state_blocks == peak <= footprint.blocks(start + length, budget)


@settings(max_examples=150)
@given(NODES, ARRIVALS, st.floats(0, 1))
def test_whatever_the_door_accepts_finishes(node, arrivals, prompt_share):
    try:
        world = World(longest=LONGEST, classes=CLASSES, **node)
    except SettingsError:
        assume(False)
    longest = world.live.max_model_len
    prompt = 1 + int(prompt_share * (longest - 2))
    assert world.submit(text(prompt), longest - prompt, priority=1).outcome is None
    for length, stem, max_tokens, priority, steps in arrivals:
        request = world.submit(text(length, stem), max_tokens, priority=priority)
        assert (request.outcome == "refused") == (length + max_tokens > longest)
        for _ in range(steps):
            step_within_footprint(world)
    for _ in range(5000):
        step_within_footprint(world)
        if not world.live:
            break
    world.drain(1)
    world.check_outputs()
    assert {request.outcome for request in world.requests} <= {"length", "refused"}


def test_a_long_request_holds_a_window_and_not_its_length():
    world = World(windows=(0, 4, 4, 4), block_size=2, kv_blocks=80, max_num_batched_tokens=4)
    assert world.live.max_model_len == 130  # 40 if every group kept every block
    world.submit(text(100), 30)
    for _ in range(25):
        world.step()
    assert world.live.limits.kv_blocks - world.ledger.free_blocks == 50 + 3 * 2


def test_a_hit_takes_idle_window_blocks_and_copies_held_ones():
    world = World(windows=(0, 5), block_size=2, kv_blocks=60, max_num_batched_tokens=64)
    world.submit(text(20), 1)
    world.drain()
    first, second = world.submit(text(21), 4), world.submit(text(21), 4)
    world.drain()
    assert (first.cached_tokens, second.cached_tokens) == (20, 20)
    assert world.model.duplicated == 2
    assert output_of(second) == undisturbed(text(21), 4)


def test_a_prefix_hits_though_its_window_has_long_been_left_behind():
    for windows in [(0, 5), (5,)]:
        world = World(windows=windows, block_size=2, kv_blocks=60, longest=50)
        world.submit(text(40), 1)
        world.drain()
        branch = world.submit(text(15, stem=1), 2)
        world.drain()
        assert branch.cached_tokens == 10
        world.check_outputs()


def test_a_hit_ends_where_a_window_is_no_longer_cached():
    world = World(windows=(0, 5), block_size=2, kv_blocks=26, max_num_batched_tokens=4)
    world.submit(text(40), 1)  # its later chunks reuse the first window blocks
    world.drain()
    early = world.submit(text(15, stem=1), 2)
    world.drain()
    assert early.cached_tokens == 0
    world.check_outputs()
