"""Packs weights into the panels that step.h describes."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.interface import Matrix

ARENA_BYTES = 256 * 2**20
CACHE_LINE = 64


class Packer:
    """Lays matrices end to end on huge pages, since a step streams through them all in order."""

    def __init__(self, lanes: int, input_chunk: int, pairs: bool) -> None:
        self._lanes = lanes
        self._pairs = pairs
        self._input_chunk = input_chunk
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Matrix:
        rows, inputs = weight.shape
        padding = -inputs % self._input_chunk
        if padding:
            weight = functional.pad(weight, (0, padding))
        panels = self._in_panels(weight, gated)
        if weight.dtype != torch.bfloat16:
            arranged = panels.permute(0, 3, 1, 2)
        elif self._pairs:
            arranged = torch.unflatten(panels, 3, (-1, 2)).permute(0, 3, 1, 2, 4)
        else:
            arranged = panels.permute(0, 3, 2, 1)
        data = self._allocate(arranged.shape, weight.dtype).copy_(arranged)
        data = data.view(len(panels), weight.shape[1], -1)
        if bias is not None:
            bias = self._in_panels(bias.to(torch.float32, copy=True)[:, None], gated).contiguous()
        return Matrix(
            data=data, bias=bias, inputs=inputs, outputs=rows // 2 if gated else rows, gated=gated
        )

    def _in_panels(self, rows: Tensor, gated: bool) -> Tensor:
        """As [panel, half of the panel, lane, column], with rows of zeros to fill the last."""
        parts = rows.reshape(2 if gated else 1, -1, rows.shape[1])
        padding = -parts.shape[1] % (self._lanes if gated else 2 * self._lanes)
        if padding:
            parts = functional.pad(parts, (0, 0, 0, padding))
        if gated:
            return parts.reshape(2, -1, self._lanes, rows.shape[1]).transpose(0, 1)
        return parts.reshape(-1, 2, self._lanes, rows.shape[1])

    def _allocate(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        assert size % CACHE_LINE == 0
        if size > len(self._arena):
            # The rest of the old arena was never touched, so it costs no memory.
            pages = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Only Linux has them, and not always.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(pages, dtype=torch.uint8)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken.view(dtype).view(shape)
