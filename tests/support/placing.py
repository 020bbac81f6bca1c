"""A router's view of made-up nodes, with `place` behind it."""

import time
from itertools import count
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from kvplane.contract.fleet import NO_ROW, Role, Why
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import DEFAULT_CLASSES, Limits, PolicySettings
from kvplane.controlplane.placement import place
from kvplane.dataplane.protocol.cache_events import Stored
from kvplane.dataplane.protocol.load import Load, Owed
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.protocol.prefix_hashes import landmark_hashes
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.router.view import FleetView
from kvplane.dataplane.scheduler_client.placements import Placed
from kvplane.tools.simulator.cost_file import DEFAULT_COST

POOL = 4000
IDLE = Load(
    serial=1,
    limits=Limits(POOL, 64, 2048, 64),
    footprint=Footprint(16),
    prefix_caching=True,
    cost=DEFAULT_COST,
    free_blocks=POOL,
)
_ids = count()


def request(tokens=1000, text=None, output=0, **fields):
    """Requests with the same `text` share a prefix."""
    number = next(_ids)
    prompt = np.full(tokens, 1000 + number if text is None else text, np.int32)
    fields = {"max_tokens": 2000, "output": bytes(4 * output)} | fields
    return Submission(id=str(number), prompt=prompt.tobytes(), arrived_ns=1, **fields)


def queue(tokens, priority=0):
    return Owed(priority, 1, tokens, tokens, 0, 1, tokens // 16)


class Fleet:
    def __init__(self, names="ab", roles=(), seed=0, **load):
        self.view = FleetView(seed)
        self._serials = count(1)
        for name in names:
            ready = Ready(10**5, 10, frozenset(), 16, POOL, 64, DEFAULT_CLASSES, node_name=name)
            self.view.add(name, ready, dict(roles).get(name, Role.BOTH))
            self.report(name, **load)

    def report(self, name, routers=1, **load):
        self.view.note_load(name, replace(IDLE, serial=next(self._serials), **load), routers)

    def cache(self, name, submission):
        hashes = landmark_hashes(submission.scope, submission.prompt, [16])
        self.view.note_cache(name, [Stored(None, list(hashes.values()), b"")])

    def place_all(self, submissions, send=False, **how):
        asks = [self.view.ask([each], **how) for each in submissions]
        snapshot, keys = self.view.question(asks)
        rows = place(snapshot, PolicySettings()).rows
        answers = []
        for at, ask in enumerate(asks):
            answer = SimpleNamespace(**{k: int(v[at]) for k, v in rows._asdict().items()})
            answer.node = None if answer.node == NO_ROW else keys[answer.node]
            answer.why = Why(answer.why)
            answers.append(answer)
            if send:
                self.view.note_sent(answer.node, ask, answer.cached_tokens)
        return answers

    def place(self, submission, **how):
        return self.place_all([submission], **how)[0]


async def in_process(snapshot, classes):
    """In the place of a router's client of the scheduler."""
    return Placed(
        snapshot=snapshot,
        placement=place(snapshot, PolicySettings(classes=classes)),
        fallback=False,
        asked_ns=time.monotonic_ns(),
        latency_ns=0,
    )


class Unrecorded:
    """In the place of a router's recorder."""

    def note(self, *_, **__):
        pass

    note_end = note_delivery = note
