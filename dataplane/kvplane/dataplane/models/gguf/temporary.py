"""A folder that lasts as long as its process, which holds a lock on it meanwhile.

The lock keeps systemd's cleaner away, and tells a live folder from that of a killed process.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from kvplane.common.errors import UserError

_PREFIX = "kvplane-gguf-"


def temporary_folder(name: str) -> Path:
    try:
        parent = Path(tempfile.mkdtemp(prefix=_PREFIX))
        atexit.register(shutil.rmtree, parent, ignore_errors=True)
        fcntl.flock(os.open(parent, os.O_RDONLY), fcntl.LOCK_SH)
        (parent / name).mkdir()
    except OSError as error:
        raise UserError(
            f"A GGUF file's config and tokenizer need a temporary folder ({error}). "
            "Point TMPDIR at a local folder that is writable."
        ) from error
    for other in parent.parent.glob(f"{_PREFIX}*"):
        _remove_if_abandoned(other)
    return parent / name


def _remove_if_abandoned(folder: Path) -> None:
    """Or a node that is killed at every start, as for lack of memory, would fill the disk."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        # An empty one may be so new that it is not locked yet.
        if os.fstat(descriptor).st_uid == os.getuid() and any(folder.iterdir()):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
