"""The CUDA back end's face: programs, block copies and sampling."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvplane.kernels.cuda.attention import check_attend
from kvplane.kernels.cuda.device import Device, start
from kvplane.kernels.cuda.experts import check_routing
from kvplane.kernels.cuda.launch import (
    DTYPES,
    NORM_THREADS,
    NORM_VECTORS,
    VECTOR,
    Grid,
    Launch,
    Variant,
)
from kvplane.kernels.cuda.program import CudaProgram
from kvplane.kernels.cuda.recurrence import check_recurrence
from kvplane.kernels.cuda.sampling import LARGEST_VOCABULARY, draw_rows, penalty_rows, threads_for
from kvplane.kernels.cuda.stacks import stacked
from kvplane.kernels.cuda.tiling import TiledMatrix, tiled
from kvplane.kernels.interface import BlockCopies, KernelError, Kernels
from kvplane.kernels.layout import all_below
from kvplane.kernels.operations import (
    Add,
    Attend,
    Embed,
    ExpertMatrices,
    Experts,
    Matrix,
    Operation,
    Project,
    Recur,
)
from kvplane.kernels.sampling import DrawSettings, Penalty
from kvplane.kernels.weights import Quantised, Weight


def variant_for(dtype: torch.dtype) -> Variant:
    """Raise KernelError if there are no kernels that compute in it."""
    if dtype not in DTYPES:
        name = str(dtype).removeprefix("torch.")
        raise KernelError(f"they do not compute in {name}; choose --dtype bfloat16 or float16")
    return Variant(dtype)


class CudaKernels(Kernels):
    torch_threads = 1  # The host only makes small index arrays.

    def __init__(
        self, device: Device, variant: Variant, graphs: bool = True, fp8_products: bool = False
    ) -> None:
        """With `fp8_products`, torch multiplies FP8 weights by activations rounded to FP8."""
        device.load(variant)
        self._device = device
        self._variant = variant
        self._graphs = graphs
        self._fp8_products = fp8_products
        self.device = device.where
        products = ", with FP8 products" if fp8_products else ""
        self.description = f"cuda kernels ({device.name}{products})"

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        if not isinstance(weight, Quantised):
            return super().pack(weight, bias, gated=gated)
        matrix = tiled(weight, bias, gated, self.device)
        self._device.load(matrix.tiling)
        return matrix

    def pack_experts(
        self, experts: Iterable[tuple[Weight, Tensor | None]], count: int, *, gated: bool = False
    ) -> ExpertMatrices:
        stack = stacked(experts, count, gated, self.device)
        self._device.load(stack.module)
        return stack

    def prepare(self, operations: Sequence[Operation]) -> "CudaProgram":
        _check_shapes(operations)
        return CudaProgram(
            self._device, self._variant, operations, self._graphs, self._fp8_products
        )

    def swap_space(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not all(shape):
            return super().swap_space(shape, dtype)
        return self._device.pinned(shape, dtype)

    def copy_blocks(self, source: Tensor, target: Tensor, copies: BlockCopies) -> None:
        if not copies:
            return
        source = source.view(self._variant.dtype)  # Two FP8 numbers move as one half.
        target = target.view(self._variant.dtype)
        pairs = np.array(copies, np.int32)
        assert source.shape[:2] + source.shape[3:] == target.shape[:2] + target.shape[3:]
        assert all_below(pairs[:, 0], source.shape[2]), "a block outside the source"
        assert all_below(pairs[:, 1], target.shape[2]), "a block outside the target"
        launch = Launch.of(
            self._variant,
            "copy_blocks",
            source=source,
            target=target,
            copies=self.upload(pairs, np.int32),
            source_blocks=source.shape[2],
            target_blocks=target.shape[2],
            halves=source.shape[3:].numel(),
        )
        self._start(launch, (len(copies), source.shape[:2].numel()))

    def penalise(self, logits: Tensor, counts: Tensor, penalties: Sequence[Penalty]) -> None:
        if not penalties:
            return
        rows, tokens = penalty_rows(penalties, logits.shape, counts.shape)
        launch = Launch.of(
            self._variant,
            "penalise",
            threads_for(logits.shape[1]),
            logits=logits,
            counts=counts,
            rows=self.upload(rows, np.int32),
            tokens=self.upload(tokens, np.int32),
            vocabulary=logits.shape[1],
        )
        self._start(launch, (1, len(penalties)))

    def draw(
        self, logits: Tensor, settings: Sequence[DrawSettings], positions: Sequence[int]
    ) -> Tensor:
        rows, vocabulary = logits.shape
        assert rows == len(settings)
        if vocabulary > LARGEST_VOCABULARY:  # The start-up check meets this first.
            raise KernelError(
                f"they take a vocabulary of up to {LARGEST_VOCABULARY}, and the model's is "
                f"{vocabulary}"
            )
        tokens = torch.empty(rows, dtype=torch.int64, device=self.device)
        launch = Launch.of(
            self._variant,
            "draw",
            threads_for(vocabulary),
            logits=logits,
            tokens=tokens,
            rows=self.upload(draw_rows(settings, positions, vocabulary), np.int32),
            vocabulary=vocabulary,
        )
        self._start(launch, (1, rows))
        return tokens

    def fence(self) -> Callable[[], None]:
        return self._device.fence()

    def _staging(self, count: int, dtype: torch.dtype) -> Tensor:
        return self._device.staging(count, dtype)

    def _start(self, launch: Launch, grid: Grid) -> None:
        with self._device.stream():
            start(self._device, launch, grid)


def _check_shapes(operations: Sequence[Operation]) -> None:
    widest_norm = NORM_THREADS * NORM_VECTORS * VECTOR
    for op in operations:
        for width in (*_normed_widths(op), *_vector_widths(op)):
            if width % VECTOR:
                raise KernelError(
                    f"they take layers whose width is a multiple of {VECTOR}, and one of the "
                    f"model's is {width} wide"
                )
        for width in _normed_widths(op):
            if width > widest_norm:
                raise KernelError(
                    f"they take a hidden size of up to {widest_norm}, and the model's is {width}"
                )
        if isinstance(op, Experts):
            check_routing(op)
        if isinstance(op, Attend):
            check_attend(op)
        if isinstance(op, Recur):
            check_recurrence(op.shape)


def _normed_widths(op: Operation) -> Iterator[int]:
    """Of the buffers that pass through `add_and_normalise`."""
    if isinstance(op, Add) or (isinstance(op, Project | Experts) and op.accumulate):
        yield op.out.width
    if isinstance(op, Project | Experts) and op.norm is not None:
        yield op.x.width


def _vector_widths(op: Operation) -> Iterator[int]:
    """Of the other rows that kernels read or write a vector at a time."""
    if isinstance(op, Embed) or (isinstance(op, Project) and op.matrix.gated):
        yield op.out.width
    if isinstance(op, Project) and isinstance(op.matrix, TiledMatrix):
        yield op.x.width
    if isinstance(op, Experts):
        yield from (op.x.width, op.down.each[0].inputs, op.out.width)
