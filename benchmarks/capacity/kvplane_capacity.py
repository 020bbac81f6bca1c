"""Measures kvplane's simulated capacity, stores it in kvplane.json, and compares it with vLLM's.

Flags that are not listed here go to `kvplane simulate`, alike for every workload. Nothing is
cached: stored figures serve only as first guesses.
"""

import argparse
import gc
import shlex
import statistics
import sys
import time
from dataclasses import replace

from workloads import HERE, PARTS, WORKLOADS, add_selection, class_figures, load, store

from kvplane.app.cli.commands.simulate import simulated_node
from kvplane.app.cli.main import parse
from kvplane.common.terminal import aligned
from kvplane.common.words import duration
from kvplane.tools.simulator.capacity import find_capacity
from kvplane.tools.simulator.simulator import simulate
from kvplane.tools.traces.trace import at_rate

RESULTS = HERE / "kvplane.json"
SCRIPT = "python benchmarks/capacity/kvplane_capacity.py TRACES"


def node_for(workload, traces, flags):
    command = ["simulate", workload.file, *flags, f"--kv-blocks={workload.kv_blocks}"]
    node = simulated_node(parse(command))
    return replace(node, policy=replace(node.policy, classes=workload.classes(traces)))


def measure(trace, node, guess, label):
    figures = {0.0: {}}

    def sustains(rate):
        started = time.process_time()
        run = simulate(at_rate(trace, rate), node, stop_when_lost=True)
        scoreboard = run.scoreboard
        figures[rate] = {
            "steps": run.steps,
            "preemptions": run.preemptions,
            "swaps": run.swaps,
            "classes": class_figures(scoreboard),
        }
        shares = " ".join(f"{report.attainment:.1%}" for report in scoreboard.by_class().values())
        verdict = "sustained" if scoreboard.sustained else f"lost after {scoreboard.ended} ends"
        took_s = time.process_time() - started
        print(f"{label} at {rate}: {verdict}, {shares} ({took_s:.0f} s)", file=sys.stderr)
        return scoreboard.sustained

    capacity = find_capacity(sustains, guess)
    return {"capacity": capacity, **figures[capacity]}


def capacity_table(ours, theirs, part):
    rows = [[part, "kvplane", "vLLM defaults", "vLLM best", "by", "ratio", "in hindsight", "ratio"]]
    ratios = []
    for name, parts in ours.items():
        mine, best = parts[part]["capacity"], theirs[name]["best"][part]["capacity"]
        defaults = theirs[name]["defaults"][part]["capacity"]
        hindsight = max(best, theirs[name].get("hindsight", {}).get(part, {}).get("capacity", 0))
        configuration = "/".join(map(str, theirs[name]["best"]["configuration"].values()))
        ratios.append((mine / best, mine / hindsight))
        rows.append([name, f"{mine:g}", f"{defaults:g}", f"{best:g}", configuration])
        rows[-1] += [f"{mine / best:.2f}", f"{hindsight:g}", f"{mine / hindsight:.2f}"]
    means = [statistics.geometric_mean(r) if all(r) else 0 for r in zip(*ratios, strict=True)]
    label = f"geometric mean of {len(ratios)}"
    return [*rows, [label, "", "", "", "", f"{means[0]:.2f}", "", f"{means[1]:.2f}"]]


def tail_table(ours, theirs, part):
    headings = ["attained", "p99 TTFT", "p99 TPOT"]
    rows = [["at capacity", *(f"{who} {h}" for who in ("vLLM", "kvplane") for h in headings)]]
    for name, parts in ours.items():
        for class_name, mine in parts[part].get("classes", {}).items():
            row = [f"{name}, {class_name}"]
            for side in (theirs[name]["best"][part]["classes"][class_name], mine):
                tails = (duration(side[latency]["p99"]) for latency in ("ttft_s", "tpot_s"))
                row += [f"{side['attainment']:.1%}", *tails]
            rows.append(row)
    return rows


def print_comparison(stored, theirs):
    print(f"Simulated capacity in requests a second, by: {stored['command']}")
    for part in PARTS:
        measured = {n: parts for n, parts in stored["workloads"].items() if part in parts}
        if measured:
            for table in (capacity_table, tail_table):
                print("", *aligned(table(measured, theirs, part)), sep="\n")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_selection(parser)
    add = parser.add_argument
    add("--scheduling-policy", default="slo", help="(default: %(default)s)")
    add("--guess", nargs="+", default=[], metavar="WORKLOAD[/PART]=RATE", help="where to start")
    add("--show", action="store_true", help="print the stored results, and measure nothing")
    args, other_flags = parser.parse_known_args()
    guesses = {where: float(rate) for where, rate in (text.split("=") for text in args.guess)}
    flags = [f"--scheduling-policy={args.scheduling_policy}", *other_flags]
    theirs, results = load(HERE / "vllm.json")["workloads"], load(RESULTS)

    if not args.show:
        command = f"{SCRIPT} {shlex.join(flags)}"
        stored = results.get(args.scheduling_policy, {})
        if stored.get("command") != command:  # one configuration for all the figures
            stored = {"command": command, "simulated": True, "workloads": {}}
        results[args.scheduling_policy] = stored
        for name in args.workloads:
            node = node_for(WORKLOADS[name], args.traces, flags)
            parts = stored["workloads"].setdefault(name, {})
            for part in args.parts:
                trace = WORKLOADS[name].trace(args.traces, part)
                gc.freeze()
                guess = (
                    guesses.get(f"{name}/{part}")
                    or guesses.get(name)
                    or parts.get(part, {}).get("capacity")
                    or theirs[name]["best"][part]["capacity"]
                )
                parts[part] = measure(trace, node, guess, f"{name}/{part}")
                store(RESULTS, results)
    for stored in results.values():
        print_comparison(stored, theirs)


if __name__ == "__main__":
    main()
