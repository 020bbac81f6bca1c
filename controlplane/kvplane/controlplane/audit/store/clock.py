"""The time from which ages are counted. Pruning cannot be undone, so no one clock is trusted."""

import logging
import threading
import time
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from kvplane.contract.clock import CLOCK_TOLERANCE
from kvplane.controlplane.audit.store.tables import epochs

log = logging.getLogger(__name__)

_DISAGREEMENT = "This machine's clock and the database's differ. Set the one that is wrong"
_LEAP = (
    "The clock has leapt, and pruning goes on by the earlier of the two times. "
    "If the new time is right, restart this scheduler"
)


def present(connection: sa.Connection) -> datetime:
    """This machine's time. If PostgreSQL's differs, the nodes' newest record settles it."""
    theirs = _database_time(connection)
    ours = _own_time()
    if abs(theirs - ours) <= CLOCK_TOLERANCE:
        return ours
    newest = connection.scalar(sa.select(sa.func.max(epochs.c.last_at)))
    return sorted([ours, theirs, newest or min(ours, theirs)])[1]


class SteadyClock:
    """The `present`, but for `probation` after a leap, the earlier of the two times."""

    def __init__(self, probation: timedelta) -> None:
        self._probation = probation
        self._lock = threading.Lock()
        self._believed: datetime | None = None
        self._believed_at = _uptime()
        self._doubt = ""

    def read(self, connection: sa.Connection) -> datetime:
        agreed = abs(_database_time(connection) - _own_time()) <= CLOCK_TOLERANCE
        doubt = "" if agreed else _DISAGREEMENT
        now = present(connection)
        with self._lock:
            if expected := self._without_leap(now):
                now = min(now, expected)
                doubt = _LEAP
            else:
                self._believed = now
                self._believed_at = _uptime()
            if doubt not in ("", self._doubt):
                log.warning(doubt)
            self._doubt = doubt
        return now

    def trusted_ns(self) -> int:
        """For nodes to check their clocks by. 0 if ours may be the wrong one."""
        with self._lock:
            in_doubt = not self._believed or self._doubt or self._without_leap(_own_time())
        return 0 if in_doubt else time.time_ns()

    def _without_leap(self, told: datetime) -> datetime | None:
        """What the time would be without the leap to `told`, if that is one."""
        passed = _uptime() - self._believed_at
        if self._believed is None or passed >= self._probation:
            return None
        expected = self._believed + passed
        return expected if abs(told - expected) > CLOCK_TOLERANCE else None


def _own_time() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def _database_time(connection: sa.Connection) -> datetime:
    if connection.dialect.name == "sqlite":
        return _own_time()
    now: datetime = connection.execute(sa.select(sa.func.clock_timestamp())).scalar_one()
    return now.astimezone(UTC)


def _uptime() -> timedelta:
    """Unlike the monotonic clock, Linux's boot time goes on while the machine is suspended."""
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    return timedelta(seconds=time.clock_gettime(clock))
