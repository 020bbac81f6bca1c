"""How experts lie in a GPU's memory, and the module of kernels that multiplies by them.

Each expert is tiled as `tiling.py` says, and one expert's bands follow another's. In a gated matrix
the rows of gate and up alternate, so that a lane has both sums and applies the activation itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvplane.kernels.cuda.launch import BYTES, FLOATS, HALVES, INT, INTS, WARP, Struct
from kvplane.kernels.cuda.tiling import BLOCK_BANDS, MULTIPLY, TiledMatrix, Tiling, moved, tiled
from kvplane.kernels.operations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation, ExpertMatrices
from kvplane.kernels.weights import Weight

MULTIPLY_EXPERTS = {size: f"multiply_experts_{size}" for size in MULTIPLY}
"""The kernels, by the size of a batch."""

BATCH = Struct("Batch", {INT: "expert pairs"})

_PRODUCT = Struct(
    "ExpertProduct",
    {
        BYTES: "codes details",
        HALVES: "x bias out",
        FLOATS: "row_scales",
        INTS: "batches sorted",
        INT: "tiles inputs rows pairs_per_row gated activation",
    },
)
EXPERT_KERNELS = dict.fromkeys(MULTIPLY_EXPERTS.values(), _PRODUCT)

_STACKED = "data", "details", "row_scales", "bias"


@dataclass(frozen=True)
class ExpertTiling(Tiling):
    """A model needs one for each format of its experts, 16 bits included."""

    files = ("weights.cuh", "bands.cuh", "experts.cu")

    def __str__(self) -> str:
        return f"{super().__str__()}-experts"

    @cached_property
    def constants(self) -> dict[str, object]:
        return Tiling(self.dtype, self.format).constants | {
            "GELU": Activation.GELU.value,
            "CLAMPED": Activation.CLAMPED.value,
            "CLAMPED_LIMIT": f"{CLAMPED_LIMIT}f",
            "CLAMPED_SLOPE": f"{CLAMPED_SLOPE}f",
        }

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return EXPERT_KERNELS

    @property
    def structs(self) -> tuple[Struct, ...]:
        return (_PRODUCT, BATCH)

    def threads(self, kernel: str) -> int:
        return BLOCK_BANDS * WARP

    def shared_bytes(self, kernel: str) -> int:
        (size,) = (size for size, name in MULTIPLY_EXPERTS.items() if name == kernel)
        return super().shared_bytes(MULTIPLY[size])


@dataclass(frozen=True, eq=False)
class Stack(ExpertMatrices):
    """The experts' tensors are views of `tensors`, which have one more axis in front."""

    each: tuple[TiledMatrix, ...]
    tensors: Mapping[str, Tensor]  # by their names in a TiledMatrix

    @property
    def module(self) -> ExpertTiling:
        tiling = self.each[0].tiling
        return ExpertTiling(tiling.dtype, tiling.format)

    @property
    def arguments(self) -> dict[str, Any]:
        """What the kernels are told of the weights."""
        first = self.each[0]
        return {
            "codes": self.tensors["data"],
            "details": self.tensors["details"],
            "row_scales": self.tensors["row_scales"],
            "bias": self.tensors.get("bias"),
            "tiles": first.tiles,
            "inputs": first.inputs,
            "rows": first.rows,
            "gated": int(first.gated),
        }


def stacked(
    experts: Iterable[tuple[Weight, Tensor | None]], count: int, gated: bool, where: torch.device
) -> Stack:
    """Besides the stack, only the expert that is being tiled takes memory."""
    tensors: dict[str, Tensor] = {}
    each: list[TiledMatrix] = []
    for index, (weight, bias) in zip(range(count), experts, strict=True):
        if gated:
            alternating = torch.arange(len(weight), device=where).view(2, -1).T.flatten()
            weight = moved(weight, where)[alternating]
            bias = None if bias is None else bias.to(where)[alternating]
        matrix = tiled(weight, bias, gated, where)
        own = {name: getattr(matrix, name) for name in _STACKED}
        own = {name: tensor for name, tensor in own.items() if tensor is not None}
        tensors = tensors or {name: t.new_empty(count, *t.shape) for name, t in own.items()}
        assert own.keys() == tensors.keys(), "only some experts have a bias"
        views: dict[str, Any] = {name: tensors[name][index].copy_(own[name]) for name in own}
        each.append(replace(matrix, **views))
    assert len({(m.tiling, m.inputs, m.outputs) for m in each}) == 1, "experts that are not alike"
    return Stack(each=tuple(each), tensors=tensors)
