"""Where a node's spool goes."""

import hashlib
import os
from pathlib import Path

from kvplane.dataplane.audit import spool


def spool_folder(named: str | None, destination: str) -> Path:
    """Each destination has a default spool of its own, so leftovers go to the right database."""
    if destination.startswith("sqlite"):  # its path may be relative
        destination = str(Path(destination.partition(":///")[2]).absolute())
    state = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
    default = state / "kvplane/spool" / hashlib.sha256(destination.encode()).hexdigest()[:16]
    folder = Path(named).absolute() if named else default
    spool.prepare(folder)
    return folder
