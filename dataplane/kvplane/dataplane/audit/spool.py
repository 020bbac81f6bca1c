"""The spool: audit segments on the node's disk, until a scheduler has committed them.

A segment is the file `EPOCH-SEQUENCE.open` while its writer appends to it and holds its lock,
and `.closed` afterwards. An open file that nobody has locked was left by a node that died.
Writing never raises and never waits for anyone: what cannot be written is counted as a gap.
"""

import contextlib
import fcntl
import hashlib
import logging
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from kvplane.common.errors import UserError
from kvplane.contract.record import segment
from kvplane.contract.record.deltas import Deltas
from kvplane.contract.record.epoch import new_epoch
from kvplane.dataplane.audit.clock import told_offset_ns
from kvplane.v1 import record_pb2

log = logging.getLogger(__name__)

OPEN = ".open"
CLOSED = ".closed"

SEGMENT_NS = 1_000_000_000
_SEGMENT_BYTES = 4 << 20

MakeEntry = Callable[[Deltas], record_pb2.Entry]
"""A decision is stored as its changes to the one before it in the same segment."""


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write the audit spool in {folder}: {error.strerror}. "
            "Name a writable folder with --spool."
        ) from None


def segments(folder: Path) -> list[Path]:
    """The spool's segments, oldest first."""
    return sorted(path for path in folder.iterdir() if path.suffix in (OPEN, CLOSED))


@dataclass
class _OpenSegment:
    path: Path
    file: FileIO
    opened_ns: int
    deltas: Deltas
    frames: bytearray = field(default_factory=bytearray)  # hashed at the end, in one go

    def write(self, frame: bytes) -> None:
        try:
            written = self.file.write(frame)
            while written < len(frame):
                written += self.file.write(frame[written:])
        except OSError:
            self.file.truncate(len(self.frames))  # or the shipper would keep the file as damaged
            raise
        self.frames += frame


class SpoolWriter:
    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        node: str,
        model: str,
        revision: str,
        *,
        seat: str | None = None,
        host: str = "",
    ) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        epoch = new_epoch(seat, host)
        self._header = segment.new_header(node=node, epoch=epoch, model=model, revision=revision)
        self._open: _OpenSegment | None = None
        self._unshipped: deque[tuple[Path, int]] = deque()
        self._unshipped_bytes = 0
        self._lost = 0
        for path in segments(folder):
            with contextlib.suppress(FileNotFoundError):
                self._count(path, path.stat().st_size)

    def register(self, settings: record_pb2.NodeSettings) -> None:
        """Put the epoch on record, with the settings of the engine whose entries will follow."""
        self._header.settings.CopyFrom(settings)
        self.can_record()
        self._close()

    def require_format(self, least: int) -> None:
        """From now on, entries need a reader of this format."""
        if self._header.format < least:
            self._close()
            self._header.format = least

    def write(self, make: MakeEntry) -> bool:
        """Return False if the entry is lost."""
        try:
            self._write(make)
        except Exception as error:  # not even a bug here may end the requests in flight
            if not self._lost:
                told = "The audit has a gap from here: cannot write %s: %s"
                log.error(told, self._folder, error, exc_info=not isinstance(error, OSError))
            self._lost += 1
            self._close()
            return False
        return True

    def note_delivery(self, request_id: str, lag_ns: int) -> None:
        """The client took its last token this long after the request had ended."""
        delivery = record_pb2.Delivery(request=request_id, lag_ns=lag_ns)
        self.write(lambda _: record_pb2.Entry(delivery=delivery))

    def can_record(self) -> bool:
        """Whether there is room for the next entry. If so, any gap is on record by now."""
        try:
            if self._lost:
                self._write(lambda _: record_pb2.Entry())
            elif self._open is None:
                self._open_segment()
        except OSError:
            self._close()
            return False
        return True

    def close_segment(self) -> None:
        """Hand over all that is written, and put a gap on record if there is room by now."""
        if self._lost:
            self.can_record()
        self._close()

    def seal(self) -> None:
        """End the epoch. Without this, nobody can tell whether its tail is missing."""
        self._max_bytes = self._unshipped_bytes + 1  # a seal is worth its few bytes
        self.write(lambda _: record_pb2.Entry(seal=True))
        self._close()

    def _write(self, make: MakeEntry) -> None:
        current = self._open or self._open_segment()
        entry = make(current.deltas)
        entry.lost_before = self._lost
        current.write(segment.frame(entry))
        if self._lost:
            log.warning("The audit is written again, after a gap of %d entries", self._lost)
            self._lost = 0
        age_ns = time.monotonic_ns() - current.opened_ns
        if age_ns > SEGMENT_NS or len(current.frames) > _SEGMENT_BYTES:
            self._close()

    def _close(self) -> None:
        current = self._open
        if current is None:
            return
        self._open = None
        path = current.path
        with contextlib.suppress(OSError):  # unlocked, an open file is shipped all the same
            path = path.rename(path.with_suffix(CLOSED))
        with contextlib.suppress(OSError):
            current.file.close()
        self._count(path, len(current.frames))
        self._header.sequence += 1
        self._header.previous_hash = hashlib.sha256(current.frames).digest()

    def _count(self, path: Path, size: int) -> None:
        self._unshipped.append((path, size))
        self._unshipped_bytes += size

    def _open_segment(self) -> _OpenSegment:
        while self._unshipped and not self._unshipped[0][0].exists():
            self._unshipped_bytes -= self._unshipped.popleft()[1]
        if self._unshipped_bytes >= self._max_bytes:
            raise OSError(f"the spool has reached --spool-max-bytes ({self._max_bytes})")
        header = self._header
        now = time.monotonic_ns()
        header.opened_ns = now
        header.utc_offset_ns = told_offset_ns(self._folder) or time.time_ns() - now
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{header.epoch}-{header.sequence:012d}{OPEN}"
        # It gets its name only once it is locked, or a shipper would take it for an orphan.
        draft = path.with_suffix(".new")
        file = FileIO(draft, "w")
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            opened = _OpenSegment(path, file, now, Deltas())
            opened.write(segment.frame(header))
            draft.rename(path)
        except OSError:
            file.close()
            draft.unlink(missing_ok=True)
            raise
        self._open = opened
        return opened
