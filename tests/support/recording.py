"""Runs of the real engine, written to a spool as a node would."""

import random
import time
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

from kvplane.contract.cost import StepCost
from kvplane.contract.record import segment
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.dataplane.audit import spool
from kvplane.dataplane.engine.records.entries import EntryWriter
from kvplane.dataplane.protocol.limits import QueueBounds
from support.machine import LAYER_GROUPS
from support.world import CLASSES, MS, VOCABULARY, World, picture

# 1 ms, a quarter for each token, and one more for each that is encoded.
COST = StepCost(base_ps=1000 * MS, token_ps=250 * MS, encode_ps=1000 * MS)
DRAFT_NS = MS // 20


class RecordedWorld(World):
    """Steps take what COST says, plans take `plan_ns`, and each turn goes to a spool at once."""

    def __init__(self, folder, *, age_s=60, plan_ns=0, turns_per_segment=3, **world):
        place = {name: world.pop(name) for name in ("node", "host", "seat") if name in world}
        super().__init__(cost=COST, **world)
        self.folder, self.plan_ns, self.turns_per_segment = folder, plan_ns, turns_per_segment
        self.now = 1000 * MS
        sample = self.model.sample

        def take_time(batch):
            sample(batch)
            self.now += COST.step_ns(batch.work)

        self.model.sample = take_time
        if self.drafter:
            propose = self.drafter.propose

            def take_time_to_draft(asks):
                self.now += DRAFT_NS
                return propose(asks)

            self.drafter.propose = take_time_to_draft
        offset_ns = time.time_ns() - age_s * 10**9 - self.now
        self._time = SimpleNamespace(
            monotonic_ns=lambda: self.now, time_ns=lambda: self.now + offset_ns
        )
        self.spool = writer(folder, **place)
        self.write("register", self.live)

    def __call__(self, snapshot):
        self.now += self.plan_ns
        return super().__call__(snapshot)

    def write(self, method, *args):
        with mock.patch.object(spool, "time", self._time):
            return getattr(self.spool, method)(*args)

    def step(self, meanwhile=None, bridge=0, overlap=True):
        turn = super().step(meanwhile, bridge, overlap)
        self.now -= MS
        if turn:
            self.write("append", turn)
        if len(self.turns) % self.turns_per_segment == 0:
            self.write("close_segment")
        return turn

    def ship(self, db_url, seal=True):
        self.write("seal" if seal else "close_segment")
        with closing(Database(db_url, create=True)) as database:
            database.upgrade()
            for payload in payloads(self.folder):
                store(database, payload)
        for path in spool.segments(self.folder):
            path.unlink()
        return self


def eviction(folder, **options):
    """`urgent` evicts `background`, `huge` is refused, and `background` is slow to read."""
    world = RecordedWorld(folder, kv_blocks=6, max_num_seqs=2, prefix_caching=False, **options)
    mine = {"alias": "mine", "tenant": "acme", "trace_id": "ab" * 16}
    world.submit([0] * 5, 6, id="background", priority=5, asked_priority=1, **mine)
    world.step()
    world.step()
    world.submit([1] * 8, 2, id="urgent", alias="mine")
    world.submit([1] * 20, 2, id="huge")
    world.drain()
    world.write("note_delivery", "background", 3 * MS)
    return world


def busy(
    folder, seed, policy, asks_ahead, bridge=0, *, kind=RecordedWorld, drains=True, state=0, **more
):
    """Random traffic with shared prefixes, follow-up turns, stops, aborts and overload.

    With an `encoder_budget`, half of the prompts have images.
    """
    rng = random.Random(seed)
    windows = LAYER_GROUPS[0] if bridge else rng.choice(LAYER_GROUPS)
    world = kind(
        folder,
        plan_ns=rng.choice([0, MS // 10]),
        turns_per_segment=20,
        windows=windows,
        state_blocks=state,
        kv_blocks=rng.randint(9, 14) * len(windows) + 4 * state,
        longest=18,
        swap_blocks=rng.choice([0, 30]),
        max_num_seqs=rng.randint(2, 5),
        max_num_batched_tokens=rng.choice([4, 16]),
        prefill_schedule_interval=rng.choice([1, 1, 3]),
        scheduler_reserve_full_isl=rng.random() < 0.5,
        fair_shares=rng.random() < 0.3,
        bounds=QueueBounds(max_num_queued_reqs=5),
        scheduling_policy=policy,
        classes=CLASSES,
        **more,
    )

    def images(prompt):
        if "encoder_budget" not in more or rng.random() < 0.5:
            return ()
        starts = [start for start in range(0, len(prompt) - 1, 2) if rng.random() < 0.7]
        return tuple(picture(start, 2, rng.randrange(4)) for start in starts)

    def traffic():
        while rng.random() < 0.35:
            done = [r.account.tokens.tolist() for r in world.requests if r.outcome]
            start = rng.choice(done)[:10] if done and rng.random() < 0.4 else [0] * rng.randrange(4)
            prompt = start + rng.choices(range(VOCABULARY), k=rng.randint(1, 3))
            world.submit(
                prompt,
                rng.randint(1, 7),
                id=f"{seed}/{len(world.requests)}",
                priority=rng.randrange(3),
                tenant=rng.choice("ab"),
                stop_token_ids=frozenset({0} if rng.random() < 0.3 else ()),
                deadline_ns=world.now + 15 * MS if rng.random() < 0.1 else None,
                images=images(prompt),
            )
        if world.live.unended and rng.random() < 0.05:
            world.live.abort(rng.choice(list(world.live.unended)))

    for _ in range(80):
        if world.takes_commands:
            traffic()
        world.step(traffic if asks_ahead else None, bridge, overlap=rng.random() < 0.8)
    if drains:
        world.drain()
        world.step()
    return world


def eventful_world():
    world = World(kv_blocks=6, max_num_seqs=2, prefix_caching=False)
    world.submit([0] * 5, 6, id="background", priority=5, alias="mine")
    world.step()
    world.step()
    world.submit([1] * 8, 2, id="urgent", alias="mine")
    world.submit([1] * 20, 2, id="huge")
    world.drain()
    return world


class Writer:
    """A spool that takes turns. Until `register` names the requests, it shows an idle node."""

    def __init__(self, spool_writer):
        self.spool_writer = spool_writer
        self._entries = EntryWriter(spool_writer, World().live)

    def __getattr__(self, name):
        return getattr(self.spool_writer, name)

    def register(self, requests):
        self._entries = EntryWriter(self.spool_writer, requests)
        self._entries.register()

    def append(self, turn):
        return self._entries.append(turn)


def writer(folder, max_bytes=1 << 30, node="node-a", **place):
    spool.prepare(folder)
    return Writer(spool.SpoolWriter(folder, max_bytes, node, "tiny", "abc123", **place))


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
