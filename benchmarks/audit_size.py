"""What the audit costs at 256 running requests, and how fast `explain` is in a large database.

    python benchmarks/audit_size.py [--steps N] [--requests N]

The real engine and policy run on a simulated clock. Every step is decided, with no lease. Times
are of the CPU, but for `explain`, which is timed as a command from its start to its exit.
"""

import argparse
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from array import array
from contextlib import closing
from pathlib import Path
from statistics import median

from kvplane.contract.cost import StepCost
from kvplane.contract.record import segment
from kvplane.contract.settings import Limits, PolicySettings
from kvplane.controlplane.audit.query.story import stories
from kvplane.controlplane.audit.store.commit import store
from kvplane.controlplane.audit.store.database import Database
from kvplane.dataplane.audit import spool
from kvplane.dataplane.engine.records.entries import EntryWriter
from kvplane.dataplane.protocol.submission import Submission
from kvplane.tools.simulator.simulated_model import TimedModel
from kvplane.tools.simulator.simulator import SimulatedNode, Stepper, new_engine

RUNNING, STEPS_PER_SEGMENT, WARM_STEPS = 256, 100, 300
SHARED_TOKENS, PROMPT_TOKENS, OUTPUT_TOKENS = 128, (200, 800), (100, 900)


class Jittery(TimedModel):
    """A real clock never repeats an interval, which costs bytes."""

    def clock(self) -> int:
        self.now_ns += random.randrange(100_000)
        return self.now_ns


def record(folder: Path, steps: int, policy: str) -> float:
    """Keep 256 requests live. Return the spool's seconds for a step."""
    rng, model = random.Random(0), Jittery(StepCost(base_ps=10**10), 16)
    settings = PolicySettings(scheduling_policy=policy, max_lease_steps=1)
    node = SimulatedNode(settings, Limits(30_000, RUNNING, 2048, RUNNING), 16, 4096)
    engine = new_engine(node, model)
    stepper = Stepper(engine)
    spool.prepare(folder)
    spool.SEGMENT_NS = 2**62  # segments close by the simulated clock, below
    writer, spent = spool.SpoolWriter(folder, 1 << 40, "node", "model", ""), []
    entries = EntryWriter(writer, engine.requests)
    entries.register()
    for step in range(-WARM_STEPS, steps):
        while len(engine.requests) < RUNNING:
            own = [rng.randrange(2, 30_000)] * rng.randint(*PROMPT_TOKENS)
            prompt = array("i", [2] * SHARED_TOKENS + own).tobytes()
            name, output = f"cmpl-{rng.getrandbits(96):024x}", rng.randint(*OUTPUT_TOKENS)
            engine.requests.submit(Submission(name, prompt, output, model.clock()))
        turns = stepper.step()
        began = time.thread_time()
        for turn in turns:
            entries.append(turn)
        spent.append(time.thread_time() - began)
        if step % STEPS_PER_SEGMENT == STEPS_PER_SEGMENT - 1:
            writer.close_segment()
        if step == -1:
            for path in spool.segments(folder):
                path.unlink()
    writer.seal()
    return sum(spent[WARM_STEPS:]) / steps


def measure(folder: Path, steps: int, policy: str) -> Path:
    spool_s, path = record(folder / policy, steps, policy), folder / f"{policy}.db"
    payloads = [segment.compress(each.read_bytes()) for each in spool.segments(folder / policy)]
    with closing(Database(f"sqlite:///{path}", create=True)) as database:
        database.upgrade()
    empty = path.stat().st_size
    with closing(Database(f"sqlite:///{path}", create=True)) as database:
        began = time.thread_time()
        for payload in payloads:
            store(database, payload)
        store_s = time.thread_time() - began
    print(
        f"{policy}: a decision takes {sum(map(len, payloads)) / steps:.0f} bytes in `segments`, "
        f"and {(path.stat().st_size - empty) / steps:.0f} of the file, with rows and indexes. "
        f"Spooling takes {spool_s * 1e6:.0f} us, and storing {store_s / steps * 1e6:.0f} us."
    )
    return path


def multiply(path: Path, requests: int) -> list[str]:
    """Copy the rows, a minute earlier each time. Return some ids."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA cache_size = -1000000")
        connection.execute("DELETE FROM requests WHERE ended_at IS NULL")  # or all copies still run
        ids = [name for [name] in connection.execute("SELECT id FROM requests")]
        times, counts = max(1, requests // len(ids)), []
        copies = f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c LIMIT {times})"
        for table in ("requests", "events"):
            names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            cells = ", ".join(map(_copied, names))
            connection.execute(f"CREATE TEMP TABLE old_{table} AS SELECT * FROM {table}")
            connection.execute(f"{copies} INSERT INTO {table} SELECT {cells} FROM c, old_{table}")
            counts += connection.execute(f"SELECT count(*) FROM {table}").fetchone()
    print("The database now has {:,} requests and {:,} events.".format(*counts))
    return [f"{name}.{random.randint(1, times)}" for name in random.sample(ids, 7)]


def _copied(column: str) -> str:
    if column in ("id", "request_id", "beneficiary", "waits_for"):
        return f"{column} || '.' || n"
    if column == "sequence":  # in the order of their times
        return "sequence + 100 * (100000 - n)"
    if column == "at" or column.endswith("_at"):
        return f"datetime({column}, -n || ' minutes') || substr({column}, 20)"
    return column


def time_explain(path: Path, ids: list[str]) -> None:
    url, whole, inside = f"sqlite:///{path}", [], []
    for name in ids:
        began = time.perf_counter()
        command = [sys.executable, "-m", "kvplane.tools", "explain", name, "--db", url]
        subprocess.run(command, check=True, capture_output=True)
        whole.append(time.perf_counter() - began)
        with closing(Database(url, create=False)) as database:
            began = time.perf_counter()
            stories(database, name)
            inside.append(time.perf_counter() - began)
    print(
        f"`explain` takes {median(whole):.2f} s (at most {max(whole):.2f} s), of which its queries "
        f"take {median(inside) * 1e3:.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--requests", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = [measure(Path(folder), args.steps, policy) for policy in ("priority", "slo")]
        time_explain(paths[0], multiply(paths[0], args.requests))


if __name__ == "__main__":
    main()
