"""`make faults`: plant one fault at a time in a copy of the source, and see a test catch it.

A control run with no fault must pass first, or any broken test would catch them all.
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
POLICY = "controlplane/kvplane/controlplane/policy/"
NODE = "dataplane/kvplane/dataplane/"
# Quickest first, since a run stops at the first failure.
TESTS = [
    *(
        f"tests/dataplane/engine/test_{name}.py"
        for name in ("speculation", "images", "overlap", "engine", "shedding")
    ),
    "tests/controlplane/policy",
    "tests/controlplane/checker",
    "tests/dataplane/engine/test_overload.py",
    "tests/dataplane/kv",
    *(
        f"tests/dataplane/engine/test_{name}.py"
        for name in ("fairness", "bridges", "leases", "asking_ahead", "state_machine")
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
        NODE + "protocol/limits.py",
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
        NODE + "engine/requests/fair_shares.py",
        "tokens * SHARE_SCALE // self.weights[indexes]",
        "0",
    ),
    Fault(
        "starvation: a tenant that has been idle rejoins at 0",
        NODE + "engine/requests/fair_shares.py",
        "max(self.served[index], self._level(request.class_priority))",
        "0",
    ),
    Fault(
        "starvation: a request that misses its target goes to the back",
        POLICY + "slo/deadlines.py",
        "due - waited",
        "np.where(rung, _FAR_OFF_NS, ttft - waited)",
    ),
    Fault(
        "starvation: an overdue prompt is held back for a stream",
        POLICY + "slo/step_size.py",
        "self._deadlines.rung.item(row) == OVERDUE",
        "False",
    ),
    Fault(
        "wrong victim: the shortest prompt is set aside",
        POLICY + "slo/set_aside.py",
        "(-length * RUNG_WEIGHT[rung]",
        "(length * RUNG_WEIGHT[rung]",
    ),
    Fault(
        "a stalled stream: a step's other chunks are not counted",
        POLICY + "slo/step_size.py",
        "products_ps(self._tokens + tokens)",
        "products_ps(tokens)",
    ),
    Fault(
        "footprint: a swap is priced as if there were one layer group",
        "proto/kvplane/contract/footprint.py",
        "self.block_size // len(self.windows))",
        "self.block_size)",
    ),
    Fault(
        "unbounded queue: lasting overload is taken for a burst",
        NODE + "engine/requests/overload.py",
        "        if overloaded:",
        "        if False:",
    ),
    Fault(
        "leak on abort while swapped out",
        NODE + "kv/ledger.py",
        "        self._release(account)\n        self._drop_swapped(account)\n",
        "        self._release(account)\n",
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
        "start_hash(scope)",
        'start_hash("")',
    ),
    Fault(
        "prefix cache keyed by the block alone",
        NODE + "kv/ledger.py",
        "feed(hasher, account.tokens, start, start + size, account.images)",
        "hasher = start_hash(str(account.tokens[start : start + size]))",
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
        "        moves = Moves(outgoing=[], incoming=[], within=[])\n",
        "        moves = Moves(outgoing=[], incoming=[], within=[])\n"
        "        for account in admitted:\n"
        "            self._swap_space.give_back(account.swap_table[-1:])\n",
    ),
    Fault(
        "race: a lease outlives an end",
        NODE + "engine/pipeline.py",
        "if leased.version != version:",
        "if leased.version.upsets != version.upsets:",
    ),
    Fault(
        "race: a plan made ahead evicts for a request that has ended",
        NODE + "engine/pipeline.py",
        "return bool(runs) and not evicts(pending.answer.plan)",
        "return bool(runs)",
    ),
    Fault(
        "race: a bridge runs past its lease",
        NODE + "engine/pipeline.py",
        "min(length, running.lease_left)",
        "length",
    ),
    Fault(
        "race: a token that follows the stop token reaches the client",
        NODE + "engine/requests/live.py",
        "        request.notable = ANY_TOKEN  # a launched step may have a row for it\n",
        "",
    ),
    Fault(
        "race: a block is cached before its last token is known",
        NODE + "kv/ledger.py",
        "min(account.computed, len(account.tokens))",
        "account.computed",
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
        "footprint: the longest request leaves out its recurrent state",
        "proto/kvplane/contract/footprint.py",
        "len(self.windows) + self.state_blocks",
        "len(self.windows)",
    ),
    Fault(
        "prefix cache: a checkpoint is taken a token early",
        NODE + "kv/state_cache.py",
        "planned[end - 1 - ",
        "planned[end - 2 - ",
    ),
    Fault(
        "prefix cache: a hit outlives its checkpoint",
        NODE + "kv/state_cache.py",
        "        self._tree.stale |= checkpoint.hit_by\n",
        "",
    ),
    Fault(
        "race: on a bridge, a checkpoint goes to the row of another request",
        NODE + "engine/step.py",
        "{row: checkpoints[old] for",
        "{old: checkpoints[old] for",
    ),
    Fault(
        "one request kills the engine",
        NODE + "engine/landing.py",
        "        for row in output.failed:",
        "        assert not output.failed\n        for row in output.failed:",
    ),
    Fault(
        "unbounded queue",
        NODE + "engine/requests/shedding.py",
        "len(self._by_arrival) + len(choices)",
        "len(self._queues) + len(choices)",
    ),
    Fault(
        "metrics that lie: a hit counted again on resume",
        NODE + "engine/launching.py",
        "        for request in first_time:\n",
        "        for request in admitted:\n"
        "            request.cached_tokens = request.account.computed\n"
        "        for request in first_time:\n",
    ),
    Fault(
        "draft: rejected tokens count as computed",
        NODE + "kv/ledger.py",
        "[len(account.tokens) - 1 - account.computed]",
        "[len(account.table) // self._width * self.footprint.block_size - account.computed]",
    ),
    Fault(
        "draft: the blocks of rejected tokens are kept",
        NODE + "kv/ledger.py",
        "            self._resize(account, self.footprint.table_length(account.computed))\n",
        "",
    ),
    Fault(
        "draft: it runs past max_tokens",
        NODE + "engine/speculation.py",
        "if len(draft) == room[row]:",
        "if False:",
    ),
    Fault(
        "draft: a resumed request's first one runs past max_tokens",
        NODE + "engine/landing.py",
        "if step.batch.drafts:",
        "if False:",
    ),
    Fault(
        "draft: the drafter's KV outlives an eviction",
        NODE + "engine/requests/live.py",
        "        self.table.columns.drafter_read[victim.index] = 0\n",
        "",
    ),
    Fault(
        "race: a step is launched behind one with drafts",
        NODE + "engine/pipeline.py",
        "        if running.batch.drafts:\n",
        "        if False:\n",
    ),
    Fault(
        "race: a plan made ahead is applied though drafts have outgrown it",
        NODE + "engine/pipeline.py",
        "return pending.behind_drafts and",
        "return False and",
    ),
    Fault(
        "starvation: accepted tokens are not charged",
        NODE + "engine/speculation.py",
        "self._requests.charge(indexes, gained)",
        "pass",
    ),
    Fault(
        "prefix cache: two images of one size hash alike",
        NODE + "protocol/prefix_hashes.py",
        " + span.digest)",
        ")",
    ),
    Fault(
        "prefix cache: choices with other images are twins",
        NODE + "protocol/submission.py",
        " and self.images == other.images",
        "",
    ),
    Fault(
        "encoder cache shared between tenants",
        NODE + "engine/requests/request.py",
        "(scope, span.digest,",
        '("", span.digest,',
    ),
    Fault(
        "encoder cache: an output that a victim waits for goes first",
        NODE + "engine/encoder_cache.py",
        ", *still_needed()]",
        "]",
    ),
    Fault(
        "head-of-line blocking: an image that can never be encoded queues",
        NODE + "protocol/limits.py",
        "if tokens < longest}",
        "if tokens < 0}",
    ),
]


def run_tests(fault=None):
    """Return pytest's exit status, and the first test that failed."""
    with tempfile.TemporaryDirectory() as folder:
        for root in ROOTS:
            shutil.copytree(REPOSITORY / root, Path(folder, root))
        if fault:
            path = Path(folder, fault.file)
            path.write_text(path.read_text().replace(fault.right, fault.wrong))
        paths = [*(str(Path(folder, root)) for root in ROOTS), os.environ.get("PYTHONPATH")]
        run = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", "-x", "-q", "--tb=no", *TESTS],
            cwd=REPOSITORY,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            capture_output=True,
            text=True,
        )
    failed = re.search(r"^FAILED (\S+)", run.stdout, re.MULTILINE)
    return run.returncode, failed and failed[1]


def misplaced():
    """The faults whose place in the source has changed."""
    return [f.kind for f in FAULTS if (REPOSITORY / f.file).read_text().count(f.right) != 1]


def main():
    if kinds := misplaced():
        return f"These faults have no single place to be planted: {'; '.join(kinds)}"
    status, test = run_tests()
    if status:
        return f"With no fault planted, pytest exits with {status}. Mend {test or 'that'} first."
    print("control, with no fault: every test passes", flush=True)
    caught = 0
    for fault in FAULTS:
        _, test = run_tests(fault)
        caught += bool(test)
        print(f"{fault.kind}: {test or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(FAULTS)} planted faults were caught")
    return caught < len(FAULTS)


if __name__ == "__main__":
    sys.exit(main())
