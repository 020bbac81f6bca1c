"""The simulated capacity of four nodes under each rule of placement. It resumes if interrupted.

Flags that are not listed here go to `kvplane simulate`, alike for every workload and rule.
"""

import argparse
import gc
import shlex
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "capacity"))

from agents import agents  # noqa: E402
from rules import BASELINES, RULES  # noqa: E402
from runs import kept, node_for, parse_arguments  # noqa: E402
from workloads import WORKLOADS, class_figures, load, store  # noqa: E402

from kvplane.common.terminal import aligned  # noqa: E402
from kvplane.tools.simulator.capacity import RUNG, find_capacity  # noqa: E402
from kvplane.tools.simulator.fleet.site import FleetShape  # noqa: E402
from kvplane.tools.simulator.simulator import simulate  # noqa: E402
from kvplane.tools.traces.trace import NS_PER_S, at_rate, endless  # noqa: E402

NODES = 4
LASTS_TARGETS = 10
FIRST_GUESSES = {"agents": 42, "chat-tight": 105, "code": 35, "chat": 125, "long": 12}
SHAPES = {name: FleetShape(NODES, moves=r.moves, new_router=r) for name, r in RULES.items()} | {
    f"roles-{prefill}+{NODES - prefill}": FleetShape(NODES, prefill) for prefill in (2, 1, 3)
}


def trace_at(args, name, node, rate):
    """A stretch from the middle of the trace, or else all of it, for as long as it must last."""
    lasts_s = LASTS_TARGETS * max(each.ttft_ns for each in node.policy.classes) / NS_PER_S
    requests = args.requests or round(lasts_s * rate)
    if name == "agents":
        return at_rate(agents(requests), rate)
    trace = WORKLOADS[name].trace(args.traces, "second" if args.requests else "whole")
    return at_rate(list(islice(endless(trace), requests)), rate)


def measure(args, name, rule):
    node = node_for("chat" if name == "agents" else name, args)

    def run_at(rate):
        started = time.process_time()
        trace = trace_at(args, name, node, rate)
        gc.freeze()
        run = simulate(trace, node, new_site=SHAPES[rule].new_site, stop_when_lost=True)
        gc.unfreeze()
        verdict = run.scoreboard.broken_rules() or "sustained"
        took_s = time.process_time() - started
        print(f"{name}, {rule} at {rate}: {verdict} ({took_s:.0f} s)", file=sys.stderr)
        return {
            "sustained": run.scoreboard.sustained,
            "cached": round(run.cached_tokens / max(1, run.prompt_tokens), 3),
            "moves": run.moves,
            "preemptions": run.preemptions,
            "attainment": {k: v["attainment"] for k, v in class_figures(run.scoreboard).items()},
        }

    @cache
    def probe(rate):
        # The rules and the agents are no module of kvplane's, which `kept` watches by itself.
        own_code = [(HERE / file).read_text() for file in ("rules.py", "agents.py")]
        return kept(
            args, ("fleet", own_code, name, rule, args.requests, rate), lambda: run_at(rate)
        )

    def rate_of(root):
        """The ladder of the search, with only every so many rungs."""
        return float(f"{root**args.rungs:.3g}")

    known = stored(args).get(name, {})
    guess = known.get(rule, known.get("kvplane", {})).get("capacity") or FIRST_GUESSES[name]
    root = find_capacity(lambda it: probe(rate_of(it))["sustained"], guess ** (1 / args.rungs))
    capacity = rate_of(root)
    return {"capacity": capacity, "at_capacity": probe(capacity) if capacity else {}}


def setting(args):
    length = f"{args.requests} requests" if args.requests else "whole"
    return f"{length}, rates {RUNG**args.rungs - 1:.0%} apart, {shlex.join(args.flags)}"


def stored(args):
    return load(args.results).get(setting(args), {})


def print_comparison(args):
    results = stored(args)
    print(f"Simulated capacity of {NODES} nodes in requests a second: {setting(args)}")
    capacities = {
        rule: {name: each[rule]["capacity"] for name, each in results.items() if rule in each}
        for rule in SHAPES
    }
    capacities["best baseline"] = {
        name: max(capacities[rule][name] for rule in BASELINES)
        for name in results
        if all(name in capacities[rule] for rule in BASELINES)
    }
    ours = capacities["kvplane"]
    rows = [["", *results, "kvplane over it, geometric mean"]]
    for rule, figures in capacities.items():
        if ratios := [ours[name] / it for name, it in figures.items() if it and ours.get(name)]:
            cells = [f"{figures[name]:g}" if name in figures else "-" for name in results]
            rows.append([rule, *cells, f"{statistics.geometric_mean(ratios):.2f} of {len(ratios)}"])
    print(*aligned(rows), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("traces", type=Path, help="the folder with azure2023/, mooncake/ and classes.json")
    add("--workloads", nargs="+", choices=FIRST_GUESSES, default=list(FIRST_GUESSES))
    add("--rules", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--requests", type=int, help="play only a stretch of so many")
    add("--rungs", type=int, default=1, help="of 2%% between two rates (default: %(default)s)")
    args = parse_arguments(parser, results=HERE / "results.json")
    if not args.show:
        with ProcessPoolExecutor(args.jobs) as pool:
            jobs = [(name, rule) for rule in args.rules for name in args.workloads]
            futures = {pool.submit(measure, args, *job): job for job in jobs}
            for future in as_completed(futures):
                name, rule = futures[future]
                results = stored(args)
                results.setdefault(name, {})[rule] = future.result()
                store(args.results, load(args.results) | {setting(args): results})
    print_comparison(args)


if __name__ == "__main__":
    main()
