"""The last release, taken from git: the baseline of the protos, and the peer of a mixed fleet."""

import shlex
import subprocess
import sys
from unittest import mock

from support import needs, processes

COMMIT = "95ea944"
"""Move this on at each release."""


class Release:
    def __init__(self, folder):
        git = [needs.program("git"), "archive", COMMIT]
        archive = subprocess.run(git, cwd=needs.REPOSITORY, capture_output=True)
        if archive.returncode:
            needs.missing(f"the released commit {COMMIT}, which a shallow clone lacks")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        self.proto = folder / "proto"

        # As a namespace package, `kvplane` would take in the installed tree's roots as well.
        parts = [str(part) for part in folder.glob("*/kvplane") if part.parent.name != "helm"]
        self.search_path = folder / "alone"
        (self.search_path / "kvplane").mkdir(parents=True)
        (self.search_path / "kvplane/__init__.py").write_text(f"__path__ = {parts!r}\n")

        self._command = folder / "kvplane-released"
        python = ["env", f"PYTHONPATH={self.search_path}", sys.executable, "-P"]
        self._command.write_text(f'#!/bin/sh\nexec {shlex.join(python)} -m kvplane.tools "$@"\n')
        self._command.chmod(0o755)

    def installed(self):
        """Within this context, `support.processes` starts the release's commands."""
        return mock.patch.object(processes, "KVPLANE", str(self._command))
