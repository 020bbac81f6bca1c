"""The scheduling work of one step: against vLLM's, and by the number of waiting requests.

The engine runs a fake model with every slot taken, and decides each step in process. A step's
time is then all scheduling: snapshot, decision, safety check and ledger.
"""

import os
import statistics
import subprocess
import time
from array import array
from pathlib import Path

from machine import cpu_model
from tables import spread, table

import kvplane
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import POLICIES, Limits, PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.scheduler_client.decider import InProcess
from kvplane.tools.simulator.cost_file import DEFAULT_COST
from kvplane.tools.simulator.simulated_model import TimedModel
from kvplane.tools.simulator.simulator import Stepper

SLOTS, BLOCKS, BLOCK_SIZE = 256, 300_000, 16
DEPTHS = (100, 1000, 10_000)
ROUNDS, STEPS = 15, 32


class NoModel(TimedModel):
    """It does nothing for each row, since the time of vLLM's model is left out too."""

    def draw(self, batch):
        return [1] * batch.work.samples


def loaded_engine(policy, waiting, slots=SLOTS, tenants=1):
    model = NoModel(DEFAULT_COST, BLOCK_SIZE)
    engine = Engine(
        model,
        Ledger(Footprint(BLOCK_SIZE), BLOCKS, prefix_caching=True),
        Limits(BLOCKS, slots, 2048, slots),
        InProcess(decide, PolicySettings(policy, max_lease_steps=1)),
        max_model_len=8192,
        clock=model.clock,
    )
    stepper = Stepper(engine)
    for number in range(slots + waiting):
        if number == slots:
            while len(engine.requests.waiting):
                stepper.step()
        # The waiting are of three classes, none better than the running, so nobody is evicted.
        priority = 0 if number < slots else number % 3
        prompt = array("i", [number] * 128).tobytes()
        fields = {"priority": priority, "tenant": str(number % tenants)}
        engine.requests.submit(Submission(str(number), prompt, 4096, model.now_ns, **fields))
    for _ in range(slots // 2):
        stepper.step()
    return stepper


def step_us(stepper):
    started = time.process_time()
    for _ in range(STEPS):
        stepper.step()
    return (time.process_time() - started) / STEPS * 1e6


def run() -> str:
    rows = []
    for policy in POLICIES:
        engines = [loaded_engine(policy, depth) for depth in DEPTHS]
        engines.append(loaded_engine(policy, DEPTHS[-1], tenants=DEPTHS[-1]))
        rounds = [[step_us(engine) for engine in engines] for _ in range(ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        rows.append([f"`{policy}`", *(f"{us / medians[0]:.2f}" for us in medians)])
    header = ["Policy", *(f"{depth:,} waiting" for depth in DEPTHS), "Each of its own tenant"]
    return f"{table(header, rows)}\n\n{ROUNDS} rounds on {cpu_model()}."


def against_vllm(python: Path) -> str:
    script = Path(__file__).parent / "capacity/vllm_step_work.py"
    roots = os.pathsep.join(str(Path(folder).parent) for folder in kvplane.__path__)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    rows = []
    with subprocess.Popen(
        [python, script], env=os.environ | {"PYTHONPATH": roots}, **pipes
    ) as vllm:
        for running in (256, 1024):
            engine, ours, theirs = loaded_engine("priority", 0, running), [], []
            for _ in range(ROUNDS):
                print(running, file=vllm.stdin)
                theirs.append(next(float(line[3:]) for line in vllm.stdout if line[:3] == "us "))
                ours.append(step_us(engine))
            ratio = statistics.median(theirs) / statistics.median(ours)
            rows.append([f"{running:,}", spread(ours), spread(theirs), f"**{ratio:.1f}**"])
    ask = "from importlib.metadata import version; print(version('vllm'))"
    release = subprocess.check_output([python, "-c", ask], text=True).strip()
    header = ["Running", "kvplane, µs", f"vLLM {release}, µs", "Times faster"]
    return f"{table(header, rows)}\n\n{ROUNDS} rounds on {cpu_model()}."
