"""How the work of one step grows with the number of waiting requests.

The engine runs a fake model with every slot taken, and decides each step in process. A step's
time is then all scheduling: snapshot, decision, safety check and ledger.
"""

import statistics
import time
from array import array

from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import POLICIES, Limits, PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.engine.decider import InProcess
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.engine.request import Submission
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.tools.simulation.cost_file import DEFAULT_COST
from kvplane.tools.simulation.fake_model import TimedModel

SLOTS, BLOCKS, BLOCK_SIZE = 256, 100_000, 16
DEPTHS = (100, 1000, 10_000)
ROUNDS, STEPS = 15, 20


def loaded_engine(policy, waiting):
    model = TimedModel(DEFAULT_COST, BLOCK_SIZE)
    engine = Engine(
        model,
        Ledger(Footprint(BLOCK_SIZE), BLOCKS, prefix_caching=True),
        Limits(BLOCKS, SLOTS, 2048, SLOTS),
        InProcess(decide, PolicySettings(policy, max_lease_steps=1)),
        max_model_len=8192,
        clock=model.clock,
    )
    for number in range(SLOTS + waiting):
        if number == SLOTS:
            while len(engine.waiting):
                engine.step()
        # The waiting are of three classes, none better than the running, so nobody is evicted.
        priority = 0 if number < SLOTS else number % 3
        prompt = array("i", [number] * 128).tobytes()
        engine.submit(Submission(str(number), prompt, 4096, model.now_ns, priority=priority))
    for _ in range(5 * STEPS):
        engine.step()
    return engine


def step_us(engine):
    started = time.process_time()
    for _ in range(STEPS):
        engine.step()
        engine.journal.take_turn()
    return (time.process_time() - started) / STEPS * 1e6


def main():
    print(f"Microseconds a step with {SLOTS} running, by waiting requests; medians of {ROUNDS}")
    for policy in POLICIES:
        engines = [loaded_engine(policy, depth) for depth in DEPTHS]
        rounds = [[step_us(engine) for engine in engines] for _ in range(ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        cells = [
            f"{depth}: {us:.0f}" + (f" ({us / before:.2f}x)" if before else "")
            for depth, us, before in zip(DEPTHS, medians, [0, *medians], strict=False)
        ]
        print(f"{policy:<9}", *cells, sep="   ")


if __name__ == "__main__":
    main()
