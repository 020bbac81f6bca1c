"""A short run with an eviction, written to a spool as a node would."""

from kvplane.contract import segment
from kvplane.dataplane.audit import spool
from support.world import World


def eventful_world():
    world = World(kv_blocks=6, max_num_seqs=2, prefix_caching=False)
    world.submit([0] * 5, 6, id="background", priority=5, alias="mine")
    world.step()
    world.step()
    world.submit([1] * 8, 2, id="urgent", alias="mine")
    world.submit([1] * 20, 2, id="huge")
    world.drain()
    return world


def writer(folder, max_bytes=1 << 30):
    spool.prepare(folder)
    return spool.SpoolWriter(folder, max_bytes, node="node-a", model="tiny", revision="abc123")


def record(folder, turns, turns_per_segment=3):
    spooler = writer(folder)
    for count, turn in enumerate(turns, 1):
        assert spooler.append(turn)
        if count % turns_per_segment == 0:
            spooler.close_segment()
    spooler.close_segment()
    return payloads(folder)


def payloads(folder):
    return [segment.compress(path.read_bytes()) for path in spool.segments(folder)]
