"""The engine as its front end sees it, with bridges, and a shutdown or a failure at any step."""

import random
from array import array
from collections import Counter
from contextlib import suppress

import pytest

from kvplane.contract.record.segment import Segment
from kvplane.contract.settings import POLICIES
from kvplane.dataplane.engine.loop import Pace
from kvplane.dataplane.engine.server import EngineServer
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Abort, Submit
from kvplane.dataplane.protocol.submission import Submission
from support.recording import RecordedWorld, payloads
from support.world import CLASSES, MS, VOCABULARY, undisturbed


class FrontEnd:
    """Stands in for the link. It sends random traffic, and refuses a report that is out of turn."""

    def __init__(self, world, rng):
        self.closed, self.outcomes = False, Counter()
        self.unended, self._outputs = {}, {}
        self._world, self._rng, self._sent = world, rng, 0

    wake = None

    def receive(self, timeout_s):
        assert not (timeout_s != 0 and self.unended), "the engine sleeps on a request"
        rng, commands = self._rng, []
        self._world.now += 1
        while rng.random() < 0.4:
            self._sent += 1
            self._world.now += 1
            prompt = [0] * rng.randrange(5) + rng.choices(range(VOCABULARY), k=2)
            submission = Submission(
                f"r{self._sent}",
                array("i", prompt).tobytes(),
                rng.randint(1, 10),
                self._world.now,
                priority=rng.randrange(3),
                stop_token_ids=frozenset({0} if rng.random() < 0.3 else ()),
                deadline_ns=self._world.now + 9 * MS if rng.random() < 0.1 else None,
            )
            commands.append(Submit([self.unended.setdefault(submission.id, submission)]))
        if self.unended and rng.random() < 0.1:
            commands.append(Abort(rng.choice(list(self.unended))))
        self.closed = self._sent > 20 and rng.random() < 0.2
        return commands

    def send(self, report):
        self._outputs |= {name: [] for name in report.accepted}
        for name, token in zip(report.yielded, report.tokens, strict=True):
            self._outputs[name].append(token)
        for end in report.ends:
            asked, output = self.unended.pop(end.id), self._outputs.pop(end.id, [])
            assert output == undisturbed(array("i", asked.prompt), len(output))
            assert asked.stop_token_ids.isdisjoint(output[:-1])
            stopped = not asked.stop_token_ids.isdisjoint(output)
            assert (end.outcome == "stop") == stopped
            assert (end.outcome == "length") == (len(output) == asked.max_tokens and not stopped)
            self.outcomes[end.outcome] += 1


class DeviceError(Exception):
    pass


class Erratic(Pace):
    def __init__(self, rng, seen):
        super().__init__(async_scheduling=True)
        self._rng, self._seen = rng, seen

    def bridge(self, step, leased_steps):
        length = self._rng.choice([0, 1, 3, 8])
        return None if leased_steps > length else length

    def overlaps(self, step):
        if self._rng.random() < 0.02:
            self._seen.update(["failure on a bridge"] if step.on_bridge else [])
            raise DeviceError
        return self._rng.random() < 0.8 and super().overlaps(step)


def serve(folder, seed, policy):
    rng = random.Random(seed)
    world = RecordedWorld(
        folder,
        kv_blocks=rng.randint(9, 30),
        longest=18,
        swap_blocks=rng.choice([0, 30]),
        max_num_seqs=rng.randint(1, 5),
        max_num_batched_tokens=rng.choice([4, 16]),
        bounds=QueueBounds(max_num_queued_reqs=4),
        scheduling_policy=policy,
        classes=CLASSES,
    )
    front_end = FrontEnd(world, rng)
    server = EngineServer(
        world.engine, world.model, None, front_end, world.spool.spool_writer, audit_required=True
    )
    with suppress(DeviceError):
        server.serve(Erratic(rng, front_end.outcomes))
    return world, front_end


@pytest.mark.parametrize("policy", POLICIES)
def test_reports_come_in_order_and_a_shutdown_ends_each_request_once(tmp_path, policy):
    seen = Counter()
    for seed in range(20):
        world, front_end = serve(tmp_path / str(seed), seed, policy)
        assert front_end.unended == {}, seed
        assert world.ledger.free_blocks == world.ledger.kv_blocks, seed
        seen += front_end.outcomes
    outcomes = {"stop", "length", "aborted", "expired", "shed", "interrupted"}
    assert seen.keys() == {*outcomes, "failure on a bridge"}


@pytest.mark.parametrize("policy", POLICIES)
def test_an_entrys_load_leaves_out_what_later_steps_admit(tmp_path, policy):
    full = 0
    for seed in range(20):
        world, _ = serve(tmp_path / str(seed), seed, policy)
        slots = world.live.limits.max_num_seqs
        for payload in payloads(world.folder):
            entries = Segment.from_payload(payload).entries
            for entry in (entry for entry in entries if entry.HasField("step")):
                finished = sum(end.outcome in ("stop", "length") for end in entry.ends)
                assert entry.load.running + finished <= slots, seed
                full += entry.load.running == slots
    assert full > 20
