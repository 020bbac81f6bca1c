"""Ships the spool through `Record`, and deletes a segment only once it is committed.

It runs outside the engine's process, so a slow or absent database never delays a token.
A segment that fails by itself is held back and tried again, while the others go on.
"""

import contextlib
import errno
import fcntl
import logging
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import grpc

from kvplane.common.access import Access
from kvplane.contract.record import segment
from kvplane.dataplane.audit import clock, spool
from kvplane.dataplane.scheduler_client.replicas import Recorder, Replicas
from kvplane.v1 import scheduler_pb2

log = logging.getLogger(__name__)

_POLL_S = 0.3
_RETRY_S = 1.0
_RECORD_TIMEOUT_S = 10.0
_RETRY_HELD_S = 10.0
# Any other status means that no segment would fare better. An earlier release's bug is UNKNOWN.
_OF_ONE_SEGMENT = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNKNOWN,
)
_OPEN = Access()


class Lag(NamedTuple):
    seconds: float  # since the oldest unshipped segment was last written
    bytes: int


class Shipper:
    def __init__(self, folder: Path, address: str, access: Access = _OPEN) -> None:
        self._folder = folder
        self._recorder = Recorder(Replicas(address, access))
        self._stopping = threading.Event()
        self._failing = False
        self._held: deque[Path] = deque()
        self._retry_held_at = 0.0
        self._oldest_s: float | None = None
        self._bytes = 0
        clock.forget(folder)  # the machine may have been restarted since
        self._thread = threading.Thread(target=self._run, name="shipper", daemon=True)
        self._thread.start()

    @property
    def lag(self) -> Lag:
        """What waits in the spool. It reads no file, and any thread may ask."""
        oldest_s = self._oldest_s
        return Lag(max(0.0, time.time() - oldest_s) if oldest_s else 0.0, self._bytes)

    def close(self) -> None:
        """Ship what is left. What no scheduler takes stays for the node's next start."""
        self._stopping.set()
        self._thread.join()
        self._retry_held_at = 0.0
        if not self._ship_all() or self._held:
            log.warning("Audit segments stay in %s until this node starts again", self._folder)
        self._recorder.close()

    def _run(self) -> None:
        while not self._stopping.wait(_RETRY_S if self._failing else _POLL_S):
            self._ship_all()

    def _ship_all(self) -> bool:
        try:
            self._ship_new()
            self._retry_held()
        except Exception as error:  # not even a bug here may end the shipping
            if not self._failing:
                cause = error.details() if isinstance(error, grpc.RpcError) else error
                is_bug = not isinstance(error, OSError | grpc.RpcError)
                log.warning("The audit waits in %s: %s", self._folder, cause, exc_info=is_bug)
            self._failing = True
            return False
        if self._failing:
            log.info("The audit is shipped again")
        self._failing = False
        return True

    def _ship_new(self) -> None:
        waiting = self._waiting()
        held = set(self._held)
        self._bytes = sum(size for _, _, size in waiting)
        oldest_held_s = None
        for path, written_s, size in waiting:
            self._oldest_s = oldest_held_s or written_s
            if path not in held and self._try(path):
                self._bytes -= size
            else:
                oldest_held_s = self._oldest_s
        self._oldest_s = oldest_held_s

    def _retry_held(self) -> None:
        """They take turns, and the first to fail ends this: a whole spool may be held."""
        while self._held and time.monotonic() >= self._retry_held_at:
            self._try(self._held.popleft())

    def _try(self, path: Path) -> bool:
        """Return False if the segment is held."""
        try:
            self._ship(path)
        except grpc.RpcError as error:
            if error.code() not in _OF_ONE_SEGMENT:
                raise
            cause = error.details()
        except OSError as error:
            if error.filename != str(path) or error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            cause = error.strerror
        else:
            return True
        if time.monotonic() >= self._retry_held_at:
            log.warning("The audit waits in %s, and later segments go on: %s", path, cause)
            self._retry_held_at = time.monotonic() + _RETRY_HELD_S
        self._held.append(path)
        return False

    def _waiting(self) -> list[tuple[Path, float, int]]:
        waiting = []
        for path in spool.segments(self._folder) if self._folder.exists() else ():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                waiting.append((path, status.st_mtime, status.st_size))
        return waiting

    def _ship(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                if path.suffix == spool.OPEN:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                data = file.read()
        except (BlockingIOError, FileNotFoundError):  # still being written, or just renamed
            return
        bodies, end = segment.split_frames(data)
        if bodies:
            try:
                sent = scheduler_pb2.Segment(payload=segment.compress(data[:end]))
                receipt = self._recorder.record(sent, _RECORD_TIMEOUT_S)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                self._set_aside(path, f"the scheduler refuses it: {error.details()}")
                return
            clock.follow(self._folder, receipt.now_ns)
        if end < len(data):
            self._set_aside(path, f"its last {len(data) - end} bytes are torn or damaged")
        else:
            path.unlink(missing_ok=True)

    def _set_aside(self, path: Path, why: str) -> None:
        log.warning("Keeping %s, since %s", path.rename(path.with_suffix(".damaged")), why)
