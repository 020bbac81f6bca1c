"""How many placements one scheduler core carries, with their gRPC calls and their audit.

A router's own client and recorder put the questions of placements.py to a real `kvplane scheduler`
with PostgreSQL, at a steady pace. A busy router asks about several requests in one call.

    python benchmarks/fleet/placement_load.py [--rounds 3]
"""

import argparse
import asyncio
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median

import psutil
from msgspec.structs import replace
from placements import CONVERSATIONS, SIZES, busy_fleet, request

sys.path.insert(0, str(Path(__file__).parents[1]))

from scheduler_load import cpu_s, stored_bytes

from kvplane.common.access import Access
from kvplane.common.terminal import aligned
from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.controlplane.placement import place
from kvplane.dataplane.audit import spool
from kvplane.dataplane.audit.shipper import Shipper
from kvplane.dataplane.router.flight import Flight
from kvplane.dataplane.router.recorder import Recorder
from kvplane.dataplane.scheduler_client.placements import Placements
from kvplane.dataplane.scheduler_client.replicas import Replicas
from support import postgres
from support.processes import Processes, eventually, kvplane

BATCHES = (1, 8)  # requests in a call
CALLS = 200
PAUSE_S = 0.002


async def route(client, recorder, view, batches):
    for batch in batches:
        question = view.question([view.ask([each]) for each in batch])
        placed = await client.place(question.snapshot, DEFAULT_CLASSES)
        assert not placed.fallback
        for row, each in enumerate(batch):
            recorder.note(placed, row, Flight(each))
        await asyncio.sleep(PAUSE_S)


def arrivals(nodes, batch, random):
    def arrival():
        made = request(random.randrange(nodes * CONVERSATIONS))
        return replace(made, id=f"cmpl-{random.getrandbits(128):032x}")

    return [[arrival() for _ in range(batch)] for _ in range(CALLS)]


def measure(processes, scheduler, client, view, batches):
    """Requests for each CPU second of the scheduler, and the bytes stored for each request."""
    watched = psutil.Process(scheduler.popen.pid)
    before_s = cpu_s(watched)
    bytes_before = stored_bytes(processes.db)
    writer = spool.SpoolWriter(processes.spool, 1 << 30, "router", "model", "revision")
    with closing(Recorder(writer)) as recorder:
        asyncio.run(route(client, recorder, view, batches))
    Shipper(processes.spool, scheduler.address, Access()).close()
    assert not processes.unshipped()
    requests = sum(map(len, batches))
    stored = stored_bytes(processes.db) - bytes_before
    return requests / (cpu_s(watched) - before_s), stored / requests


def run(processes, rounds):
    random = Random(0)
    views = {nodes: busy_fleet(nodes, random) for nodes in SIZES}
    results = {(nodes, batch): [] for nodes in SIZES for batch in BATCHES}
    scheduler = processes.scheduler()
    spool.prepare(processes.spool)
    with closing(Placements(place, Replicas(scheduler.address, Access()), 60)) as client:
        eventually(lambda: client.address)
        for _ in range(rounds):  # in turn, so that the machine's changes of speed hit all alike
            for (nodes, batch), found in results.items():
                batches = arrivals(nodes, batch, random)
                found.append(measure(processes, scheduler, client, views[nodes], batches))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        postgres.running() as server,
        tempfile.TemporaryDirectory() as folder,
        Processes(Path(folder)) as processes,
    ):
        processes.db = server.new_database()
        kvplane("db", "upgrade", "--db", processes.db).check_returncode()
        results = run(processes, args.rounds)
    rows = [["nodes", "requests a call", "requests/s a scheduler core", "stored bytes a request"]]
    for (nodes, batch), found in results.items():
        rows.append([f"{nodes:,}", str(batch), *map(summary, zip(*found, strict=True))])
    print(*aligned(rows), sep="\n")


def summary(values):
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


if __name__ == "__main__":
    main()
