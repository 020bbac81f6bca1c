from support.world import World

PROMPT = [0, 1, 2, 0, 1, 2, 0]


def cached_tokens(world, prompt, **fields):
    request = world.submit(prompt, 1, **fields)
    world.drain()
    world.check_outputs()
    return request.cached_tokens


def test_a_hit_is_whole_blocks_and_leaves_a_token_to_compute():
    world = World()
    assert cached_tokens(world, PROMPT) == 0
    assert cached_tokens(world, PROMPT) == 6
    assert cached_tokens(world, PROMPT[:6]) == 4
    assert cached_tokens(world, [*PROMPT[:3], 2, 2]) == 2


def test_tenants_share_nothing_and_caching_can_be_off():
    world, without = World(), World(prefix_caching=False)
    assert [cached_tokens(world, PROMPT, tenant=name) for name in "aba"] == [0, 0, 6]
    assert [cached_tokens(without, PROMPT) for _ in range(2)] == [0, 0]


def test_the_least_recently_used_prefix_is_reclaimed_from_its_end():
    world = World(kv_blocks=7)
    for prompt in ([0] * 5, [1] * 5, [0] * 5, [2] * 7):
        cached_tokens(world, prompt)
    assert cached_tokens(world, [0] * 5) == 4
    assert cached_tokens(world, [1] * 5) == 2


def test_twins_computed_side_by_side_end_up_sharing_their_blocks():
    world = World(max_num_batched_tokens=64)
    first, second = world.submit(PROMPT, 4), world.submit(PROMPT, 4)
    world.step()
    assert first.account.table[:3] == second.account.table[:3]
    assert world.ledger.free_blocks == 8 - 5
    snapshot, _ = world.engine.snapshots.take(0, world.engine.meter.cost, 0)
    assert [column.tolist() for column in snapshot.runs] == [[-1], [3], [2]]
    assert snapshot.requests.private_blocks.tolist() == [1, 1]


def test_a_waiting_request_hits_what_is_cached_while_it_waits():
    world = World(max_num_seqs=1)
    world.submit(PROMPT, 1)
    assert cached_tokens(world, PROMPT) == 6


def test_what_a_waiting_request_hits_is_reclaimed_last():
    world = World(kv_blocks=7, max_num_seqs=1, waiting_window=2)
    cached_tokens(world, [0] * 5)
    for prompt in ([1] * 5, [2] * 9):
        world.submit(prompt, 1)
    assert cached_tokens(world, [0] * 5) == 4


def test_an_equal_block_after_another_prefix_is_no_hit():
    world = World()
    cached_tokens(world, [0, 0, 1, 1, 2, 2, 0])
    assert cached_tokens(world, [0, 0, 2, 1, 2, 2, 0]) == 2
