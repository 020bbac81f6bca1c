"""Sound snapshots and plans with a few values changed, as a faulty peer might send them."""

import os
import random
from collections import Counter

import numpy as np
import pytest

from kvplane.common.errors import MalformedError
from kvplane.contract import wire
from kvplane.contract.safety import safety_fault
from kvplane.contract.settings import POLICIES
from kvplane.controlplane.policy import decide
from kvplane.dataplane.scheduler_client.decider import Answer, InProcess
from support.world import CLASSES, MS, World

SEEDS = range(int(os.environ.get("ODD_MESSAGE_SEEDS", 6)))
EDGES = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 255, 256, 2**31 - 1, 2**31, 2**62, 2**63 - 1)


def places(message):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from places(inner)
        elif not isinstance(value, str):
            yield message, field.name


def spoil(message, rng):
    def odd(number):
        near = min(max(int(number) + rng.choice((-2, -1, 1, 2)), EDGES[0]), EDGES[-1])
        return near if rng.random() < 0.5 else rng.choice(EDGES)

    for owner, name in rng.sample([*places(message)], rng.choice((1, 1, 2, 3))):
        value = getattr(owner, name)
        if isinstance(value, bool):
            setattr(owner, name, not value)
        elif isinstance(value, int):
            setattr(owner, name, odd(value))
        elif not isinstance(value, bytes):
            value.append(odd(1))
        elif not value or len(value) % 8 or rng.random() < 0.1:
            setattr(owner, name, rng.choice((b"", value[:-3], value + bytes(8))))
        else:
            column = np.frombuffer(value, "<i8").copy()
            column[row] = odd(column[row := rng.randrange(len(column))])
            setattr(owner, name, column.tobytes())
    return message


class Busy(World):
    """Too many requests for its pool, with shared prefixes, classes and tenants."""

    def __init__(self, rng, policy):
        super().__init__(
            kv_blocks=20,
            waiting_window=rng.choice((1, 4)),
            swap_blocks=rng.choice((0, 6)),
            windows=rng.choice(((0,), (0, 4))),
            scheduling_policy=policy,
            classes=CLASSES,
            fair_shares=rng.random() < 0.5,
            aging_ns=rng.choice((0, 9 * MS)),
            scheduler_reserve_full_isl=rng.random() < 0.5,
        )
        self.rng, self.seen = rng, Counter()

    def run(self):
        for _ in range(15):
            prompt = [0] * self.rng.randrange(7) + self.rng.choices(range(3), k=3)
            tier = self.rng.choice(self.settings.classes).name
            self.submit(prompt, 6, service_tier=tier, tenant=self.rng.choice("ab"))
            self.step()
        self.drain()
        self.check_outputs()
        return self.seen


class OddSnapshots(Busy):
    def __call__(self, snapshot):
        for _ in range(5):
            try:
                odd = wire.decode_snapshot(spoil(wire.encode_snapshot(snapshot), self.rng))
            except MalformedError:
                self.seen["refused"] += 1
            else:
                wire.encode_plan(decide(odd, self.settings))
                self.seen["taken"] += 1
        return super().__call__(snapshot)


class OddPlans(Busy):
    def __call__(self, snapshot):
        """As a node does, it keeps the settings of a plan that it takes, for its own decisions."""
        own = InProcess(decide, self.settings)(snapshot)
        try:
            plan = wire.decode_plan(spoil(wire.encode_plan(own.plan), self.rng))
        except MalformedError:
            plan = None
        if plan is None or safety_fault(snapshot, plan):
            self.seen["refused"] += 1
            return own
        self.seen["taken"] += 1
        self.settings = plan.policy
        return Answer(plan)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", [OddSnapshots, OddPlans])
def test_an_odd_message_is_refused_or_harmless(kind, policy):
    seen = Counter()
    for seed in SEEDS:
        print("seed", seed)
        seen += kind(random.Random(seed), policy).run()
    assert min(seen["refused"], seen["taken"]) > 50
