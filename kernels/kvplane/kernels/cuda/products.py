"""Chooses how a matrix product runs, by the weights and by the step's rows.

With few rows, reading the weights takes the time, so a kernel of ours multiplies by quantised ones
as they are. With many, arithmetic does, and torch's products are faster at that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from kvplane.kernels.cuda.device import Device, blocks_at_once, start
from kvplane.kernels.cuda.launch import ROW_THREADS, VECTOR, Launch
from kvplane.kernels.cuda.tiling import (
    BAND,
    BLOCK_BANDS,
    MOST_BLOCKS,
    MULTIPLY,
    QUAD,
    TiledMatrix,
    Tiling,
)
from kvplane.kernels.formats import Format
from kvplane.kernels.operations import Matrix, Operation, Project

MOST_FUSED_ROWS = 256
"""Beyond these rows, weights are dequantised for torch's 16-bit product."""

MOST_ROWS_BEFORE_FP8 = 16
"""Beyond these, torch's FP8 product takes the weights that suit it."""

FP8_ARCHITECTURE = 89
FP8_MULTIPLE = 16
"""Of a matrix's rows and columns, which torch's FP8 product asks for."""

SLAB_WEIGHTS = 2**26
"""So many are dequantised at a time."""

LEAST_SPLIT_TILES = 4

Product = Callable[[int], object]
"""Multiplies so many rows, of which there is at least one."""


def has_fp8_products(device: Device, dtype: torch.dtype, formats: Iterable[Format]) -> bool:
    """Whether torch can multiply weights of one of the formats in FP8."""
    suited = any(Tiling(dtype, format).suits_torch for format in set(formats))
    return suited and device.architecture >= FP8_ARCHITECTURE


