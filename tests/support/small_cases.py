"""Every small case: three requests, on up to five blocks of two tokens, or six with a state."""

from itertools import product

from support.world import CLASSES, World

SIZES = [(1, 3), (2, 1), (3, 4), (6, 2)]  # prompt and output tokens
PRIORITIES = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1), (2, 1, 0), (0, 1, 0)]
GAPS = [(0, 0), (1, 0), (1, 2)]  # steps between arrivals
POLICIES = [("fcfs", PRIORITIES[:1]), ("priority", PRIORITIES[1:]), ("slo", PRIORITIES[2:5:2])]
NODES = {
    "kv_blocks": [2, 3, 4, 5],
    "max_num_seqs": [2, 3],
    "max_num_batched_tokens": [2, 16],
    "scheduler_reserve_full_isl": [True, False],
}
HYBRID_NODES = NODES | {"kv_blocks": [4, 6], "max_num_seqs": [3], "state_blocks": [1]}


def nodes():
    for choices in (NODES, HYBRID_NODES):
        for values in product(*choices.values()):
            yield dict(zip(choices, values, strict=True))


def cases():
    for (policy, orders), sizes in product(POLICIES, nodes()):
        node = {"scheduling_policy": policy, **sizes}
        tokens = 2 * (node["kv_blocks"] - node.get("state_blocks", 0))
        fitting = [size for size in SIZES if sum(size) <= tokens]
        yield from product([node], product(fitting, repeat=3), orders, GAPS)


def run_case(node, sizes, priorities, gaps):
    world = World(block_size=2, swap_blocks=2, classes=CLASSES, **node)
    for index, ((prompt, output), gap) in enumerate(zip(sizes, (*gaps, 0), strict=True)):
        # The first and the last share their prefix.
        world.submit([index % 2] * prompt, output, priority=priorities[index])
        for _ in range(gap):
            world.step()
    world.drain()
    world.check_outputs()
    assert all(request.outcome == "length" for request in world.requests)
    return world.totals()
