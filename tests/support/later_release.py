"""A later release, which has one more column in each table: `extra`.

`LaterRelease` adds the fields to a copy of the contract's source, and runs this file on that copy.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kvplane.app.cli import main
from kvplane.contract import snapshot as snapshot_module
from kvplane.contract.record import segment
from kvplane.contract.record.deltas import Deltas
from kvplane.controlplane import policy


class LaterRelease:
    def __init__(self, folder):
        contract = Path(snapshot_module.__file__).parent
        copy = shutil.copytree(contract, folder / "kvplane/contract")
        # As the second field, so that the columns after it move.
        table = r"(?s)(class \w+\(NamedTuple\):.*?: Column\n)"
        for name, tables in (("snapshot.py", 4), ("plan.py", 1)):
            source, count = re.subn(table, r"\1    extra: Column\n", (copy / name).read_text())
            assert count == tables
            (copy / name).write_text(source)
        self._search_path = os.pathsep.join([str(folder), *filter(None, sys.path)])

    def run(self, *words):
        """A command of kvplane's, or `rewrite SPOOL`."""
        command = [sys.executable, "-P", __file__, *map(str, words)]
        environment = os.environ | {"PYTHONPATH": self._search_path}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout


def _decide(snapshot, settings, decide=policy.decide):
    plan = decide(snapshot, settings)
    plan.rows.extra[:] = plan.rows.tokens + 100
    return plan


def _rewrite(spool):
    """Make the segments those that a node of this release would have written."""
    previous_hash = b""
    for path in sorted(spool.glob("*.closed")):
        old = segment.Segment.from_payload(segment.compress(path.read_bytes()))
        header = old.header
        turns = list(old.turns())
        header.columns[:] = segment.new_header("", "", "", "").columns
        header.previous_hash = previous_hash
        frames = segment.frame(header)
        deltas = Deltas()
        for entry, decided in turns:
            if decided:
                snapshot, plan = decided
                snapshot.requests.extra[:] = snapshot.requests.known * snapshot.requests.number
                snapshot.runs.extra[:] = snapshot.runs.blocks + 200
                snapshot.backlog.extra[:] = snapshot.backlog.first + 300
                for name in ("snapshot", "plan", "rows"):
                    entry.decision.ClearField(name)
                deltas.encode(snapshot, _decide(snapshot, plan.policy), entry.decision)
            frames += segment.frame(entry)
        path.write_bytes(frames)
        previous_hash = hashlib.sha256(frames).digest()


if __name__ == "__main__":
    policy.decide = _decide
    if sys.argv[1] == "rewrite":
        _rewrite(Path(sys.argv[2]))
    else:
        sys.exit(main.run(sys.argv[1:]))
