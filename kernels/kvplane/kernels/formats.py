"""The formats of quantised weights in memory, onto which every file format maps exactly.

Each weight of an [outputs, inputs] matrix is a small code. Along a row, a group of weights shares
a scale, and each subgroup of the group may have a subscale of one byte:

    weight = scale * subscale * (the code's value - zero) - minimum * subminimum

This module needs no torch, since sizes are reckoned from a config alone.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

SMALLEST_GROUP = 16
"""Groups and subgroups are multiples of this."""

ITEM_BYTES = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
}


class Code(Enum):
    INT4 = "int4"  # Integer codes are unsigned.
    INT5 = "int5"
    INT6 = "int6"
    INT8 = "int8"
    FP4 = "fp4"  # e2m1
    FP8 = "fp8"  # e4m3, with no infinity

    @property
    def bits(self) -> int:
        return int(self.value[-1])

    @property
    def is_integer(self) -> bool:
        return self not in (Code.FP4, Code.FP8)


class Offset(Enum):
    NONE = "none"  # An integer's zero is the middle of its range: 8 for 4 bits.
    ZERO_POINT = "zero points"  # Each group has its zero, of one byte.
    MINIMUM = "minimums"  # Zero is 0. Each group has a minimum, and each subgroup a subminimum.


class Plane(NamedTuple):
    """One of a weight's tensors. It has a row for each output."""

    span: int  # the inputs that one of its items stands for, or 0 for the whole row
    dtype: str

    def columns(self, inputs: int) -> int:
        return -(-inputs // self.span) if self.span else 1


@dataclass(frozen=True)
class Format:
    code: Code
    group: int = 0  # or 0 for the whole row. A row's last group may be short.
    scale_dtype: str = "float32"
    subgroup: int = 0  # or 0 for no subscales
    offset: Offset = Offset.NONE

    def __post_init__(self) -> None:
        assert self.subgroup % SMALLEST_GROUP == 0
        assert self.group % (self.subgroup or SMALLEST_GROUP) == 0
        assert self.offset is Offset.NONE or self.code.is_integer
        assert self.offset is not Offset.MINIMUM or self.subgroup
        assert self.offset is not Offset.ZERO_POINT or not self.subgroup

    def __str__(self) -> str:
        shared = self.subgroup or self.group
        return f"{self.code.value} in groups of {shared}" if shared else f"{self.code.value} by row"

    @property
    def planes(self) -> dict[str, Plane]:
        """Codes that share a byte fill it from its lowest bits up."""
        bits = self.code.bits
        planes = {
            "codes": Plane(1 if bits == 8 else 2, "uint8"),  # of 5 or 6 bits, the lowest 4
            "scales": Plane(self.group, self.scale_dtype),
        }
        if 4 < bits < 8:
            planes["high_bits"] = Plane(8 // (bits - 4), "uint8")
        if self.subgroup:
            dtype = "int8" if self.code.is_integer else "float8_e4m3fn"
            planes["subscales"] = Plane(self.subgroup, dtype)
        if self.offset is Offset.ZERO_POINT:
            planes["zero_points"] = Plane(self.group, "uint8")
        if self.offset is Offset.MINIMUM:
            planes["minimums"] = Plane(self.group, self.scale_dtype)
            planes["subminimums"] = Plane(self.subgroup, "int8")
        return planes

    def nbytes(self, outputs: int, inputs: int) -> int:
        row = sum(plane.columns(inputs) * ITEM_BYTES[plane.dtype] for plane in self.planes.values())
        return outputs * row

    def can_cut_at(self, column: int) -> bool:
        return column % (self.subgroup or SMALLEST_GROUP) == 0

    def from_column(self, column: int) -> "Format":
        """Of the inputs from there on. A cut inside a group makes smaller groups of equal scale."""
        assert self.can_cut_at(column)
        return replace(self, group=math.gcd(self.group, column)) if self.group else self


Q8_0 = Format(Code.INT8, 32, "float16")
Q4_0 = Format(Code.INT4, 32, "float16")
Q4_K = Format(Code.INT4, 256, "float16", subgroup=32, offset=Offset.MINIMUM)
Q5_K = Format(Code.INT5, 256, "float16", subgroup=32, offset=Offset.MINIMUM)
Q6_K = Format(Code.INT6, 256, "float16", subgroup=16)
MXFP4 = Format(Code.FP4, 32, "bfloat16")  # which holds any of its powers of two
NVFP4 = Format(Code.FP4, subgroup=16)
