"""`kvplane serve` with the fake model, under more load than it can take and for a long time.

    python benchmarks/overload.py streams [--streams 1000] [--seconds 25]
    python benchmarks/overload.py memory [--requests 100000]

`streams` gives a node slots for a fifth of the streams. One stream in twenty is interactive and the
rest are batch; the interactive ones first run alone. `memory` sends short requests, nearly all with
a tenant of their own, and samples each process. Both fail if a stream neither completes nor is
refused, or if a block stays held.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from kvplane.common import descriptors
from support.crowd import Crowd
from support.needs import REAL_MODEL
from support.processes import NodeProcess, Processes, eventually

SAMPLES = 10


@contextmanager
def serving(model: str, *flags: object) -> Iterator[NodeProcess]:
    with tempfile.TemporaryDirectory() as scratch, Processes(Path(scratch)) as processes:
        node = processes.serve(model, *flags)
        yield node
        eventually(lambda: node.metric("vllm:kv_cache_usage_perc") == 0)
        print("Every stream completed or was refused, and all blocks are free.")
        node.stop()


def streams(args: argparse.Namespace) -> None:
    slots, best = args.streams // 5, args.streams // 20
    limits = "--max-num-seqs", slots, "--max-num-queued-reqs", 3 * slots
    with serving(args.model, "--fake-step-ms", args.step_ms, *limits) as node:
        print("load   class        completed  refused   first token p50, p99   per token p50, p99")
        for load, batch in (("alone", 0), ("5x", args.streams - best)):
            end = time.monotonic() + args.seconds
            crowd = Crowd(node, output_tokens=args.output_tokens)
            crowd.run({"interactive": best, "batch": batch}, lambda end=end: time.monotonic() < end)
            for tier in ("interactive", "batch")[: 1 + bool(batch)]:
                done = crowd.completed(tier)
                times = np.percentile([result[1:] for result in done], [50, 99], axis=0).T * 1000
                shown = "".join(f"{ms:8.0f} ms" for ms in times.flat)
                print(f"{load:7}{tier:13}{len(done):9}{len(crowd.refused(tier)):9} {shown}")


def memory(args: argparse.Namespace) -> None:
    with serving(args.model, "--fake-step-ms", 0, "--kv-blocks", 4096) as node:
        front = psutil.Process(node.popen.pid)
        parts = {"front end": front} | {c.cmdline()[3].split(".")[-1]: c for c in front.children()}
        print("requests" + "".join(f"{name:>14}" for name in parts))
        crowd = Crowd(node, output_tokens=2, tenants=10**9)
        for sample in range(1, SAMPLES + 1):
            goal = args.requests * sample // SAMPLES
            crowd.run({"interactive": 32, "batch": 96}, lambda goal=goal: len(crowd.results) < goal)
            sizes = (part.memory_info().rss / 2**20 for part in parts.values())
            print(
                f"{len(crowd.results):8}" + "".join(f"{mib:10.1f} MiB" for mib in sizes), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["streams", "memory"])
    parser.add_argument("--model", default=REAL_MODEL, help="its weights are not loaded")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=25)
    parser.add_argument("--step-ms", type=int, default=50)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    descriptors.raise_limit()
    (streams if args.what == "streams" else memory)(args)


if __name__ == "__main__":
    main()
