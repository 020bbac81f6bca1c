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
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "capacity"))

from agents import agents  # noqa: E402
from ceiling import least_work_s  # noqa: E402
from rules import RULES  # noqa: E402
from runs import kept, node_for, parse_arguments  # noqa: E402
from workloads import WORKLOADS, class_figures, load, store  # noqa: E402

from kvplane.common.terminal import aligned  # noqa: E402
from kvplane.tools.simulator.capacity import find_capacity  # noqa: E402
from kvplane.tools.simulator.fleet.site import FleetShape  # noqa: E402
from kvplane.tools.simulator.simulator import simulate  # noqa: E402
from kvplane.tools.traces.trace import NS_PER_S, at_rate, endless  # noqa: E402

NODES = 4
LASTS_TARGETS = 10
FIRST_GUESSES = {"agents": 20, "code": 58, "chat": 80, "chat-tight": 75, "long": 6}
SHAPES = {name: FleetShape(NODES, moves=r.moves, new_router=r) for name, r in RULES.items()} | {
    f"roles-{prefill}+{NODES - prefill}": FleetShape(NODES, prefill) for prefill in (2, 1, 3)
}


def node_of(name, args):
    return node_for("chat" if name == "agents" else name, args)


def trace_at(args, name, node, rate):
    """A stretch from the middle of the trace, or else all of it, for as long as it must last."""
    lasts_s = LASTS_TARGETS * max(each.ttft_ns for each in node.policy.classes) / NS_PER_S
    requests = args.requests or round(lasts_s * rate)
    if name == "agents":
        return at_rate(agents(requests), rate)
    trace = WORKLOADS[name].trace(args.traces, "second" if args.requests else "whole")
    return at_rate(list(islice(endless(trace), requests)), rate)


def ceiling(args, name):
    """The rate at which the least work fills the nodes, until a loosest target after its end."""
    node = node_of(name, args)
    trace = trace_at(args, name, node, FIRST_GUESSES[name])
    return NODES * len(trace) / least_work_s(trace, node) * (1 + 1 / LASTS_TARGETS)


def run_at(args, name, rule, rate):
    started = time.process_time()
    node = node_of(name, args)
    trace = trace_at(args, name, node, rate)
    gc.freeze()
    run = simulate(trace, node, new_site=SHAPES[rule].new_site, stop_when_lost=True)
    gc.unfreeze()
    broken = run.scoreboard.broken_rules()
    took_s = time.process_time() - started
    print(f"{name}, {rule} at {rate}: {broken or 'sustained'} ({took_s:.0f} s)", file=sys.stderr)
    return {
        "sustained": run.scoreboard.sustained,
        "broken": broken,
        "cached": round(run.cached_tokens / max(1, run.prompt_tokens), 3),
        "moves": run.moves,
        "preemptions": run.preemptions,
        "attainment": {k: v["attainment"] for k, v in class_figures(run.scoreboard).items()},
    }


def measure(args, name, rule):
    """The runs, by rate."""
    # The rules and the agents are no module of kvplane's, which `kept` watches by itself.
    own_code = [file.read_text() for file in (HERE / "rules.py", HERE / "agents.py")]
    runs = {}

    def sustains(rate):
        key = ("fleet runs", own_code, name, rule, args.requests, rate)
        runs[f"{rate:g}"] = kept(args, key, lambda: run_at(args, name, rule, rate))
        return runs[f"{rate:g}"]["sustained"]

    if args.rates:
        for rate in args.rates:
            sustains(rate)
    else:
        guess = highest_sustained(stored(args).get(name, {}).get(rule, {})) or FIRST_GUESSES[name]
        # The ladder of the search, with only every so many rungs.
        find_capacity(
            lambda root: sustains(float(f"{root**args.rungs:.3g}")), guess ** (1 / args.rungs)
        )
    return runs


def setting(args):
    length = f"{args.requests} requests" if args.requests else "full length"
    return f"{length}, {shlex.join(args.flags)}"


def stored(args):
    return load(args.results).get(setting(args), {})


def highest_sustained(runs):
    return max((float(rate) for rate, run in runs.items() if run["sustained"]), default=0)


def bracket(runs):
    """The highest rate that was sustained, and the next that was tried."""
    good = highest_sustained(runs)
    bad = min((float(rate) for rate in runs if float(rate) > good), default=0)
    return ", ".join([f"{good:g}"] * bool(good) + [f"not {bad:g}"] * bool(bad)) or "-"


def print_comparison(args):
    results = stored(args)
    print(f"Requests a second that {NODES} simulated nodes sustain: {setting(args)}")
    ours = {name: highest_sustained(each.get("kvplane", {})) for name, each in results.items()}
    rows = [["", *results, "kvplane over it, geometric mean"]]
    for rule in SHAPES:
        runs = {name: each.get(rule, {}) for name, each in results.items()}
        theirs = {name: highest_sustained(each) for name, each in runs.items()}
        ratios = [ours[name] / it for name, it in theirs.items() if it and ours[name]]
        mean = f"{statistics.geometric_mean(ratios):.2f} of {len(ratios)}" if ratios else "-"
        if any(runs.values()):
            rows.append([rule, *map(bracket, runs.values()), mean])
    if not args.requests:
        rows.append(["ceiling", *(f"{ceiling(args, name):.3g}" for name in results), ""])
    print(*aligned(rows), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("traces", type=Path, help="the folder with azure2023/, mooncake/ and classes.json")
    add("--workloads", nargs="+", choices=FIRST_GUESSES, default=list(FIRST_GUESSES))
    add("--rules", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--requests", type=int, help="play only a stretch of so many")
    add("--rates", type=float, nargs="+", help="run only these, with no search")
    add("--rungs", type=int, default=1, help="of 2%% between two rates (default: %(default)s)")
    args = parse_arguments(parser, results=HERE / "results.json")
    if not args.show:
        with ProcessPoolExecutor(args.jobs) as pool:
            jobs = [(name, rule) for rule in args.rules for name in args.workloads]
            futures = {pool.submit(measure, args, *job): job for job in jobs}
            for future in as_completed(futures):
                name, rule = futures[future]
                results = stored(args)
                earlier = results.setdefault(name, {}).get(rule, {}) if args.rates else {}
                results.setdefault(name, {})[rule] = earlier | future.result()
                store(args.results, load(args.results) | {setting(args): results})
    print_comparison(args)


if __name__ == "__main__":
    main()
