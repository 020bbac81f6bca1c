"""Ships the spool through `Record`, and deletes a segment only once it is committed.

It runs outside the engine's process, so a slow or absent database never delays a token.
"""

import contextlib
import fcntl
import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

import grpc

from kvplane.common.access import Access
from kvplane.contract.record import segment
from kvplane.dataplane.audit import spool
from kvplane.dataplane.scheduler_client.replicas import Recorder, Replicas
from kvplane.v1 import scheduler_pb2

log = logging.getLogger(__name__)

_POLL_S = 0.3
_RETRY_S = 1.0
_RECORD_TIMEOUT_S = 10.0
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
        self._oldest_s: float | None = None
        self._bytes = 0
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
        if not self._ship_all():
            log.warning("Audit segments stay in %s until this node starts again", self._folder)
        self._recorder.close()

    def _run(self) -> None:
        while not self._stopping.wait(_RETRY_S if self._failing else _POLL_S):
            self._ship_all()

    def _ship_all(self) -> bool:
        try:
            waiting = self._waiting()
            self._bytes = sum(size for _, _, size in waiting)
            for path, self._oldest_s, size in waiting:
                self._ship(path)
                self._bytes -= size
            self._oldest_s = None
        except (OSError, grpc.RpcError) as error:
            if not self._failing:
                cause = error.details() if isinstance(error, grpc.RpcError) else error
                log.warning("The audit waits in %s: %s", self._folder, cause)
            self._failing = True
            return False
        if self._failing:
            log.info("The audit is shipped again")
        self._failing = False
        return True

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
                payload = segment.compress(data[:end])
                self._recorder.record(scheduler_pb2.Segment(payload=payload), _RECORD_TIMEOUT_S)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                self._set_aside(path, f"the scheduler refuses it: {error.details()}")
                return
        if end < len(data):
            self._set_aside(path, f"its last {len(data) - end} bytes are torn or damaged")
        else:
            path.unlink(missing_ok=True)

    def _set_aside(self, path: Path, why: str) -> None:
        log.warning("Keeping %s, since %s", path.rename(path.with_suffix(".damaged")), why)
