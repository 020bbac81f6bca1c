"""What a placement costs in fleets of 4, 64 and 1,000 busy nodes, in one core's time.

Every node caches a shared system prompt, and some conversations of its own. Each request has 3,300
tokens, and continues one of those.
"""

import time
from random import Random
from statistics import median

import numpy as np

from kvplane.common.terminal import aligned
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import DEFAULT_CLASSES, Limits, PolicySettings
from kvplane.controlplane.placement import place
from kvplane.dataplane.protocol.cache_events import Stored
from kvplane.dataplane.protocol.load import Load, Owed
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.prefix_hashes import landmark_hashes
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.view import FleetView
from kvplane.tools.simulator.cost_file import DEFAULT_COST

SIZES = (4, 64, 1000)
CONVERSATIONS = 4  # on each node
ROUNDS = 7
REQUESTS = 64  # in a round
LIMITS = Limits(kv_blocks=28_125, max_num_seqs=256, max_num_batched_tokens=2048, waiting_window=256)


def request(conversation):
    prompt = np.repeat(np.array([0, 1 + conversation], np.int32), [1024, 2276])
    return Submission(id=str(conversation), prompt=prompt.tobytes(), max_tokens=2048, arrived_ns=1)


def busy_fleet(nodes, random):
    view = FleetView(seed=0)
    ready = Ready(32_768, 0, frozenset(), 16, LIMITS.kv_blocks, 256, DEFAULT_CLASSES)
    for number in range(nodes):
        key = str(number)
        streams = random.randrange(40, 100)
        load = Load(
            serial=1,
            limits=LIMITS,
            footprint=Footprint(16),
            prefix_caching=True,
            cost=DEFAULT_COST,
            free_blocks=LIMITS.kv_blocks - 200 * streams,
            running=streams,
            streams=streams,
            context_tokens=3200 * streams,
            queues=tuple(Owed(priority, 1, 3300, 900, 2 * 10**6, 1, 207) for priority in (1, 2)),
        )
        view.add(key, ready)
        view.note_load(key, load)
        for conversation in range(number * CONVERSATIONS, (number + 1) * CONVERSATIONS):
            cached = request(conversation)
            hashes = landmark_hashes(cached.scope, cached.prompt, [16])
            view.note_cache(key, [Stored(None, list(hashes.values()), b"")])
    return view


def microseconds_each(function, inputs):
    started = time.process_time()
    outputs = list(map(function, inputs))
    return (time.process_time() - started) * 1e6 / len(inputs), outputs


def one_round(view, requests):
    settings = PolicySettings()
    viewing, snapshots = microseconds_each(
        lambda each: view.question([view.ask([each])]).snapshot, requests
    )
    placing, _ = microseconds_each(lambda snapshot: place(snapshot, settings), snapshots)
    return viewing, placing


def main():
    random = Random(0)
    views = {nodes: busy_fleet(nodes, random) for nodes in SIZES}
    rounds = {nodes: [] for nodes in SIZES}
    for _ in range(ROUNDS):  # in turn, so that the machine's changes of speed hit all alike
        for nodes, view in views.items():
            requests = [request(random.randrange(nodes * CONVERSATIONS)) for _ in range(REQUESTS)]
            rounds[nodes].append(one_round(view, requests))
    rows = [["nodes", "view, µs", "place, µs", "places a second"]]
    for nodes, times in rounds.items():
        parts = list(zip(*times, strict=True))
        cells = [f"{median(part):.0f} ({min(part):.0f} to {max(part):.0f})" for part in parts]
        rows.append([f"{nodes:,}", *cells, f"{1e6 / median(parts[1]):,.0f}"])
    print(*aligned(rows), sep="\n")


if __name__ == "__main__":
    main()
