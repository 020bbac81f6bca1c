"""The audit of two nodes on one host, made by the real engine on a clock of its own."""

import hashlib

from support.recording import RecordedWorld
from support.world import CLASSES, MS

BUSY, QUIET = "gpu:8000", "gpu:8001"
LONG_TENANTS = [f"customer-production-eu-{team}-analytics-service-account" for team in ("ab", "ac")]
TRACE = "0af7651916cd43dd8448eb211c80319c"
HOUR_S = 3600


def named(name, kind="cmpl"):
    return f"{kind}-{hashlib.sha256(name.encode()).hexdigest()[:24]}"


ACME = [named(f"acme {number}", "chatcmpl") for number in range(150)]
FIRST_BURST = ACME[:40]  # more lanes than a screen holds
MARATHON, PATIENT, REFUSED, LOST = map(named, ("marathon", "patient", "refused", "lost"))
RUNNING, WAITING, CHOICES = map(named, ("running", "waiting", "choices"))
TOTAL = 165


def record(folder, url):
    """Three hours ago both nodes served. The quiet one died, and ran again three minutes ago."""

    def start(node, age_s, slots):
        place = {"node": node, "host": "gpu", "age_s": age_s, "turns_per_segment": 1}
        sizes = {"max_num_seqs": slots, "kv_blocks": 64, "prefix_caching": False}
        return RecordedWorld(folder / f"{node}-{age_s}", classes=CLASSES, **place, **sizes)

    _marathon(start(BUSY, 3 * HOUR_S, slots=1)).ship(url)
    _crowd(start(QUIET, 3 * HOUR_S, slots=2)).ship(url, seal=False)
    _unfinished(start(QUIET, 180, slots=1)).ship(url, seal=False)
    return url


def _marathon(world):
    """One request runs for 35 s without a wait, in steps of 2.5 s. Another waits for the last."""
    world.submit([0], 14, id=MARATHON, tenant="acme-eu", priority=2, trace_id=TRACE, alias="job-7")
    sample = world.model.sample

    def slowly(batch):
        sample(batch)
        world.now += 2500 * MS

    world.model.sample = slowly
    for _ in range(13):
        world.step()
    world.submit([0], 1, id=PATIENT, tenant="acme-eu", priority=2)
    world.step()
    world.model.sample = sample
    world.drain()
    return world


def _crowd(world):
    """Bursts of short requests, of which most wait, with the node idle in between."""
    for burst in (FIRST_BURST, *(ACME[first : first + 5] for first in range(40, 150, 5))):
        for request_id in burst:
            world.submit([0], 1, id=request_id, tenant="acme", priority=1)
        world.drain()
        world.now += 1500 * MS
    for tenant in ("chat", "chat", "chat", *LONG_TENANTS):
        world.submit([0], 1, id=named(f"other {len(world.requests)}"), tenant=tenant)
    for suffix in ("", "-1", "-10", "-11"):
        world.submit([0], 1, id=CHOICES + suffix)
    world.submit([0] * 200, 1, id=REFUSED, tenant="acme-eu")
    world.drain()
    world.submit([0], 50, id=LOST)
    world.step()
    return world


def _unfinished(world):
    world.submit([0], 50, id=RUNNING)
    world.submit([0], 50, id=WAITING)
    for _ in range(3):
        world.step()
    return world
