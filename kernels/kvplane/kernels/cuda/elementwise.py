"""Gates, scales and norms in place, on buffers of any width and of 16 or 32 bits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

import torch
from torch import Tensor

from kvplane.kernels.cuda.calls import Calls, over_rows, rows_of
from kvplane.kernels.cuda.launch import (
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    NORM_THREADS,
    ROW_THREADS,
    VECTOR,
    WARP,
    Module,
    Struct,
)
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.operations import Activation, Gate, MeanSquare, Normalise, Scale

ELEMENTWISE_KERNELS = {
    "apply_gate": Struct(
        "ApplyingGate",
        {
            HALVES: "gate_halves out_halves",
            FLOATS: "gate_floats out_floats",
            INT: "gate_width width activation",
        },
    ),
    "scale_and_cap": Struct(
        "Scaling", {HALVES: "out_halves", FLOATS: "out_floats", INT: "width", FLOAT: "factor cap"}
    ),
    "mean_square": Struct(
        "Squaring", {HALVES: "x_halves", FLOATS: "x_floats out", INT: "width size"}
    ),
    "normalise_stretches": Struct(
        "NormalisingStretches",
        {
            HALVES: "out_halves",
            FLOATS: "out_floats weight mean_squares",
            INT: "width size",
            FLOAT: "epsilon",
        },
    ),
}
_SUMMING = "mean_square", "normalise_stretches"


@dataclass(frozen=True)
class Elementwise(Module):
    """It is compiled only for a model that has such an operation."""

    files = ("elementwise.cu",)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}-elementwise"

    @property
    def constants(self) -> Mapping[str, object]:
        return {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "ROW_THREADS": ROW_THREADS,
            "NORM_THREADS": NORM_THREADS,
            "GELU": Activation.GELU.value,
            "SIGMOID": Activation.SIGMOID.value,
        }

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return ELEMENTWISE_KERNELS

    def threads(self, kernel: str) -> int:
        return NORM_THREADS if kernel in _SUMMING else ROW_THREADS

    def shared_bytes(self, kernel: str) -> int:
        return WARP * 4 if kernel in _SUMMING else 0


def lower_elementwise(
    op: Gate | Scale | MeanSquare | Normalise, calls: Calls, memory: Memory
) -> None:
    launch = partial(calls.launch, module=Elementwise(calls.variant.dtype))
    out = memory[op.out]
    width = op.out.width
    match op:
        case Gate():
            assert op.gate.width in (1, width)
            assert op.activation != Activation.CLAMPED
            launch(
                "apply_gate",
                over_rows(op.out, width),
                **_either("gate", memory[op.gate]),
                **_either("out", out),
                gate_width=op.gate.width,
                width=width,
                activation=op.activation.value,
            )
        case Scale():
            launch(
                "scale_and_cap",
                over_rows(op.out, width),
                **_either("out", out),
                width=width,
                factor=op.factor,
                cap=op.cap,
            )
        case MeanSquare():
            launch(
                "mean_square",
                lambda sizes: (rows_of(op.out, sizes), 1),
                threads=_threads_for(op.x.width),
                **_either("x", memory[op.x]),
                out=out,
                width=op.x.width,
                size=op.size,
            )
        case Normalise():
            stretches, rest = divmod(width, op.size)
            assert not rest
            assert op.norm.weight.shape == (width,)
            launch(
                "normalise_stretches",
                lambda sizes: (rows_of(op.out, sizes), stretches),
                threads=_threads_for(op.size),
                **_either("out", out),
                weight=op.norm.weight,
                mean_squares=op.mean_square and memory[op.mean_square],
                width=width,
                size=op.size,
                epsilon=op.norm.epsilon,
            )
        case _:
            assert_never(op)


def _either(name: str, tensor: Tensor) -> dict[str, Any]:
    """The two pointers of a `Stretch`."""
    wide = tensor.dtype == torch.float32
    return {f"{name}_halves": None if wide else tensor, f"{name}_floats": tensor if wide else None}


def _threads_for(columns: int) -> int:
    return min(NORM_THREADS, -(-columns // (VECTOR * WARP)) * WARP)
