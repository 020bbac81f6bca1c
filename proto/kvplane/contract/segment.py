"""The stored form of the audit record, as record.proto describes it.

Nodes write this to their spools and databases keep it, so every later release must read it.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import zstandard
from google.protobuf.message import DecodeError, Message

from kvplane.contract import wire
from kvplane.contract.errors import MalformedError
from kvplane.contract.plan import Plan
from kvplane.contract.snapshot import Requests, Snapshot
from kvplane.v1 import decision_pb2, record_pb2

FORMAT = 1

_FRAME = struct.Struct("<II")


class NewerFormatError(Exception):
    """The segment is sound, but a later release wrote it."""


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def split_frames(data: bytes) -> tuple[list[bytes], int]:
    """Return the bodies of the whole frames, and where they end. A crash may tear the last."""
    bodies, end = [], 0
    while end + _FRAME.size <= len(data):
        length, checksum = _FRAME.unpack_from(data, end)
        body = data[end + _FRAME.size : end + _FRAME.size + length]
        # A tail of zeros, as a power cut can leave, would pass for empty frames.
        if not length or len(body) != length or zlib.crc32(body) != checksum:
            break
        bodies.append(body)
        end += _FRAME.size + length
    return bodies, end


def compress(frames: bytes) -> bytes:
    return zstandard.compress(frames)


class SnapshotDeltas:
    """Codes each snapshot of a segment against the one before, which it mostly repeats."""

    def __init__(self) -> None:
        self._previous: Requests | None = None

    def encode(self, snapshot: Snapshot) -> decision_pb2.Snapshot:
        deltas = self._shift(snapshot.requests, -1)
        self._previous = snapshot.requests
        return wire.encode_snapshot(replace(snapshot, requests=deltas))

    def decode(self, message: decision_pb2.Snapshot) -> Snapshot:
        self._previous = self._shift(Requests(*wire.unpack(message.requests, Requests._fields)), 1)
        whole = decision_pb2.Snapshot()
        whole.CopyFrom(message)
        whole.requests.CopyFrom(decision_pb2.Requests(**wire.pack(self._previous)))
        return wire.decode_snapshot(whole)

    def _shift(self, requests: Requests, sign: int) -> Requests:
        previous = self._previous
        if previous is None or not len(previous.number):
            return requests
        rows = np.searchsorted(previous.number[:-1], requests.number)
        weight = sign * (previous.number[rows] == requests.number)
        shifted = np.array(requests[1:]) + np.array(previous[1:])[:, rows] * weight
        return Requests(requests.number, *shifted)


@dataclass(frozen=True)
class Segment:
    header: record_pb2.Header
    entries: list[record_pb2.Entry]
    hash: bytes

    @classmethod
    def from_payload(cls, payload: bytes) -> "Segment":
        try:
            with zstandard.ZstdDecompressor().stream_reader(payload) as reader:
                size = zstandard.frame_content_size(payload)
                if not 0 <= size <= wire.MAX_MESSAGE_BYTES:
                    raise MalformedError(f"a segment may hold {wire.MAX_MESSAGE_BYTES} bytes")
                data = reader.read(size)
            bodies, end = split_frames(data)
            if not bodies or end != size:
                raise MalformedError(f"the segment is damaged at byte {end}")
            header = record_pb2.Header.FromString(bodies[0])
            if header.format > FORMAT:
                raise NewerFormatError(
                    f"the segment has format {header.format}, and this release reads up to "
                    f"{FORMAT}. Upgrade kvplane here."
                )
            entries = [record_pb2.Entry.FromString(body) for body in bodies[1:]]
        except (zstandard.ZstdError, DecodeError) as error:
            raise MalformedError(f"the segment cannot be read: {error}") from None
        return cls(header, entries, hashlib.sha256(data).digest())

    def decisions(self) -> Iterator[tuple[Snapshot, Plan]]:
        deltas = SnapshotDeltas()
        for entry in self.entries:
            if entry.HasField("decision"):
                yield deltas.decode(entry.decision.snapshot), wire.decode_plan(entry.decision.plan)
