"""How quantised weights lie in a GPU's memory, and the module of kernels that reads them.

A matrix is cut into tiles of 32 rows, each with 64 bytes of codes: 128 inputs of 4 bits, or 64 of
8. A warp multiplies by one tile at a time. Lane 4q + r takes the rows of quad q, 4q to 4q + 3, and
of each the r-th 16 bytes, which is a run of 32 or 16 neighbouring inputs. Experts that are not
quantised are tiled too, with each weight as a code of 16 bits.

Tensor cores deal the inputs out to the lanes in another order. But a sum does not depend on its
order, so the lanes just take the same runs of the activations. A run then needs only one or two
scales.

    codes    [band of 32 rows, tile, row of a quad, lane, 16 bytes]
    details  [band of 32 rows, tile, plane, quad, column, row of the quad]

The details are all planes but the codes. A scale that spans several tiles is repeated in each.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.cuda.launch import (
    BYTES,
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    ROW_THREADS,
    VECTOR,
    WARP,
    Module,
    Struct,
)
from kvplane.kernels.formats import ITEM_BYTES, Code, Format, Offset, Plane
from kvplane.kernels.operations import Matrix
from kvplane.kernels.weights import Quantised, Weight, format_of, pack_bits, row_slices, unpack_bits

BAND = 32
QUAD = 4
TILE_ROW_BYTES = 64
BLOCK_BANDS = 4
"""A block has a warp for each, and they share its activations."""

MULTIPLY = {16: "multiply_16", 32: "multiply_32", 64: "multiply_64"}
"""The product's kernels, by the tokens that a block takes."""

MOST_BLOCKS = {16: 3, 32: 3, 64: 2}
"""Of each kernel, that a multiprocessor has registers for."""

MOST_STAGES = 5
SHARED_BUDGET = 72 * 1024
"""A multiprocessor has this three times on an H100, and twice on an A100."""

LARGEST_EXPONENT = 14
"""Weights are scaled to below this power of two, a quarter of float16's range."""

LOWEST_EXPONENT = -100
"""Of a row's scales, so that neither a row scale nor its inverse is subnormal in float32."""

_C_TYPES = {
    "float32": "float",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float8_e4m3fn": "Float8",
    "int8": "signed char",
    "uint8": "Byte",
}

_PRODUCT = Struct(
    "Product",
    {
        BYTES: "codes details",
        HALVES: "x bias out",
        FLOATS: "row_scales partials",
        INT: "tiles inputs outputs out_stride first_column tokens splits",
    },
)
TILE_KERNELS = {
    **dict.fromkeys(MULTIPLY.values(), _PRODUCT),
    "sum_splits": _PRODUCT,
    "dequantise": Struct(
        "Dequantising",
        {
            BYTES: "codes details",
            HALVES: "out",
            FLOATS: "row_scales",
            INT: "tiles inputs first_band",
        },
    ),
    "embed_quantised": Struct(
        "QuantisedEmbedding",
        {
            BYTES: "codes details",
            FLOATS: "row_scales out",
            INTS: "token_ids drawn",
            INT: "tiles rows width first_id",
            FLOAT: "scale",
        },
    ),
}
FP8_KERNELS = {
    "round_to_fp8": Struct(
        "Rounding", {HALVES: "x", BYTES: "out", FLOATS: "scales", INT: "width out_stride"}
    ),
}