class Products:
    """Those of one program. They share their scratch memory, since they run one after another."""

    def __init__(self, device: Device, operations: Sequence[Operation], fp8: bool) -> None:
        self._device = device
        self._fp8 = fp8
        self._scratch: dict[object, Tensor] = {}
        matrices = [op.matrix for op in operations if isinstance(op, Project)]
        tiled = [matrix for matrix in matrices if isinstance(matrix, TiledMatrix)]
        self._slab_weights = max((_slab_rows(m) * m.inputs for m in tiled), default=0)

    def of(self, matrix: Matrix, x: Tensor, out: Tensor, first_column: int = 0) -> Product:
        """The columns of `out` from `first_column` on = x times the weights, plus the bias."""
        if not isinstance(matrix, TiledMatrix):
            assert isinstance(matrix.data, Tensor)
            return _plain(matrix.data, matrix.bias, x, out[:, first_column:])
        assert x.shape[1] == matrix.inputs
        assert matrix.inputs % VECTOR == 0
        fused = self._fused(matrix, x, out, first_column)
        # torch's FP8 product may ignore the strides of its result.
        fills_out = matrix.rows == out.shape[1]
        fp8 = self._fp8 and matrix.tiling.suits_torch and fills_out
        fp8 = fp8 and matrix.rows % FP8_MULTIPLE == 0
        most_fused = MOST_ROWS_BEFORE_FP8 if fp8 else MOST_FUSED_ROWS
        if len(x) <= most_fused:
            return fused
        large = (
            self._in_fp8(matrix, x, out) if fp8 else self._by_slabs(matrix, x, out, first_column)
        )
        return lambda rows: fused(rows) if rows <= most_fused else large(rows)

    def _fused(self, matrix: TiledMatrix, x: Tensor, out: Tensor, first_column: int) -> Product:
        device = self._device
        tiling = matrix.tiling
        block_outputs = BLOCK_BANDS * BAND
        # Splits only fill a wave, so their sums are no more than those of a wave's blocks.
        most_tokens = max(tokens * blocks for tokens, blocks in MOST_BLOCKS.items())
        most_sums = device.multiprocessors * most_tokens * block_outputs
        launch_of = partial(
            Launch.of,
            tiling,
            **matrix.arguments,
            x=x,
            bias=matrix.bias,
            out=out,
            partials=self._kept("partials", torch.float32, most_sums),
            inputs=matrix.inputs,
            outputs=matrix.rows,
            out_stride=out.shape[1],
            first_column=first_column,
            tokens=0,
            splits=0,
        )
        multiplies = {tokens: launch_of(kernel=kernel) for tokens, kernel in MULTIPLY.items()}
        sum_splits = launch_of(kernel="sum_splits")

        def product(rows: int) -> None:
            tokens = min((n for n in MULTIPLY if n >= rows), default=max(MULTIPLY))
            multiply = multiplies[tokens]
            blocks = _runs(matrix.rows, block_outputs) * _runs(rows, tokens)
            wave = blocks_at_once(device, multiply.shared_bytes, MOST_BLOCKS[tokens])
            # The more tokens, the more a split must read to be worth the sums that it writes.
            longest = matrix.tiles // max(LEAST_SPLIT_TILES, tokens // 8)
            splits = max(1, min(wave // blocks, longest))
            start(device, multiply.counting(tokens=rows, splits=splits), (blocks, splits))
            if splits > 1:
                grid = rows, _runs(matrix.rows, ROW_THREADS * QUAD)
                start(device, sum_splits.counting(tokens=rows, splits=splits), grid)

        return product

    def _by_slabs(self, matrix: TiledMatrix, x: Tensor, out: Tensor, first_column: int) -> Product:
        height = _slab_rows(matrix)
        memory = self._kept("slab", x.dtype, self._slab_weights)
        slab = memory[: height * matrix.inputs].view(height, matrix.inputs)
        column_runs = _runs(matrix.inputs, ROW_THREADS * VECTOR)
        slabs = []
        for first in range(0, matrix.rows, height):
            weights = slab[: matrix.rows - first]
            bias = None if matrix.bias is None else matrix.bias[first : first + height]
            dequantise = Launch.of(
                matrix.tiling,
                "dequantise",
                **matrix.arguments,
                out=slab,
                inputs=matrix.inputs,
                first_band=first // BAND,
            )
            grid = _runs(len(weights), QUAD), column_runs
            slabs.append(
                (dequantise, grid, _plain(weights, bias, x, out[:, first_column + first :]))
            )

        def product(rows: int) -> None:
            for dequantise, grid, multiply in slabs:
                start(self._device, dequantise, grid)
                multiply(rows)

        return product

    def _in_fp8(self, matrix: TiledMatrix, x: Tensor, out: Tensor) -> Product:
        padded = matrix.tiles * matrix.tiling.inputs
        rounded = self._kept("rounded", torch.uint8, len(x), padded)
        scales = self._kept("scales", torch.float32, len(x), 1)
        rounding = Launch.of(
            matrix.tiling,
            "round_to_fp8",
            x=x,
            out=rounded,
            scales=scales,
            width=matrix.inputs,
            out_stride=padded,
        )
        activations = rounded.view(torch.float8_e4m3fn)
        weights = matrix.data.view(torch.float8_e4m3fn).view(-1, padded)[: matrix.rows].T
        row_scales = matrix.row_scales[: matrix.rows].view(1, -1)
        bias = matrix.bias
        # Except on sm_90, torch writes bfloat16's bits unless it is given a bias in float16.
        if bias is None and out.dtype == torch.float16:
            bias = self._kept("no bias", out.dtype, matrix.rows).zero_()

        def product(rows: int) -> None:
            start(self._device, rounding, (rows, 1))
            torch._scaled_mm(
                activations[:rows],
                weights,
                scale_a=scales[:rows],
                scale_b=row_scales,
                bias=bias,
                out_dtype=out.dtype,
                out=out[:rows],
            )

        return product

    def _kept(self, purpose: str, dtype: torch.dtype, *shape: int) -> Tensor:
        key = purpose, shape
        if key not in self._scratch:
            self._scratch[key] = torch.empty(shape, dtype=dtype, device=self._device.where)
        return self._scratch[key]


def _plain(weight: Tensor, bias: Tensor | None, x: Tensor, out: Tensor) -> Product:
    """It fills the first columns of `out`."""
    transposed = weight.T
    y = out[:, : len(weight)]
    if bias is None:
        return lambda rows: torch.mm(x[:rows], transposed, out=y[:rows])
    return lambda rows: torch.addmm(bias, x[:rows], transposed, out=y[:rows])


def _slab_rows(matrix: TiledMatrix) -> int:
    """The slabs are about equal, so that the last does not leave the GPU idle."""
    bands = _runs(matrix.rows, BAND)
    most_bands = max(1, SLAB_WEIGHTS // (BAND * matrix.inputs))
    return _runs(bands, _runs(bands, most_bands)) * BAND


def _runs(count: int, length: int) -> int:
    return -(-count // length)
