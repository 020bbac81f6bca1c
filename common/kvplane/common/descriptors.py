"""Sharing out a process's file descriptors. Each connection takes one.

Clients get only a part of them, so that the process can always open its own files and connections.
"""

import logging
import math
import resource
import time
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)

_KEPT = 128
_PLENTY = 1 << 20
_COMPLAINT_S = 60


def raise_limit() -> None:
    """Raise the soft limit, often 1,024, as far as the hard one allows. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _finite(soft) < _finite(hard):
        with suppress(ValueError, OSError):  # macOS may allow less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (_finite(hard), hard))


def for_clients() -> int:
    """How many connections the process may accept, over all its ports."""
    limit = _finite(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return limit - min(_KEPT, limit // 2)


def _finite(limit: int) -> int:
    return _PLENTY if limit == resource.RLIM_INFINITY else min(limit, _PLENTY)


class Room:
    """The connections of one port. A few are spare, for probes and refusals."""

    def __init__(self, port: str, connections: int, on_refusal: Callable[[], None] | None = None):
        self.connections = connections
        self.busiest = connections - max(1, connections // 8)
        self.why_full = f"The {port} port is serving {self.busiest:,} connections, its limit."
        self._on_refusal = on_refusal
        self._complained_s = -math.inf

    def note_refusal(self) -> None:
        if self._on_refusal:
            self._on_refusal()
        if time.monotonic() - self._complained_s >= _COMPLAINT_S:
            self._complained_s = time.monotonic()
            log.warning("%s To serve more, raise the limit of open files: ulimit -n", self.why_full)
