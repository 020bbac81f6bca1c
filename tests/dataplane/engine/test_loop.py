"""The engine's loop as its front end sees it, with bridges, and a shutdown at any step."""

import random
from array import array
from collections import Counter
from unittest import mock

import pytest

from kvplane.contract.settings import POLICIES
from kvplane.dataplane.engine.bridge import Lateness
from kvplane.dataplane.engine.loop import Loop
from kvplane.dataplane.engine.requests.grammar_wait import Intake
from kvplane.dataplane.protocol.limits import QueueBounds
from kvplane.dataplane.protocol.messages import Abort
from kvplane.dataplane.protocol.submission import Submission
from support.recording import RecordedWorld
from support.world import CLASSES, MS, VOCABULARY, undisturbed


class FrontEnd:
    """Stands in for the link. It sends random traffic, and refuses a report that is out of turn."""

    def __init__(self, world, rng):
        self.closed, self.outcomes = False, Counter()
        self.unended, self._outputs = {}, {}
        self._world, self._rng, self._sent = world, rng, 0

    def receive(self, wait):
        assert not (wait and self.unended), "the engine sleeps on a request"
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
            commands.append(self.unended.setdefault(submission.id, submission))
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
    front_end, intake = FrontEnd(world, rng), Intake(world.engine, None, None)
    loop = Loop(world.engine, intake, front_end, world.spool, audit_required=True, asks_ahead=True)
    with mock.patch.object(Lateness, "bridge", side_effect=lambda _: rng.choice([0, 1, 3, 8])):
        loop.run()
    return world, front_end


@pytest.mark.parametrize("policy", POLICIES)
def test_reports_come_in_order_and_a_shutdown_ends_each_request_once(tmp_path, policy):
    seen = Counter()
    for seed in range(20):
        world, front_end = serve(tmp_path / str(seed), seed, policy)
        assert front_end.unended == {}, seed
        assert world.engine.ledger.free_blocks == world.engine.limits.kv_blocks, seed
        seen += front_end.outcomes + Counter(shutdown_on_a_bridge=bool(world.engine._bridge))
    outcomes = {"stop", "length", "aborted", "expired", "shed", "interrupted"}
    assert seen.keys() == {*outcomes, "shutdown_on_a_bridge"}
