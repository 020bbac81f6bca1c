"""How well does the simulator predict a real node?

Each round calibrates, replays a workload against `kvplane serve`, and simulates the same. The
workload has Poisson arrivals and log-normal lengths; calibration sees neither. Rounds alternate
the two, because a shared machine's speed drifts.
"""

import argparse
import asyncio
import json
import random
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from workloads import store

from kvplane.contract.settings import PolicySettings
from kvplane.tools.simulator.attainment import Scoreboard
from kvplane.tools.simulator.real_node import Stream, real_node
from kvplane.tools.traces.trace import NS_PER_S
from kvplane.tools.traces.trace_file import read_trace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICY = "--scheduling-policy=fcfs"


def kvplane(*args):
    command = [sys.executable, "-m", "kvplane.tools", *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_workload(path, requests, rate, seed):
    draw, lines, at_s = random.Random(seed), ["timestamp_s,prompt_tokens,output_tokens"], 0.0
    for _ in range(requests):
        prompt_tokens = min(1500, round(200 * draw.lognormvariate(0, 0.7)))
        output_tokens = min(300, 2 + round(48 * draw.lognormvariate(0, 0.6)))
        lines.append(f"{at_s:.6f},{prompt_tokens},{output_tokens}")
        at_s += draw.expovariate(rate)
    path.write_text("\n".join(lines))


async def replay(node, trace):
    """Send the trace to the node. Give its scoreboard, and its end in nanoseconds."""
    began_ns, streams = time.monotonic_ns(), []
    for row in trace:
        await asyncio.sleep((began_ns + row.arrival_ns - time.monotonic_ns()) / NS_PER_S)
        streams.append(Stream(node, row.prompt_tokens, row.output_tokens))
    scoreboard = Scoreboard(trace, PolicySettings().classes)
    for row, stream in zip(trace, streams, strict=True):
        await stream.reach(row.output_tokens + 1)
        times_ns = stream.token_times_ns
        assert len(times_ns) == row.output_tokens
        scoreboard.note_completed(row, times_ns[0] - began_ns, times_ns[-1] - began_ns)
    return scoreboard, max(stream.token_times_ns[-1] for stream in streams) - began_ns


async def measure(node, trace):
    await Stream(node, 1024, 8).reach(9)  # warms up
    scoreboard, ended_ns = await replay(node, trace)
    output_tokens = sum(row.output_tokens for row in trace)
    return figures(output_tokens * NS_PER_S / ended_ns, *scoreboard.overall())


def compare(rate, real, simulated):
    errors = {name: simulated[name] / value - 1 for name, value in real.items()}
    for name, error in errors.items():
        sides = f"real {real[name]:.4g}, simulated {simulated[name]:.4g}"
        print(f"{rate:g}/s {name}: {sides} ({error:+.1%})")
    return {"real": real, "simulated": simulated, "error": errors}


def figures(throughput, ttft_s, tpot_s):
    return {"tokens_per_s": throughput, "p50_ttft_s": ttft_s["p50"], "p50_tpot_s": tpot_s["p50"]}


def one_round(args, number, folder):
    cost = folder / "cost.json"
    print(kvplane("calibrate", args.model, "--output", cost, "--duration", args.duration))
    result = {"cost": json.loads(cost.read_text()), "rates": {}}
    with real_node(args.model, [POLICY]) as node:
        for rate in args.rates:
            trace = folder / f"{rate}.csv"
            write_workload(trace, args.requests, rate, seed=number)
            result["rates"][rate] = {"real": asyncio.run(measure(node, read_trace(trace)))}
    for rate, sides in result["rates"].items():
        run = json.loads(
            kvplane("simulate", folder / f"{rate}.csv", "--cost", cost, POLICY, "--json")
        )
        simulated = figures(run["output_tokens_per_s"], run["ttft_s"], run["tpot_s"])
        sides |= compare(rate, sides["real"], simulated)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("--rates", nargs="+", type=float, default=[1.0, 8.0], help="requests a second")
    add("--requests", type=int, default=40, help="at each rate")
    add("--duration", type=float, default=40, help="of each calibration, in seconds")
    add("--rounds", type=int, default=3)
    add("--output", type=Path, help="store the results here, as JSON")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        rounds = [one_round(args, number, Path(folder)) for number in range(args.rounds)]
    for rate in args.rates:
        for name in rounds[0]["rates"][rate]["error"]:
            errors = [result["rates"][rate]["error"][name] for result in rounds]
            spread = f"{min(errors):+.1%} to {max(errors):+.1%}"
            print(f"{rate:g}/s {name}: median error {statistics.median(errors):+.1%} ({spread})")
    if args.output:
        command = shlex.join(["python", "benchmarks/capacity/prediction.py", *sys.argv[1:]])
        store(args.output, {"command": command, "rounds": rounds})


if __name__ == "__main__":
    main()