@dataclass(frozen=True)
class Tiling(Module):
    """A model needs one for each of its formats."""

    files: ClassVar[tuple[str, ...]] = ("weights.cuh", "bands.cuh", "products.cu")
    format: Format | None

    def __str__(self) -> str:
        code = self.format.code.value if self.format else "plain"
        return f"{str(self.dtype).removeprefix('torch.')}-{code}"

    @property
    def inputs(self) -> int:
        """Of one tile."""
        if self.format is None:
            return TILE_ROW_BYTES // self.dtype.itemsize
        return TILE_ROW_BYTES * self.format.planes["codes"].span

    @property
    def by_row(self) -> bool:
        """Whether the format's scales can be the row scales."""
        return self.format is None or (not self.format.group and self.format.offset is Offset.NONE)

    @property
    def suits_torch(self) -> bool:
        """Whether torch's FP8 product takes the format. Its codes then stay in whole rows."""
        return self.format is not None and self.format.code is Code.FP8 and not self.details

    @cached_property
    def details(self) -> dict[str, Plane]:
        if self.format is None:
            return {}
        planes = {
            name: Plane(math.gcd(plane.span, self.inputs), plane.dtype)
            for name, plane in self.format.planes.items()
            if name != "codes" and not (name == "scales" and self.by_row)
        }
        if "high_bits" in planes:  # They are read a word at a time, and so take a float32's place.
            planes["high_bits"] = Plane(4 * planes["high_bits"].span, "float32")
        return planes

    @cached_property
    def detail_bytes(self) -> dict[str, int]:
        """Of one tile."""
        return {
            name: BAND * plane.columns(self.inputs) * ITEM_BYTES[plane.dtype]
            for name, plane in self.details.items()
        }

    @cached_property
    def constants(self) -> dict[str, object]:
        spans = [plane.span for name, plane in self.details.items() if name != "high_bits"]
        constants: dict[str, object] = {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "ROW_THREADS": ROW_THREADS,
            "BLOCK_BANDS": BLOCK_BANDS,
            "CODE_BITS": self.format.code.bits if self.format else 16,
            "INTEGER_CODES": int(self.format is not None and self.format.code.is_integer),
            "WHOLE_ROWS": int(self.suits_torch),
            "SCALING_SPAN": math.gcd(*spans),  # the inputs that are scaled alike, or 0 for all
            "DETAIL_BYTES": sum(self.detail_bytes.values()),
        }
        offset = 0
        for name, plane in self.details.items():
            constants[name.upper()] = f"Plane<{_C_TYPES[plane.dtype]}, {plane.span}, {offset}>"
            offset += self.detail_bytes[name]
        for tokens in MULTIPLY:
            constants[f"BLOCKS_{tokens}"] = MOST_BLOCKS[tokens]
            constants[f"STAGES_{tokens}"] = self._stages(tokens)
            constants[f"SHARED_{tokens}"] = self._stages(tokens) * self._stage_bytes(tokens)
        return constants

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return TILE_KERNELS | FP8_KERNELS if self.suits_torch else TILE_KERNELS

    def threads(self, kernel: str) -> int:
        return BLOCK_BANDS * WARP if kernel in MULTIPLY.values() else ROW_THREADS

    def shared_bytes(self, kernel: str) -> int:
        sizes = {name: self._stages(n) * self._stage_bytes(n) for n, name in MULTIPLY.items()}
        return (sizes | {"round_to_fp8": WARP * 4}).get(kernel, 0)

    def _stages(self, tokens: int) -> int:
        return min(MOST_STAGES, SHARED_BUDGET // self._stage_bytes(tokens))

    def _stage_bytes(self, tokens: int) -> int:
        """A tile for each warp, and the activations, with 16 bytes of padding for each token."""
        tile = BAND * TILE_ROW_BYTES + sum(self.detail_bytes.values())
        return BLOCK_BANDS * tile + tokens * (self.inputs + VECTOR) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class TiledMatrix(Matrix):
    """`data` has the codes. The kernels divide a row's weights by its row scale before they round
    them to 16 bits, since float16 cannot hold tiny scales, and multiply the sums by it."""

    data: Tensor
    details: Tensor
    row_scales: Tensor
    tiling: Tiling

    @property
    def rows(self) -> int:
        return 2 * self.outputs if self.gated else self.outputs

    @property
    def tiles(self) -> int:
        """Along a row."""
        return self.data.shape[1]

    @property
    def arguments(self) -> dict[str, Any]:
        """What every kernel that reads the weights is given."""
        return {
            "codes": self.data,
            "details": self.details,
            "row_scales": self.row_scales,
            "tiles": self.tiles,
        }


def tiled(weight: Weight, bias: Tensor | None, gated: bool, where: torch.device) -> TiledMatrix:
    tiling = Tiling(weight.dtype, format_of(weight))
    inputs = weight.shape[1]
    bands = -(-len(weight) // BAND)
    tiles = -(-inputs // tiling.inputs)

    def of_each_tile(size: int) -> Tensor:
        return torch.empty(bands, tiles, size, dtype=torch.uint8, device=where)

    codes = of_each_tile(BAND * TILE_ROW_BYTES)
    details = of_each_tile(sum(tiling.detail_bytes.values()))
    planes = torch.split(details, list(tiling.detail_bytes.values()), dim=2)
    row_scales = torch.ones(bands * BAND, dtype=torch.float32, device=where)
    for rows in row_slices(bands * BAND, inputs, multiple=BAND, device=where):
        part = moved(weight[rows], where)
        # The last row fills up the last band.
        part = part[torch.arange(rows.stop - rows.start, device=where).clamp(max=len(part) - 1)]
        own = slice(rows.start // BAND, rows.stop // BAND)
        codes[own] = _codes(part, tiling, tiles)
        if isinstance(part, Quantised):
            for name, plane in zip(tiling.details, planes, strict=True):
                plane[own] = _detail(part, tiling, tiles, name)
            row_scales[rows] = _row_scales(part, tiling)
    return TiledMatrix(
        data=codes,
        details=details,
        row_scales=row_scales,
        tiling=tiling,
        bias=None if bias is None else bias.to(where, weight.dtype, copy=True),
        inputs=inputs,
        outputs=len(weight) // 2 if gated else len(weight),
        gated=gated,
    )


def moved(weight: Weight, where: torch.device) -> Weight:
    return weight.copied_to(where) if isinstance(weight, Quantised) else weight.to(where)


def _codes(part: Weight, tiling: Tiling, tiles: int) -> Tensor:
    codes = (
        part.contiguous().view(torch.uint8) if isinstance(part, Tensor) else part.planes["codes"]
    )
    codes = _padded(codes, tiles * TILE_ROW_BYTES)
    if tiling.format and tiling.format.code.bits < 8:
        codes = _in_pairs(codes, bits=4)
    if not tiling.suits_torch:
        codes = codes.view(-1, BAND // QUAD, QUAD, tiles, TILE_ROW_BYTES).permute(0, 3, 2, 1, 4)
    return codes.reshape(-1, tiles, BAND * TILE_ROW_BYTES)


def _detail(part: Quantised, tiling: Tiling, tiles: int, name: str) -> Tensor:
    span = tiling.details[name].span
    columns = tiling.inputs // span
    plane = part.planes[name]
    if name == "high_bits":
        items = _in_pairs(_padded(plane, 4 * tiles * columns), bits=part.format.code.bits - 4)
    else:
        firsts = torch.arange(0, tiles * tiling.inputs, span, device=plane.device)
        old_span = part.format.planes[name].span or part.inputs
        as_bytes = plane.flatten().view(torch.uint8).view(*plane.shape, -1)
        items = as_bytes[:, firsts.clamp(max=part.inputs - 1) // old_span]
    items = items.reshape(len(part) // BAND, BAND // QUAD, QUAD, tiles, columns, -1)
    return items.permute(0, 3, 1, 4, 2, 5).flatten(2)


def _row_scales(part: Quantised, tiling: Tiling) -> Tensor:
    """Powers of two, which cost no precision, unless they are the format's own."""
    format = part.format
    if tiling.by_row:
        return part.planes["scales"][:, 0].float()
    scales = [part.planes[name] for name in ("scales", "minimums") if name in part.planes]
    exponents = torch.cat(scales, dim=1).abs().amax(dim=1).float().frexp().exponent
    code_exponent = {Code.FP4: 3, Code.FP8: 9}.get(format.code, format.code.bits)
    subscale_exponent = (7 if format.code.is_integer else 9) if format.subgroup else 0
    excess = code_exponent + subscale_exponent - LARGEST_EXPONENT
    return 2.0 ** (exponents.clamp(min=LOWEST_EXPONENT) + excess)


def _padded(plane: Tensor, columns: int) -> Tensor:
    return functional.pad(plane, (0, columns - plane.shape[1]))


def _in_pairs(plane: Tensor, bits: int) -> Tensor:
    """Each word gets its even fields in its low half, so a shift and a mask give two neighbours."""
    fields = unpack_bits(plane, bits).view(len(plane), -1, 16 // bits, 2)
    return pack_bits(fields.transpose(2, 3).flatten(1), bits)
