"""The buffers of a program. They never move, so that a graph can point at them.

The residual stream is float32, as is all that is embedded, normalised for a product, or the target
of an `Add`. So are the rotations, a router's logits, mean squares and the result. What passes
between products is 16 bits wide, as in transformers, and so are the branches that workers sum.
Rows are not padded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvplane.kernels.cuda.device import Device
from kvplane.kernels.cuda.launch import Variant
from kvplane.kernels.cuda.plan import Capacity, Planner, Shape
from kvplane.kernels.operations import (
    Add,
    Buffer,
    Embed,
    Experts,
    KeepSampled,
    MeanSquare,
    Operation,
    Project,
    Recur,
    Rotations,
)


class Memory:
    """Everything that a step reads and writes, besides the weights and the cache."""

    def __init__(
        self,
        device: Device,
        variant: Variant,
        operations: Sequence[Operation],
        shapes: Sequence[Shape],
        capacity: Capacity,
    ) -> None:
        self.capacity = capacity
        self.planner = Planner(
            shapes,
            capacity,
            recurs=any(isinstance(op, Recur) for op in operations),
            axes=any(isinstance(op, Rotations) and op.axes for op in operations),
        )
        self._where = device.where
        self._half = variant.dtype
        self._wide = _wide_buffers(operations)
        self._tensors: dict[object, Tensor] = {}
        self.plan = self._zeros(self.planner.places["tables"].stop, dtype=torch.int32)
        self.drawn = self._zeros(capacity.samples, dtype=torch.int32)
        results = [(shape.partials * shape.heads.query, shape.heads.size) for shape in shapes]
        self.partials = self._zeros(max((count * size for count, size in results), default=0))
        self.levels = self._zeros(max((count for count, _ in results), default=0))

    def listed(self, name: str) -> Tensor:
        return self.plan[self.planner.places[name]]

    def __getitem__(self, buffer: Buffer) -> Tensor:
        dtype = torch.float32 if buffer in self._wide else self._half
        return self._kept(buffer, buffer.sampled_only, buffer.width, dtype)

    def scratch(
        self, purpose: str, rows_of: Buffer, width: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Memory that all layers share, of 16 bits unless `dtype` is given."""
        key = purpose, rows_of.sampled_only, width
        return self._kept(key, rows_of.sampled_only, width, dtype or self._half)

    def indices(self, purpose: str, count: int) -> Tensor:
        """A list of int32 that kernels make, and that all layers share."""
        key = purpose, count
        if key not in self._tensors:
            self._tensors[key] = self._zeros(count, dtype=torch.int32)
        return self._tensors[key]

    def _kept(self, key: object, sampled_only: bool, width: int, dtype: torch.dtype) -> Tensor:
        if key not in self._tensors:
            rows = self.capacity.samples if sampled_only else self.capacity.tokens
            self._tensors[key] = self._zeros(rows, width, dtype=dtype)
        return self._tensors[key]

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._where)


def _wide_buffers(operations: Sequence[Operation]) -> set[Buffer]:
    wide = {operations[-1].out}
    for op in operations:
        if isinstance(op, Embed | Rotations | Add | MeanSquare):
            wide.add(op.out)
        if isinstance(op, Project | Experts) and op.norm is not None:
            wide.add(op.x)
        if isinstance(op, Experts):
            wide.add(op.logits)
    for op in operations:
        if isinstance(op, KeepSampled) and wide & {op.x, op.out}:
            wide |= {op.x, op.out}
    return wide
