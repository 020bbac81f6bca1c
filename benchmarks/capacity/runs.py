"""What the benchmarks of capacity share: the node, and runs that go side by side and resume."""

import hashlib
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from workloads import HERE, WORKLOADS, load, store

from kvplane.app.cli.commands.simulate import simulated_node
from kvplane.app.cli.main import parse

_CACHE = Path.home() / ".cache/kvplane/capacity-runs"


def parse_arguments(parser, results=HERE / "kvplane.json"):
    """Flags that the parser does not know go to `kvplane simulate`, alike for every workload."""
    add = parser.add_argument
    add("--scheduling-policy", default="slo", help="(default: %(default)s)")
    add("--jobs", type=int, default=1, help="processes side by side (default: %(default)s)")
    add("--results", type=Path, default=results, help="(default: %(default)s)")
    add("--show", action="store_true", help="print the stored results, and measure nothing")
    args, other_flags = parser.parse_known_args()
    args.flags = [f"--scheduling-policy={args.scheduling_policy}", *other_flags]
    args.code = _code_digest()
    return args


def _code_digest():
    """Of the modules of kvplane that a simulation loads."""
    modules = (
        module for name, module in sorted(sys.modules.items()) if name.startswith("kvplane.")
    )
    sources = (Path(module.__file__).read_bytes() for module in modules if module.__file__)
    return hashlib.sha256(b"".join(sources)).hexdigest()


def node_for(name, args):
    workload = WORKLOADS[name]
    command = ["simulate", workload.file, *args.flags, f"--kv-blocks={workload.kv_blocks}"]
    node = simulated_node(parse(command))
    return replace(node, policy=replace(node.policy, classes=workload.classes(args.traces)))


def kept(args, key, run):
    """The result of `run`, or the one that it gave before with the same code and flags."""
    inputs = (args.code, args.traces.resolve(), args.flags, key)
    path = _CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.json"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        store(path, run())
    return load(path)


def stored_workloads(args):
    """By workload and part. Figures for other flags do not count: all need one configuration."""
    stored = load(args.results).get(args.scheduling_policy, {})
    return stored["workloads"] if stored.get("flags") == shlex.join(args.flags) else {}


def measure_all(args, jobs):
    """Run each `function(args, workload, part)`, and store the figures that it gives at once."""
    with ProcessPoolExecutor(args.jobs) as pool:
        places = {pool.submit(function, args, *place): place for function, *place in jobs}
        for future in as_completed(places):
            name, part = places[future]
            workloads = stored_workloads(args)
            workloads.setdefault(name, {}).setdefault(part, {}).update(future.result())
            entry = {"flags": shlex.join(args.flags), "simulated": True, "workloads": workloads}
            store(args.results, load(args.results) | {args.scheduling_policy: entry})
