"""The test of prediction.py, for a machine whose speed drifts from minute to minute.

On one node, the ramps of a calibration take turns with short bursts of the workload, so that
both meet the same drift. The cost is still fitted to the ramps alone.
"""

import argparse
import asyncio
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from prediction import MODEL, compare, figures, replay, write_workload
from workloads import store

from kvplane.app.cli.commands.simulate import simulated_node
from kvplane.app.cli.main import parse
from kvplane.dataplane.engine.cost_meter import fit_step_cost
from kvplane.tools.simulator.attainment import percentiles
from kvplane.tools.simulator.cost_file import CostFile, write_cost_file
from kvplane.tools.simulator.real_node import real_node
from kvplane.tools.simulator.simulator import simulate
from kvplane.tools.simulator.step_timing import NODE_FLAGS, StepTimer
from kvplane.tools.traces.trace import NS_PER_S
from kvplane.tools.traces.trace_file import read_trace

REQUESTS_AT_RATE = {1.0: 5, 8.0: 8}  # in one burst
RAMP_S = 3


async def take_turns(node, turns, folder):
    timer, bursts = StepTimer(node, temperature=0), {rate: [] for rate in REQUESTS_AT_RATE}
    await timer.warm_up()
    for turn in range(turns):
        for rate, requests in REQUESTS_AT_RATE.items():
            await timer.ramp(RAMP_S)
            write_workload(folder / "burst.csv", requests, rate, seed=f"{turn} {rate}")
            trace = read_trace(folder / "burst.csv")
            bursts[rate].append((trace, await replay(node, trace)))
    return timer.samples, bursts


def pooled(runs, output_tokens):
    """The figures of several runs, each a scoreboard and its end in nanoseconds."""
    latencies = [s.latencies_ns(index) for s, _ in runs for index in range(len(s.classes))]
    ttft_s, tpot_s = (
        percentiles([ns for values in kind for ns in values])
        for kind in zip(*latencies, strict=True)
    )
    return figures(output_tokens * NS_PER_S / sum(ns for _, ns in runs), ttft_s, tpot_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--output", type=Path, help="store the results here, as JSON")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        with real_node(args.model, NODE_FLAGS) as real:
            samples, bursts = asyncio.run(take_turns(real, args.turns, Path(folder)))
        cost, path = asdict(fit_step_cost(samples)), Path(folder, "cost.json")
        write_cost_file(CostFile(pool_tokens=real.pool_tokens, **cost), path)
        flags = ["simulate", "burst.csv", f"--cost={path}", *NODE_FLAGS]
        node = simulated_node(parse(flags))
    rates = {}
    for rate, replays in bursts.items():
        runs = [simulate(trace, node) for trace, _ in replays]
        tokens = sum(run.output_tokens for run in runs)
        simulated = pooled([(run.scoreboard, run.ended_ns) for run in runs], tokens)
        rates[rate] = compare(rate, pooled([run for _, run in replays], tokens), simulated)
    if args.output:
        script = "benchmarks/capacity/prediction_interleaved.py"
        command = shlex.join(["python", script, *sys.argv[1:]])
        store(args.output, {"command": command, "cost": cost, "rates": rates})


if __name__ == "__main__":
    main()
