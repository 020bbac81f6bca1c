"""The one description of a launch, from which a GPU and the emulator both run it.

CuPy checks neither the number nor the types of arguments. So a kernel takes one struct, and a
list of fields here gives both its declaration in C++ and its bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvplane.kernels import sampling

DTYPES = (torch.bfloat16, torch.float16)

WARP = 32
VECTOR = 8
"""16-bit numbers in one access. Every width is a multiple of it."""

ROW_THREADS = 128
NORM_THREADS = 512
NORM_VECTORS = 3
DRAW_THREADS = 1024
DRAW_MOST_GROUPS = 2048
DRAW_SHARED = 33 * 1024
LONGEST_GRID = 65535

Grid = tuple[int, int]


@dataclass(frozen=True)
class Module(ABC):
    """Kernels that are compiled together, and what is fixed when they are."""

    files: ClassVar[tuple[str, ...]]
    dtype: torch.dtype

    @property
    @abstractmethod
    def constants(self) -> Mapping[str, object]: ...

    @property
    @abstractmethod
    def kernels(self) -> Mapping[str, "Struct"]: ...

    @property
    def structs(self) -> tuple["Struct", ...]:
        return tuple(dict.fromkeys(self.kernels.values()))

    @abstractmethod
    def threads(self, kernel: str) -> int:
        """The most that a block may have."""

    @abstractmethod
    def shared_bytes(self, kernel: str) -> int: ...


@dataclass(frozen=True)
class Variant(Module):
    """The kernels that every model needs. Its layers and its formats add modules of their own."""

    files = ("rows.cu", "sampling.cu")

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def constants(self) -> dict[str, int]:
        return {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "ROW_THREADS": ROW_THREADS,
            "NORM_THREADS": NORM_THREADS,
            "NORM_VECTORS": NORM_VECTORS,
            "DRAW_THREADS": DRAW_THREADS,
            "DRAW_GROUP": sampling.GROUP,
            "DRAW_MOST_GROUPS": DRAW_MOST_GROUPS,
            "DRAW_SHARED": DRAW_SHARED,
            "LOWEST_EXPONENT": int(sampling.LOWEST_EXPONENT),
            "NO_TOKEN": sampling.NO_TOKEN,
        }

    @property
    def kernels(self) -> Mapping[str, "Struct"]:
        return KERNELS

    @property
    def structs(self) -> tuple["Struct", ...]:
        return (*super().structs, DRAW_ROW, PENALTY_ROW)

    def threads(self, kernel: str) -> int:
        return {
            "add_and_normalise": NORM_THREADS,
            "draw": DRAW_THREADS,
            "penalise": DRAW_THREADS,
        }.get(kernel, ROW_THREADS)

    def shared_bytes(self, kernel: str) -> int:
        return {
            "add_and_normalise": 2 * WARP * 4,
            "draw": DRAW_SHARED,
        }.get(kernel, 0)


VARIANTS = tuple(map(Variant, DTYPES))

HALVES = "Global<Half>"
FLOATS = "Global<float>"
INTS = "Global<int>"
INDICES = "Global<Index>"
BYTES = "Global<Byte>"
INT = "int"
FLOAT = "float"
WIDE = "Wide"


class Struct:
    def __init__(self, name: str, fields: Mapping[str, str]) -> None:
        """`fields` maps a type to the names that have it."""
        self.name = name
        self.fields = {field: kind for kind, names in fields.items() for field in names.split()}
        formats = {INT: "i4", FLOAT: "f4"}
        self.dtype = np.dtype(
            [(field, formats.get(kind, "u8")) for field, kind in self.fields.items()], align=True
        )

    def declaration(self) -> str:
        members = "".join(f"    {kind} {field};\n" for field, kind in self.fields.items())
        size = f"static_assert(sizeof({self.name}) == {self.dtype.itemsize});"
        return f"struct {self.name} {{\n{members}}};\n{size}\n"


KERNELS = {
    "embed": Struct(
        "Embedding",
        {
            HALVES: "table",
            FLOATS: "out",
            INTS: "token_ids drawn",
            INT: "rows width first_id",
            FLOAT: "scale",
        },
    ),
    "activate": Struct("Gating", {HALVES: "gate_up out", INT: "width gelu"}),
    "add_and_normalise": Struct(
        "Normalising",
        {
            HALVES: "addend out",
            FLOATS: "residual addend_weight weight",
            INT: "width",
            FLOAT: "addend_epsilon epsilon",
        },
    ),
    "copy_blocks": Struct(
        "Copying",
        {HALVES: "source target", INTS: "copies", INT: "source_blocks target_blocks halves"},
    ),
    "draw": Struct(
        "Drawing", {FLOATS: "logits", INDICES: "tokens", INTS: "rows", INT: "vocabulary"}
    ),
    "penalise": Struct(
        "Penalising", {FLOATS: "logits", INTS: "counts rows tokens", INT: "vocabulary"}
    ),
}

DRAW_ROW = Struct("DrawRow", {WIDE: "seed", INT: "position top_k", FLOAT: "scale top_p log_min_p"})
PENALTY_ROW = Struct(
    "PenaltyRow",
    {
        INT: "row counts_row first_token new_tokens prompt_tokens",
        FLOAT: "repetition presence frequency",
    },
)


@dataclass(frozen=True, eq=False)
class Launch:
    """All but the grid, which for most kernels is all that changes from step to step."""

    variant: Module
    kernel: str
    threads: int
    shared_bytes: int
    parameters: NDArray[np.void]  # one struct's bytes
    tensors: tuple[Tensor, ...]  # that the struct points into, kept alive

    @classmethod
    def of(cls, variant: Module, kernel: str, threads: int = 0, **arguments: Any) -> "Launch":
        """Every field must be named. None is a null pointer."""
        struct = variant.kernels[kernel]
        most = variant.threads(kernel)
        assert arguments.keys() == struct.fields.keys(), arguments.keys() ^ struct.fields.keys()
        assert threads <= most
        assert threads % WARP == 0
        values = (_packed(variant, kind, arguments[name]) for name, kind in struct.fields.items())
        # CuPy asks for `__array_interface__` at each launch, and NumPy would list the fields anew.
        opaque = np.array([tuple(values)], struct.dtype).view(f"V{struct.dtype.itemsize}")
        return cls(
            variant=variant,
            kernel=kernel,
            threads=threads or most,
            shared_bytes=variant.shared_bytes(kernel),
            parameters=opaque,
            tensors=tuple(value for value in arguments.values() if isinstance(value, Tensor)),
        )

    def counting(self, **counts: int) -> "Launch":
        """With other values for some int fields."""
        parameters = self.parameters.copy()
        fields = parameters.view(self.variant.kernels[self.kernel].dtype)
        for name, count in counts.items():
            fields[name] = count
        return replace(self, parameters=parameters)


def _packed(variant: Module, kind: str, value: Any) -> Any:
    if kind == FLOAT:
        return float(value)
    if kind == INT:
        assert isinstance(value, int), f"{value!r} for an int"
        return value
    if value is None:
        return 0
    dtypes = {
        HALVES: variant.dtype,
        FLOATS: torch.float32,
        INTS: torch.int32,
        INDICES: torch.int64,
        BYTES: torch.uint8,
    }
    assert value.dtype == dtypes[kind], f"{value.dtype} for {kind}"
    assert value.is_contiguous(), "a tensor with gaps"
    assert kind == INTS or value.data_ptr() % 16 == 0, "a misaligned tensor"
    return value.data_ptr()
