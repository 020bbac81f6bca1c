"""A recurrent layer's module of kernels, and how `Recur` becomes their launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvplane.kernels.cuda.calls import Calls
from kvplane.kernels.cuda.launch import FLOATS, HALVES, INT, INTS, WARP, Module, Struct
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.state_plan import CONVOLVE_TOKENS
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import UNIT_EPSILON, Operation, Recur, Recurrence, Rule

QUAD = 4
"""float32 numbers in one access."""

THREADS = 128
SLAB = 32
"""The columns of a memory that one block takes."""

STAGES = 4
LARGEST_KEY = {Rule.DELTA: WARP * QUAD, Rule.MAMBA: 256}
"""One warp scales a key of the delta rule. A slab of larger keys would not fit the registers."""

RECURRENT_KERNELS = dict.fromkeys(
    ("convolve", "scan"),
    Struct(
        "Recurring",
        {
            HALVES: "x out",
            FLOATS: "pool prepared filters filter_bias rate step_bias skip",
            INTS: "work tables",
            INT: "x_stride key_heads value_heads group first_line "
            "page_lines page_floats planes blocks",
        },
    ),
)


@dataclass(frozen=True)
class RecurrentVariant(Module):
    """It serves any number of heads."""

    files = ("state.cuh", "convolve.cu", "scan.cu")
    rule: Rule
    key_size: int
    value_size: int
    taps: int

    @classmethod
    def of(cls, dtype: torch.dtype, shape: Recurrence) -> "RecurrentVariant":
        return cls(dtype, shape.rule, shape.key_size, shape.value_size, shape.taps)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}-{self.rule.name.lower()}-{self.key_size}x{self.value_size}-{self.taps}"

    @property
    def span(self) -> int:
        """The channels that a warp convolves."""
        return self.key_size if self.rule == Rule.DELTA else WARP * QUAD

    @cached_property
    def constants(self) -> dict[str, object]:
        return {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "DELTA": int(self.rule == Rule.DELTA),
            "KEY_SIZE": self.key_size,
            "VALUE_SIZE": self.value_size,
            "TAPS": self.taps,
            "UNIT_EPSILON": f"{UNIT_EPSILON}f",
            "CONVOLVE_THREADS": THREADS,
            "CONVOLVE_TOKENS": CONVOLVE_TOKENS,
            "CONVOLVE_SPAN": self.span,
            "SLAB": SLAB,
            "SCAN_THREADS": THREADS,
            "SCAN_STAGES": STAGES,
            "SCAN_SHARED": self.shared_bytes("scan"),
        }

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return RECURRENT_KERNELS

    def threads(self, kernel: str) -> int:
        return THREADS

    def shared_bytes(self, kernel: str) -> int:
        """That of ScanShared."""
        slab_and_places = self.key_size * (4 * SLAB + 8)
        token = 4 * (2 * self.key_size + SLAB + QUAD)
        return slab_and_places + STAGES * (THREADS // WARP) * token if kernel == "scan" else 0


def check_recurrence(shape: Recurrence) -> None:
    """Raise KernelError if there are no kernels for it."""
    largest = LARGEST_KEY[shape.rule]
    if shape.key_size % QUAD or shape.value_size % QUAD or shape.key_size > largest:
        raise KernelError(
            f"they take recurrent heads whose sizes are multiples of {QUAD}, with keys of up to "
            f"{largest}, and the model has keys of {shape.key_size} and values of "
            f"{shape.value_size}"
        )
    if not 1 < shape.taps <= CONVOLVE_TOKENS + 1:
        raise KernelError(
            f"they convolve 2 to {CONVOLVE_TOKENS + 1} tokens, and the model {shape.taps}"
        )


def state_blocks(operations: Sequence[Operation], cache: Tensor) -> int:
    """How many of a table's blocks the operations reach."""
    pages = (
        -(-(op.first_line + op.shape.lines) // (_pool(cache).shape[2] // op.shape.value_size))
        for op in operations
        if isinstance(op, Recur)
    )
    return -(-max(pages, default=0) // cache.shape[:2].numel())


def lower_recur(op: Recur, calls: Calls, memory: Memory, cache: Tensor) -> None:
    shape = op.shape
    variant = RecurrentVariant.of(calls.variant.dtype, shape)
    pool = _pool(cache)
    planes, blocks, page_floats = pool.shape
    assert page_floats % QUAD == 0
    prepared = memory.scratch(
        "prepared", op.x, shape.channels + QUAD * shape.value_heads, torch.float32
    )

    def launch(kernel: str, columns: int, work: str) -> None:
        calls.launch(
            kernel,
            lambda sizes: (columns, getattr(sizes.recurrent, work)),
            variant,
            work=memory.listed(work),
            tables=memory.listed("tables"),
            x=memory[op.x],
            x_stride=op.x.width,
            prepared=prepared,
            out=memory[op.out],
            filters=op.filters,
            filter_bias=op.filter_bias,
            rate=op.rate,
            step_bias=op.step_bias,
            skip=op.skip,
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            group=shape.value_heads // shape.key_heads,
            pool=pool,
            first_line=op.first_line,
            page_lines=page_floats // shape.value_size,
            page_floats=page_floats,
            planes=planes,
            blocks=blocks,
        )

    launch("convolve", -(-shape.channels // (variant.span * THREADS // WARP)), "convolutions")
    launch("scan", shape.value_heads * -(-shape.value_size // SLAB), "scans")


def _pool(cache: Tensor) -> Tensor:
    """[planes, blocks, a page in float32]"""
    return cache.flatten(0, 1).flatten(2).view(torch.float32)
