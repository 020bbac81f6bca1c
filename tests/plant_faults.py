"""`make faults`: plant one fault at a time in a copy of the source, and see a test catch it.

The kinds are ways in which other engines' schedulers have failed. docs/testing.md lists them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[1]
ROOTS = ["proto", "controlplane", "dataplane"]
POLICY, NODE = "controlplane/kvplane/controlplane/policy/", "dataplane/kvplane/dataplane/"
# Quickest first, since a run stops at the first failure.
TESTS = [
    "tests/controlplane/test_policy.py",
    "tests/controlplane/test_slo.py",
    "tests/controlplane/test_other_engines_faults.py",
    "tests/dataplane/kv",
    *(
        f"tests/dataplane/engine/test_{name}.py"
        for name in (
            "engine",
            "overload",
            "fairness",
            "leases",
            "asking_ahead",
            "bridges",
            "state_machine",
        )
    ),
]


class Fault(NamedTuple):
    kind: str
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "silent skip",
        POLICY + "grant.py",
        "int(places[max(count - 1, 0)]) + 1",
        "int(places[max(count - 1, 0)]) + 2",
    ),
    Fault(
        "head-of-line blocking",
        NODE + "engine/door.py",
        "prompt_tokens + max_tokens <= max_model_len",
        "prompt_tokens <= max_model_len",
    ),
    Fault("wrong victim", POLICY + "hold.py", "[::-1].tolist()", ".tolist()"),
    Fault(
        "thrash: admitted though it does not fit",
        POLICY + "hold.py",
        "gated = waits and self._reserve_full_isl",
        "gated = False",
    ),
    Fault(
        "deadlock: budget kept for a decode that cannot run",
        POLICY + "__init__.py",
        "(Mix.DECODES_FIRST, Mix.BY_RANK)",
        "(Mix.DECODES_FIRST,)",
    ),
    Fault(
        "priority ignored when slots run out",
        POLICY + "grant.py",
        " and not self.holdings.candidates(place)",
        "",
    ),
    Fault(
        "starvation: no aging",
        POLICY + "rank.py",
        "np.where(aged, bands.min(), bands)",
        "bands",
    ),
    Fault(
        "starvation: tenants are not charged",
        NODE + "engine/shares.py",
        "tokens * SHARE_SCALE // self.weights[indexes]",
        "0",
    ),
    Fault(
        "leak on abort while swapped out",
        NODE + "kv/ledger.py",
        "        self._drop_swapped(account)\n        self._cache.forget",
        "        self._cache.forget",
    ),
    Fault(
        "state lost across preemption",
        NODE + "kv/ledger.py",
        "(to_load, moves.incoming)",
        "(to_load, [])",
    ),
    Fault(
        "prefix cache shared between tenants",
        NODE + "kv/ledger.py",
        "scope.encode()",
        'b""',
    ),
    Fault(
        "prefix cache keyed by the block alone",
        NODE + "kv/ledger.py",
        "blake2b(digest + block",
        "blake2b(account.scope + block",
    ),
    Fault(
        "footprint: a shared run counted as freed",
        "proto/kvplane/contract/occupancy.py",
        "if before == 0 or before + change == 0:",
        "if True:",
    ),
    Fault(
        "race: a block is handed on while it is copied",
        NODE + "kv/ledger.py",
        "        moves = Moves([], [], [])\n",
        "        moves = Moves([], [], [])\n"
        "        for account in admitted:\n"
        "            self._swap_space.give_back(account.swap_table[-1:])\n",
    ),
    Fault(
        "race: a lease outlives an end",
        NODE + "engine/engine.py",
        "-> None:\n        self._leased = None\n",
        "-> None:\n        self._leased = self._leased if vacated_slot is not None else None\n",
    ),
    Fault(
        "race: a plan made ahead evicts for a request that has ended",
        NODE + "engine/flight.py",
        "if np.count_nonzero(rows.verdict == Verdict.PREEMPTED.value):",
        "if False:",
    ),
    Fault(
        "race: a bridge runs past its lease",
        NODE + "engine/engine.py",
        "min(bridge, flight.lease_left)",
        "bridge",
    ),
    Fault(
        "footprint: a window's peak leaves out the chunk",
        "proto/kvplane/contract/footprint.py",
        "window - 1 + max_chunk",
        "window - 1",
    ),
    Fault(
        "prefix cache: a hit outlives its window's blocks",
        NODE + "kv/window_cache.py",
        "        self._tree.stale.update(self._hit_by.get(key[1], ()))\n",
        "",
    ),
    Fault(
        "one request kills the engine",
        NODE + "engine/engine.py",
        "if NO_TOKEN in tokens or",
        "assert NO_TOKEN not in tokens\n        if",
    ),
    Fault(
        "unbounded queue",
        NODE + "engine/overload.py",
        "len(self._oldest_first) + 1,",
        "len(self._queues) + 1,",
    ),
    Fault(
        "metrics that lie: a hit counted again on resume",
        NODE + "engine/roster.py",
        "        for request in admitted:\n            if request.admitted_ns is None:",
        "        for request in admitted:\n"
        "            request.cached_tokens = request.account.computed\n"
        "            if request.admitted_ns is None:",
    ),
]


def first_failure(fault):
    with tempfile.TemporaryDirectory() as folder:
        for root in ROOTS:
            shutil.copytree(REPOSITORY / root, Path(folder, root))
        path = Path(folder, fault.file)
        source = path.read_text()
        path.write_text(source.replace(fault.right, fault.wrong))
        search_path = os.pathsep.join(str(Path(folder, root)) for root in ROOTS)
        run = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", "-x", "-q", "--tb=no", *TESTS],
            cwd=REPOSITORY,
            env=os.environ | {"PYTHONPATH": search_path},
            capture_output=True,
            text=True,
        )
    failed = re.search(r"^FAILED (\S+)", run.stdout, re.MULTILINE)
    return failed and failed[1]


def main():
    for fault in FAULTS:
        places = (REPOSITORY / fault.file).read_text().count(fault.right)
        assert places == 1, f"{fault.kind}: the place to plant it has changed"
    caught = 0
    for fault in FAULTS:
        test = first_failure(fault)
        caught += bool(test)
        print(f"{fault.kind}: {test or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(FAULTS)} planted faults were caught")
    return caught < len(FAULTS)


if __name__ == "__main__":
    sys.exit(main())
