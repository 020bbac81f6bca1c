"""What a back end offers.

A model describes its forward pass once, as a list of `operations.py`'s operations over buffers.
A back end turns that list into a program, which runs a whole step in one call.
"""

# ruff: noqa: B027 (most back ends have nothing to reserve, capture or release)

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from kvplane.kernels import sampling
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Attend, ExpertMatrices, Matrix, Operation
from kvplane.kernels.weights import Quantised, Weight

BLOCK_AXIS = 2
BLOCKS_PER_COPY = 32

BlockCopies = Sequence[tuple[int, int]]
"""Each is (from, to)."""


class KernelError(Exception):
    """A back end cannot be built, or disagrees with the reference."""


class Program(ABC):
    """A model's forward pass on one back end."""

    preallocates = False
    """Whether it makes buffers and graphs at start-up. Their size is measured, not estimated."""

    @abstractmethod
    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        """Run a step. The result is the last operation's output, good until the next call.

        `drawn` has the tokens that the step before drew, as int64 on the back end's device, and
        the token id -1 - r in the layout stands for `drawn[r]`. A drawn -1 is embedded as zeros.
        """

    def reserve(self, tokens: int, rows: int, table_width: int, samples: int = 0) -> None:
        """Size the buffers, when they are next needed, for steps up to these."""

    def capture_graphs(self, cache: Tensor) -> None:
        """Capture what the first requests would wait for. The cache is not touched."""

    def release(self) -> None:
        """Let go of the buffers, the graphs and the cache."""

    def context_bytes(self, tokens: int, context: int) -> int:
        """The memory that a step takes because its contexts are long."""
        return 0


class AttentionLayers(ABC):
    """Attention alone, a layer at a time, for a model whose other parts run elsewhere."""

    @abstractmethod
    def begin(self, layout: Layout, cache: Tensor) -> None:
        """Start a step."""

    @abstractmethod
    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """The `out` of that Attend in the list, which is good until the next call."""

    def context_bytes(self, tokens: int, context: int) -> int:
        """The memory that a step takes because its contexts are long."""
        return 0


class Kernels(ABC):
    device: torch.device
    description: str
    torch_threads: int  # that torch may use without getting in the back end's way

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy [outputs, inputs] weights. Gated ones are the gate's rows, then as many more."""
        rows, inputs = weight.shape
        data: Weight
        if isinstance(weight, Quantised):
            data = weight.copied_to(self.device)
        else:
            data = weight.contiguous().to(self.device, copy=True)
        return Matrix(
            data=data,
            bias=None if bias is None else bias.to(self.device, weight.dtype, copy=True),
            inputs=inputs,
            outputs=rows // 2 if gated else rows,
            gated=gated,
        )

    def pack_experts(
        self, experts: Iterable[tuple[Weight, Tensor | None]], count: int, *, gated: bool = False
    ) -> ExpertMatrices:
        """Copy `count` weights of one shape and format, each with its bias or all without.

        Each is read as it is asked for, so only the copies need be in memory together.
        """
        return ExpertMatrices(tuple(self.pack(*expert, gated=gated) for expert in experts))

    @abstractmethod
    def prepare(self, operations: Sequence[Operation]) -> Program:
        """Make a program of operations whose matrices this back end packed."""

    def prepare_attention(self, attends: Sequence[Attend]) -> AttentionLayers:
        """None of them has rotations."""
        raise KernelError("they cannot run attention by itself")

    def swap_space(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A cache in host memory, which `copy_blocks` can reach."""
        return torch.empty(shape, dtype=dtype)

    def copy_blocks(self, source: Tensor, target: Tensor, copies: BlockCopies) -> None:
        """Between the pool and swap space, or within the pool. It may return before they end."""
        source = source.view(torch.uint8)  # torch has no index_copy_ for FP8
        target = target.view(torch.uint8)
        # A few at a time, since the gather is a temporary that the pool's sizing does not count.
        for start in range(0, len(copies), BLOCKS_PER_COPY):
            old, new = torch.tensor(copies[start : start + BLOCKS_PER_COPY]).T
            blocks = source.index_select(BLOCK_AXIS, old.to(source.device)).to(target.device)
            target.index_copy_(BLOCK_AXIS, new.to(target.device), blocks)

    def penalise(
        self, logits: Tensor, counts: Tensor, penalties: Sequence[sampling.Penalty]
    ) -> None:
        """Bring some rows of the int32 `counts` up to date, and change the logits by them."""
        sampling.penalise(logits, counts, penalties)

    def draw(
        self, logits: Tensor, settings: Sequence[sampling.DrawSettings], positions: Sequence[int]
    ) -> Tensor:
        """An int64 token for each row of float32 logits, or NO_TOKEN if its best is not finite.

        `positions` are those that the new tokens take.
        """
        return sampling.draw(logits, settings, positions)

    def upload(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        """A copy on the device. The host does not wait."""
        tensor = torch.from_numpy(np.array(values, dtype))
        staging = self._staging(tensor.numel(), tensor.dtype).view(tensor.shape)
        staging.numpy()[...] = tensor.numpy()  # torch's copy would wake its threads
        return staging.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """On the host, where it must not be read before a later fence has been waited for."""
        staging = self._staging(tensor.numel(), tensor.dtype).view(tensor.shape)
        return staging.copy_(tensor, non_blocking=True)

    def fence(self) -> Callable[[], None]:
        """A function that waits for all that the device has been given so far, and for no more."""
        if self.device.type == "cpu":
            return lambda: None
        event: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return event.synchronize

    def _staging(self, count: int, dtype: torch.dtype) -> Tensor:
        """A copy from or to memory that is not pinned would wait for all the GPU's work so far."""
        return torch.empty(count, dtype=dtype, pin_memory=self.device.type != "cpu")
