"""Reads the start of a GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` needs the whole file on disk, takes seconds for a large vocabulary, and believes
any count. This reads a stream, and checks each count before it acts on it.
"""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from kvplane.common.errors import UserError

LONGEST_HEADER = 256 * 2**20
"""Gemma's, with 262,144 tokens, has less than 16 MiB."""

_VERSIONS = (2, 3)
_MOST_ENTRIES = 2**16  # of tensors, or of metadata
_MOST_ITEMS = 2**22  # of an array
_MOST_AXES = 4
_NUMBERS = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT8: "u1",
    GGUFValueType.INT8: "i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
}
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}

T = TypeVar("T")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: str
    offset: int  # from the start of the file
    nbytes: int  # or 0 if the type is not known


@dataclass(frozen=True)
class Header:
    name: str  # of the file, as the user knows it
    path: Path | None  # None if the file has yet to be downloaded
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def section(self, prefix: str, kind: type[T]) -> T:
        """The metadata whose keys start so, as a struct."""
        given = {
            key.removeprefix(prefix): value
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        }
        try:
            return msgspec.convert(given, kind)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$.", f"`{prefix}").replace("field `", f"key `{prefix}")
            raise UserError(
                f"The metadata of {self.name} is not valid: {problem}. Choose another file, or "
                "convert the model again with llama.cpp's convert_hf_to_gguf.py."
            ) from None


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(file, path.stat().st_size, str(path), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the file.") from error


def parse_header(stream: IO[bytes], size: int, name: str, path: Path | None = None) -> Header:
    """Raise UserError unless a file of that size can hold all that the stream's start lists."""
    _require_gguf(stream.read(8), name)
    reader = _Reader(stream, position=8)
    try:
        tensor_count = reader.count("tensors", _MOST_ENTRIES)
        key_count = reader.count("keys", _MOST_ENTRIES)
        metadata = {reader.text(): reader.value(reader.uint32()) for _ in range(key_count)}
        alignment = metadata.get("general.alignment", 32)
        tensors = reader.tensors(tensor_count, alignment)
        _require_places(tensors, alignment, size)
    except EOFError as error:
        raise UserError(
            f"{name} is truncated: it has {size:,} bytes, but {error}. Download or copy it again."
        ) from None
    except ValueError as error:
        raise UserError(f"{name} is damaged: {error}. Download or copy it again.") from None
    return Header(name=name, path=path, metadata=metadata, tensors=tensors)


def _require_gguf(start: bytes, name: str) -> None:
    if start == b"version ":
        raise UserError(f"{name} is only a Git LFS pointer. Run git lfs pull in its folder.")
    if start.lstrip().startswith(b"<"):
        raise UserError(
            f"{name} is a web page, not a GGUF file. Download it from the address that has "
            "/resolve/ in place of /blob/, or name it as owner/repository/file.gguf."
        )
    if len(start) < 8 or not start.startswith(b"GGUF"):
        found = f"starts with {start!r}" if start else "is empty"
        raise UserError(f"{name} is not a GGUF file: it {found}. Download or copy it again.")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise UserError(f"{name} is for big-endian machines. Choose the little-endian file.")
    if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
        raise UserError(
            f"{name} is of GGUF version {version}, and only 2 and 3 are supported. "
            "Choose another file, or convert the model again with llama.cpp."
        )


def _require_places(tensors: dict[str, TensorInfo], alignment: int, size: int) -> None:
    """Tensors fill the file without gaps, so one of a wrong type or shape does not fit."""
    if (last := max((info.offset + info.nbytes for info in tensors.values()), default=0)) > size:
        raise EOFError(f"its tensors end at byte {last:,}")
    places = pairwise([*(info.offset for info in tensors.values()), size])
    for (name, info), (start, end) in zip(tensors.items(), places, strict=True):
        if info.nbytes and not 0 <= end - start - info.nbytes < alignment:
            raise ValueError(
                f"{name} has {end - start:,} bytes, but {info.shape} in {info.type} takes "
                f"{info.nbytes:,}"
            )


class _Reader:
    """Raises EOFError where the stream ends, and ValueError for what makes no sense."""

    def __init__(self, stream: IO[bytes], position: int) -> None:
        self._stream = stream
        self._position = position

    def uint32(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self._take(8), "little")

    def count(self, what: str, most: int) -> int:
        if (count := self.uint64()) > most:
            raise ValueError(f"its header claims {count:,} {what}")
        return count

    def text(self) -> str:
        return self._take(self.uint64()).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._values(self.uint32(), self.count("items in an array", _MOST_ITEMS))
        [value] = self._values(kind, 1)
        # The shortest decimal, so that a temperature of 0.6 is not 0.6000000238.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def tensors(self, count: int, alignment: object) -> dict[str, TensorInfo]:
        if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
            raise ValueError(f"general.alignment is {alignment!r:.40}, which is no power of two")
        listed = [(self.text(), self._shape(), self.uint32(), self.uint64()) for _ in range(count)]
        start = self._position + -self._position % alignment
        tensors = {}
        for name, shape, kind, offset in sorted(listed, key=lambda entry: entry[-1]):
            if name in tensors:
                raise ValueError(f"it lists {name} twice")
            tensors[name] = TensorInfo(
                shape=shape,
                type=_TYPE_NAMES.get(kind, f"type {kind}"),
                offset=start + offset,
                nbytes=_nbytes(name, shape, kind),
            )
        return tensors

    def _shape(self) -> tuple[int, ...]:
        if not 1 <= (axes := self.uint32()) <= _MOST_AXES:
            raise ValueError(f"its header claims a tensor of {axes:,} axes")
        return struct.unpack(f"<{axes}Q", self._take(8 * axes))[::-1]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[GGUFValueType(kind)])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > LONGEST_HEADER:
            raise ValueError(f"its header claims to be at least {self._position:,} bytes long")
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError("its header goes on")
        return data


def _nbytes(name: str, shape: tuple[int, ...], kind: int) -> int:
    if kind not in _TYPE_NAMES:
        return 0
    weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    if shape[-1] % weights:
        raise ValueError(
            f"{name} has rows of {shape[-1]:,}, but {_TYPE_NAMES[kind]} has blocks of {weights}"
        )
    return math.prod(shape) // weights * block_bytes
