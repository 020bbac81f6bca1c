"""The stored form of the audit record, as record.proto describes it.

Nodes write this to their spools and databases keep it, so every later release must read it.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import zstandard
from google.protobuf.message import DecodeError, Message

from kvplane.common.errors import MalformedError
from kvplane.contract import fleet_wire, wire
from kvplane.contract.fleet import FleetSnapshot, Placement
from kvplane.contract.plan import Plan
from kvplane.contract.record.deltas import COLUMNS, FORMAT_2_COLUMNS, Deltas, Format1Deltas
from kvplane.contract.snapshot import Snapshot
from kvplane.v1 import record_pb2

_STATED_FORMAT = 2
"""What a header states: the oldest format whose readers can read the segment.

Nodes write format 3, which only adds to format 2. So a scheduler of format 2 takes their audit.
"""

FLEET_FORMAT = 4
"""Stated only where it is needed, so that a node without a router still suits those schedulers."""

_NEWEST_FORMAT = 4
PREFIX_HASH_BYTES = 4

_FRAME = struct.Struct("<II")


class NewerFormatError(Exception):
    """The segment is sound, but a later release wrote it."""


def new_header(node: str, epoch: str, model: str, revision: str) -> record_pb2.Header:
    """For segments whose decisions `Deltas` encodes."""
    return record_pb2.Header(
        format=_STATED_FORMAT,
        columns=COLUMNS,
        node=node,
        epoch=epoch,
        model=model,
        revision=revision,
    )


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def split_frames(data: bytes) -> tuple[list[bytes], int]:
    """Return the bodies of the whole frames, and where they end. A crash may tear the last."""
    bodies = []
    end = 0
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


@dataclass(frozen=True)
class Segment:
    header: record_pb2.Header
    entries: list[record_pb2.Entry]
    hash: bytes

    @classmethod
    def from_payload(cls, payload: bytes) -> "Segment":
        try:
            size = zstandard.frame_content_size(payload)
            if not 0 <= size <= wire.MAX_MESSAGE_BYTES:
                raise MalformedError(f"a segment may hold {wire.MAX_MESSAGE_BYTES} bytes")
            data = zstandard.ZstdDecompressor().decompress(payload, allow_extra_data=False)
            bodies, end = split_frames(data)
            if not bodies or end != size:
                raise MalformedError(f"the segment is damaged at byte {end}")
            header = record_pb2.Header.FromString(bodies[0])
            if header.format > _NEWEST_FORMAT:
                raise NewerFormatError(
                    f"the segment has format {header.format}, and this release reads up to "
                    f"{_NEWEST_FORMAT}. Upgrade kvplane here."
                )
            entries = [record_pb2.Entry.FromString(body) for body in bodies[1:]]
        except (zstandard.ZstdError, DecodeError) as error:
            raise MalformedError(f"the segment cannot be read: {error}") from None
        return cls(header=header, entries=entries, hash=hashlib.sha256(data).digest())

    @property
    def columns(self) -> Sequence[str]:
        """As TABLE.COLUMN."""
        return self.header.columns or FORMAT_2_COLUMNS

    def turns(self) -> Iterator[tuple[record_pb2.Entry, tuple[Snapshot, Plan] | None]]:
        """Each entry, with its decision decoded."""
        deltas = Format1Deltas() if self.header.format == 1 else Deltas(self.columns)
        for entry in self.entries:
            yield entry, deltas.decode(entry.decision) if entry.HasField("decision") else None

    def placings(self) -> Iterator[tuple[record_pb2.Placing, FleetSnapshot, Placement]]:
        """A router's placements, decoded."""
        for placing in (entry.placing for entry in self.entries if entry.HasField("placing")):
            snapshot = fleet_wire.decode_snapshot(placing.snapshot)
            if not all(0 <= each.row < len(snapshot) for each in placing.assignments):
                raise MalformedError("an assignment names a request that its snapshot lacks")
            yield placing, snapshot, fleet_wire.decode_placement(placing.placement, snapshot)
