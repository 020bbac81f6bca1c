"""Dates the audit by the scheduler's clock, while the node's own is wrong.

Schedulers prune by the times in the record, so a clock that is behind would have it deleted at
once. The shipper leaves the right offset in the spool, where the engine's process finds it.
"""

import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from kvplane.contract.clock import CLOCK_TOLERANCE

log = logging.getLogger(__name__)

_TOLERANCE_NS = CLOCK_TOLERANCE.total_seconds() * 1e9


def told_offset_ns(spool: Path) -> int | None:
    """What to add to the monotonic clock, or None if the node's own clock will do."""
    try:
        return int(_path(spool).read_bytes())
    except (OSError, ValueError):
        return None


def follow(spool: Path, scheduler_ns: int) -> None:
    """A scheduler gives 0 if it doubts its own clock, or is of an earlier release."""
    error_ns = time.time_ns() - scheduler_ns
    offset_ns = scheduler_ns - time.monotonic_ns()
    if not scheduler_ns or abs(error_ns) <= _TOLERANCE_NS:
        forget(spool)
    elif abs(offset_ns - (told_offset_ns(spool) or 0)) > _TOLERANCE_NS:
        log.warning(
            "This node's clock is %d s %s the scheduler's, so its audit is dated by the "
            "scheduler's. Set the clock that is wrong",
            abs(error_ns) / 1e9,
            "ahead of" if error_ns > 0 else "behind",
        )
        draft = spool / f"clock.{os.getpid()}"
        with suppress(OSError):  # a full disk must not stop the shipping that frees it
            draft.write_text(str(offset_ns))
            draft.replace(_path(spool))


def forget(spool: Path) -> None:
    with suppress(OSError):
        _path(spool).unlink()


def _path(spool: Path) -> Path:
    """A monotonic clock is one machine's, and a spool may be shared."""
    return spool / f"{socket.gethostname()}.clock"
