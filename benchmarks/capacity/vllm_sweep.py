"""Measures the simulated capacity of vLLM's Scheduler, and stores it in vllm.json.

For each workload it picks the best configuration of a grid on the first half of the trace. It
then finds the capacity of that one, and of vLLM's defaults, on each part. README.md beside this
file says how to run it.
"""

import argparse
import gc
import sys
import time
from importlib.metadata import version
from pathlib import Path

from vllm_driver import Configuration, Driver
from workloads import HERE, WORKLOADS, add_selection, class_figures, load, store

from kvplane.tools.simulator.capacity import RUNG, find_capacity, rate_of, rung_near
from kvplane.tools.traces.trace import at_rate

RESULTS = HERE / "vllm.json"
COMMAND = "PYTHONPATH=proto:tools python benchmarks/capacity/vllm_sweep.py TRACES"

DEFAULTS = Configuration("fcfs", 8192)  # of `vllm serve` on an H100


def _grid(*shapes):
    """Each shape is a token budget, or that and a chunk cap."""
    return [Configuration("priority", *shape) for shape in shapes]


# The likeliest comes first, so that one run can rule out each of the others.
GRIDS = {
    "code": [
        *_grid([832], [896], [768], [512], [256], [1024], [2048], [8192], [768, 512], [2048, 256]),
        Configuration("fcfs", 512),
    ],
    "chat": [
        *_grid([512], [640], [384], [256], [768], [1024], [2048], [512, 256], [2048, 256]),
        Configuration("fcfs", 512),
    ],
    "chat-tight": [
        *_grid([224], [256], [192], [320], [512], [1024], [2048], [256, 128], [2048, 256]),
        Configuration("fcfs", 256),
    ],
    "long": [
        *_grid([320, 192], [256, 192], [384, 256], [256], [320], [512, 256], [2048, 256]),
        Configuration("fcfs", 320, 192),
    ],
}

# These lose on the first half, but win on another part.
HINDSIGHT = {
    "code": {"second": Configuration("priority", 768)},
    "chat": {"second": Configuration("priority", 640), "whole": Configuration("priority", 768)},
    "chat-tight": {
        "second": Configuration("priority", 320),
        "whole": Configuration("priority", 320),
    },
    "long": {"second": Configuration("priority", 384, 192)},
}


class Prober:
    """Runs one workload at given rates, and keeps every result on disk."""

    def __init__(self, traces, name, cache):
        self._traces, self._name, self._cache = traces, name, cache

    def probe(self, part, configuration, rate, **options):
        key = [self._name, part, *configuration, rate, *(f"{k}={v}" for k, v in options.items())]
        path = self._cache / ("_".join(map(str, key)) + ".json")
        if not path.exists():
            started = time.process_time()
            result = self._run(part, configuration, rate, options)
            store(path, result)
            verdict = "sustained" if result["sustained"] else "not sustained"
            print(*key, verdict, f"({time.process_time() - started:.0f} s)", file=sys.stderr)
        return load(path)

    def capacity(self, part, configuration, guess):
        rate = find_capacity(lambda r: self.probe(part, configuration, r)["sustained"], guess)
        figures = self.probe(part, configuration, rate) if rate else {}
        return {"capacity": rate} | {k: v for k, v in figures.items() if k != "sustained"}

    def _run(self, part, configuration, rate, options):
        workload = WORKLOADS[self._name]
        trace = at_rate(workload.trace(self._traces, part), rate)
        gc.unfreeze()
        gc.collect()
        driver = Driver(
            configuration, workload.kv_blocks, workload.classes(self._traces), **options
        )
        gc.freeze()  # or each collection walks all of vLLM and its pool
        run = driver.run(trace, stop_when_lost=True)
        return {
            "sustained": run.scoreboard.sustained,
            "steps": run.steps,
            "preemptions": run.preemptions,
            "ended_ns": run.ended_ns,
            "classes": class_figures(run.scoreboard),
        }


def pick_best(prober, grid, guess):
    """The best on the first half, and a rate that each of the grid failed to sustain."""
    best, failed_at = grid[0], {}
    capacity = prober.capacity("first", best, guess)["capacity"]
    for configuration in grid:
        above = rate_of(rung_near(capacity) + 1) if capacity else guess
        if prober.probe("first", configuration, above)["sustained"]:
            best = configuration
            capacity = prober.capacity("first", best, above)["capacity"]
            above = rate_of(rung_near(capacity) + 1)
        failed_at[str(configuration)] = above
    return best, failed_at


def sweep(prober, name, parts, stored):
    """Bring `stored` up to date, and yield after each change. Its figures serve as guesses."""

    def guess(kind, part):
        known = stored.get(kind, {}).get(part) or stored.get(kind, {}).get("first")
        return max(known["capacity"], 1e-4) if known else 1.0

    best, stored["failed_at"] = pick_best(prober, GRIDS[name], guess("best", "first"))
    for kind, configuration in (("best", best), ("defaults", DEFAULTS)):
        stored.setdefault(kind, {})["configuration"] = configuration._asdict()
        for part in parts:
            stored[kind][part] = prober.capacity(part, configuration, guess(kind, part))
            print(name, kind, configuration, part, stored[kind][part]["capacity"], flush=True)
            yield
    for part, configuration in HINDSIGHT[name].items():
        if part in parts:
            found = prober.capacity(part, configuration, guess("best", part) * RUNG**2)
            stored.setdefault("hindsight", {})[part] = {
                "configuration": configuration._asdict(),
                **found,
            }
            print(name, "hindsight", configuration, part, found["capacity"], flush=True)
            yield


def confirm(prober, name, parts, stored):
    """Repeat the best runs with vLLM deciding every token and hashing every block itself."""
    best = Configuration(**stored["best"]["configuration"])
    for part in parts:
        rate = stored["best"][part]["capacity"]
        if prober.probe(part, best, rate, shortcuts=False) != prober.probe(part, best, rate):
            sys.exit(f"The driver's shortcuts change the result of {name}, {part}.")
        stored["best"][part]["same_without_shortcuts"] = True
        print(name, part, "is the same without shortcuts", flush=True)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection(parser)
    parser.add_argument("--confirm", action="store_true", help=confirm.__doc__)
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache/kvplane/vllm-probes" / version("vllm"),
        help="runs that are found here are not repeated (default: %(default)s)",
    )
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    results = load(RESULTS)
    results |= {"command": COMMAND, "vllm": version("vllm"), "simulated": True}
    for name in args.workloads:
        stored = results.setdefault("workloads", {}).setdefault(name, {})
        job = confirm if args.confirm else sweep
        for _ in job(Prober(args.traces, name, args.cache), name, args.parts, stored):
            store(RESULTS, results)


if __name__ == "__main__":
    main()
