"""Packs weights into the panels that step.h and quantised.h describe."""

import ctypes
import math
import mmap
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.cpu import abi
from kvplane.kernels.operations import Matrix
from kvplane.kernels.weights import Quantised, Weight

ARENA_BYTES = 256 * 2**20
CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Panels(Matrix):
    described: abi.Matrix  # It points into `data` and `bias`.


class Packer:
    """Lays matrices end to end on huge pages, since a step streams through them all in order."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._build = abi.Build.in_dll(library, "build")
        self._lanes: int = self._build.lanes
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Weight, bias: Tensor | None, gated: bool) -> Panels:
        rows, inputs = weight.shape
        outputs = rows // 2 if gated else rows
        unit = self._build.strip if isinstance(weight, Quantised) else self._build.input_chunk
        described = abi.Matrix(
            dtype=abi.DTYPES[weight.dtype],
            panel_count=math.ceil(outputs / (self._lanes if gated else 2 * self._lanes)),
            padded_inputs=inputs + -inputs % unit,
            gated=gated,
        )
        if bias is not None:
            bias = self._in_panels(bias.to(torch.float32, copy=True)[:, None], gated).contiguous()
            described.bias = bias.data_ptr()
        if isinstance(weight, Quantised):
            data = self._pack_quantised(weight, outputs, described)
        else:
            data = self._pack_plain(weight, described)
        return Panels(
            data=data, bias=bias, inputs=inputs, outputs=outputs, gated=gated, described=described
        )

    def _pack_plain(self, weight: Tensor, described: abi.Matrix) -> Tensor:
        padding = described.padded_inputs - weight.shape[1]
        if padding:
            weight = functional.pad(weight, (0, padding))
        panels = self._in_panels(weight, described.gated)
        if weight.dtype != torch.bfloat16:
            arranged = panels.permute(0, 3, 1, 2)
        elif self._build.pairs:
            arranged = torch.unflatten(panels, 3, (-1, 2)).permute(0, 3, 1, 2, 4)
        else:
            arranged = panels.permute(0, 3, 2, 1)
        data = self._allocate(described, row_bytes=described.padded_inputs * weight.itemsize)
        return data.view(weight.dtype).view(arranged.shape).copy_(arranged)

    def _pack_quantised(self, weight: Quantised, outputs: int, described: abi.Matrix) -> Tensor:
        format = weight.format
        described.format = abi.Format.of(format, described.padded_inputs)
        data = self._allocate(described, row_bytes=format.nbytes(1, described.padded_inputs))
        tensors = {name: plane.contiguous() for name, plane in weight.planes.items()}
        planes = abi.Planes(outputs=outputs)
        for name, tensor in tensors.items():
            assert tensor.is_cpu
            row_bytes = tensor.shape[1] * tensor.itemsize
            planes.each[abi.PLANES.index(name)] = abi.Plane(tensor.data_ptr(), row_bytes)
        self._library.pack_quantised(ctypes.byref(described), ctypes.byref(planes))
        return data

    def _in_panels(self, rows: Tensor, gated: bool) -> Tensor:
        """As [panel, half of the panel, lane, column], with rows of zeros to fill the last."""
        parts = rows.reshape(2 if gated else 1, -1, rows.shape[1])
        padding = -parts.shape[1] % (self._lanes if gated else 2 * self._lanes)
        if padding:
            parts = functional.pad(parts, (0, 0, 0, padding))
        if gated:
            return parts.reshape(2, -1, self._lanes, rows.shape[1]).transpose(0, 1)
        return parts.reshape(-1, 2, self._lanes, rows.shape[1])

    def _allocate(self, described: abi.Matrix, row_bytes: int) -> Tensor:
        """Bytes for the matrix's panels, which its description then points at."""
        described.panel_bytes = 2 * self._lanes * row_bytes
        size = described.panel_count * described.panel_bytes
        if size > len(self._arena):
            # The rest of the old arena was never touched, so it costs no memory.
            pages = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Only Linux has them, and not always.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(pages, dtype=torch.uint8)
        taken = self._arena[:size]
        self._arena = self._arena[size + -size % CACHE_LINE :]
        described.panels = taken.data_ptr()
        return taken
