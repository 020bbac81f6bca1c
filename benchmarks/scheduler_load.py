"""How many busy nodes one scheduler core carries, audit included.

The real engine first runs on a simulated clock, at 100 steps a second with 256 requests running,
and each request that ends is replaced at once. Its snapshots and audit segments are then sent to
a real `kvplane scheduler`, by several nodes at their own pace. The figure is node-seconds of
traffic for each CPU second of the scheduler's process.

    python benchmarks/scheduler_load.py [--policy slo] [--output-tokens 256 1024]
"""

import argparse
import random
import sys
import tempfile
import time
import uuid
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import grpc
import psutil
import psycopg
import zstandard

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from kvplane.contract import wire
from kvplane.contract.cost import StepCost
from kvplane.contract.footprint import Footprint
from kvplane.contract.settings import POLICIES, Limits, PolicySettings
from kvplane.controlplane.policy import decide
from kvplane.dataplane.audit import spool
from kvplane.dataplane.engine.engine import Engine
from kvplane.dataplane.kv.ledger import Ledger
from kvplane.dataplane.protocol.submission import Submission
from kvplane.dataplane.scheduler_client.decider import InProcess
from kvplane.tools.simulator.simulated_model import TimedModel
from kvplane.tools.simulator.simulator import Stepper
from kvplane.v1 import scheduler_pb2, scheduler_pb2_grpc
from support import postgres, recording
from support.processes import Processes, kvplane

RUNNING, STEPS_A_SECOND, PROMPT_TOKENS = 256, 100, 512
BLOCKS, BLOCK_SIZE = 100_000, 16


class Second(NamedTuple):
    """What a node sends in one second."""

    snapshots: list[bytes]
    segments: list[bytes]
    requests: int


def traffic(policy, output_tokens, seconds, folder):
    model = TimedModel(StepCost(base_ps=10**12 // STEPS_A_SECOND), BLOCK_SIZE)
    engine = Engine(
        model,
        Ledger(Footprint(BLOCK_SIZE), BLOCKS, prefix_caching=True),
        Limits(BLOCKS, RUNNING, 2048, RUNNING),
        InProcess(decide, PolicySettings(policy)),
        max_model_len=1 << 16,
        clock=model.clock,
    )
    stepper = Stepper(engine)
    draw = random.Random(0)

    def step():
        while len(engine.requests) < RUNNING:
            prompt = array("i", [draw.randrange(1 << 30)] * PROMPT_TOKENS).tobytes()
            # With this distribution, ends are in their steady state from the first step.
            length = min(1 + int(draw.expovariate(1 / output_tokens)), 60_000)
            engine.requests.submit(
                Submission(f"cmpl-{uuid.uuid4().hex}", prompt, length, model.now_ns)
            )
        return stepper.step()

    for _ in range(2 * STEPS_A_SECOND):
        step()
    spooler, sent = recording.writer(folder), []
    for _ in range(seconds):
        turns = [turn for _ in range(STEPS_A_SECOND) for turn in step()]
        for turn in turns:
            spooler.append(turn)
        spooler.close_segment()
        asked = [wire.encode_snapshot(turn.decision.snapshot) for turn in turns if turn.decision]
        snapshots = [snapshot.SerializeToString() for snapshot in asked]
        sent.append(Second(snapshots, recording.payloads(folder), sum(len(t.ends) for t in turns)))
        for path in spool.segments(folder):
            path.unlink()
    return sent


def play_node(address, seconds):
    """Send a node's traffic on time, or as fast as answers come. Return each wait for a plan."""
    waits, outbox = [], SimpleQueue()
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        plans = channel.stream_stream("/kvplane.v1.Scheduler/Decide")(iter(outbox.get, None))
        record, receipts = scheduler_pb2_grpc.SchedulerStub(channel).Record, []
        time.sleep(random.random())
        due = time.monotonic()
        for second in seconds:
            for snapshot in second.snapshots:
                due += 1 / len(second.snapshots)
                time.sleep(max(0, due - time.monotonic()))
                asked = time.monotonic()
                outbox.put(snapshot)
                next(plans)
                waits.append(time.monotonic() - asked)
            receipts += [record.future(scheduler_pb2.Segment(payload=p)) for p in second.segments]
        outbox.put(None)
        assert not any(receipt.result().duplicate for receipt in receipts)
    return waits


def cpu_s(process):
    """Children count too, whether they live or have been waited for."""
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def stored_bytes(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]


def measure(server, args, output_tokens):
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        warm_up, *seconds = traffic(
            args.policy, output_tokens, 1 + args.nodes * args.seconds, processes.spool
        )
        processes.db = server.new_database()
        kvplane("db", "upgrade", "--db", processes.db).check_returncode()
        scheduler = processes.scheduler("--scheduling-policy", args.policy)
        play_node(scheduler.address, [warm_up])
        watched = psutil.Process(scheduler.popen.pid), psutil.Process(server.pid)
        before = [*map(cpu_s, watched), stored_bytes(processes.db)]
        with ThreadPoolExecutor(args.nodes) as pool:
            shares = [
                seconds[at : at + args.seconds] for at in range(0, len(seconds), args.seconds)
            ]
            played = pool.map(play_node, [scheduler.address] * args.nodes, shares)
            waits = sorted(wait for node in played for wait in node)
        after = [*map(cpu_s, watched), stored_bytes(processes.db)]
    scheduler_s, database_s, stored = (
        (b - a) / len(seconds) for a, b in zip(before, after, strict=True)
    )
    payloads = [payload for second in seconds for payload in second.segments]
    shipped, spooled = (sum(map(size, payloads)) for size in (len, zstandard.frame_content_size))
    return {
        "mean output tokens": output_tokens,
        "decisions/s a node": round(len(waits) / len(seconds)),
        "requests/s a node": round(sum(second.requests for second in seconds) / len(seconds)),
        "nodes a scheduler core": round(1 / scheduler_s, 1),
        "nodes a database core": round(1 / database_s),
        "stored kB/s a node": round(stored / 1000),
        "of that, segments": round(shipped / len(seconds) / 1000),
        "spooled kB/s a node": round(spooled / len(seconds) / 1000),
        "wait p50 ms": round(1000 * waits[len(waits) // 2], 1),
        "wait p99 ms": round(1000 * waits[len(waits) * 99 // 100], 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", choices=POLICIES, default="priority")
    parser.add_argument("--output-tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--nodes", type=int, default=6)
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    with postgres.running() as server:
        results = [measure(server, args, tokens) for tokens in args.output_tokens]
    for name in results[0]:
        print(f"{name:<24}", *(f"{result[name]:>8}" for result in results))


if __name__ == "__main__":
    main()
