"""A node's seat in its spool, which several nodes may share.

A seat is a locked file, so it has one holder at a time. Whoever gets it thereby proves that the
holder before has ended, even if that one was killed and could not say so.
"""

import fcntl
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from os import fstat
from pathlib import Path

from kvplane.contract.record.epoch import tag

log = logging.getLogger(__name__)


@contextmanager
def take_seat(folder: Path, host: str) -> Iterator[str]:
    """Hold the first free seat, and give its name."""
    with ExitStack() as held:
        try:
            for number in count():
                with suppress(BlockingIOError):
                    name = held.enter_context(_seat(folder / f"seat-{number}", host))
                    break
        except OSError as error:  # a full disk must not keep a node from serving
            log.warning("Cannot take a seat in the spool %s: %s", folder, error)
            name = secrets.token_hex(4)
        yield name


@contextmanager
def _seat(path: Path, host: str) -> Iterator[str]:
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not fstat(file.fileno()).st_nlink:  # its holder has just removed it
            raise BlockingIOError
        # A holder that died has left the name, which holds even if the host's name has changed.
        file.seek(0)
        name = file.read().decode(errors="replace")
        if not re.fullmatch("[0-9a-f]{8}", name):
            name = tag(host, str(path))
            file.truncate(0)
            file.write(name.encode())
        try:
            yield name
        finally:
            with suppress(OSError):
                path.unlink()
