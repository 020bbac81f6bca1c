"""The C back end's Python side: it hands programs to the library, and owns their memory."""

import ctypes
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvplane.kernels.cpu import abi
from kvplane.kernels.cpu.compiler import load_library
from kvplane.kernels.cpu.describe import Describer
from kvplane.kernels.cpu.packing import Packer
from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import AttentionLayers, Kernels, Program
from kvplane.kernels.layout import NO_CHECKPOINT, Layout, all_below
from kvplane.kernels.operations import (
    AllReduce,
    Attend,
    Buffer,
    EmbedImages,
    Matrix,
    Operation,
    Recur,
)
from kvplane.kernels.weights import Weight


class CpuKernels(Kernels):
    """Weights and cache keep their dtype, and all sums are in float32."""

    device = torch.device("cpu")
    torch_threads = 1  # Torch's idle threads spin, on the cores that ours need.

    def __init__(self, target_flags: Sequence[str] | None = None, threads: int = 0) -> None:
        self._library = load_library(target_flags)
        self._library.run_step.restype = None
        self._library.attention_workspace_bytes.restype = ctypes.c_size_t
        self._library.experts_workspace_bytes.restype = ctypes.c_size_t
        build = abi.Build.in_dll(self._library, "build")
        self.pairs = bool(build.pairs)  # then what multiplies a bfloat16 is rounded to one too
        self._packer = Packer(self._library)
        self._threads: int = self._library.start_threads(threads or usable_threads())
        self.description = (
            f"cpu kernels ({build.instruction_set.decode()}, {build.lanes} lanes, "
            f"{'bfloat16 pairs, ' * self.pairs}int8 by {build.byte_products.decode()}, "
            f"{self._threads} thread{'s' * (self._threads > 1)})"
        )

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._packer.pack(weight, bias, gated)

    def prepare(self, operations: Sequence[Operation]) -> Program:
        return _Program(self._library, operations, self._threads)

    def prepare_attention(self, attends: Sequence[Attend]) -> AttentionLayers:
        return _AttentionLayers(self._library, attends, self._threads)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor


class _Program(Program):
    def __init__(self, library: ctypes.CDLL, operations: Sequence[Operation], threads: int) -> None:
        self._library = library
        self._build = abi.Build.in_dll(library, "build")
        self._operations = tuple(operations)
        self._describer = Describer(self._build, operations)
        self._stretches = list(self._split_into_calls(operations))

        attends = [op for op in operations if isinstance(op, Attend)]
        self._layers = max((op.layer + 1 for op in attends), default=0)
        self._page_columns = max(
            (op.page_column + op.heads.kv * op.heads.size for op in attends), default=0
        )
        self._groups = max((op.group + 1 for op in attends), default=0)
        recurs = [op for op in operations if isinstance(op, Recur)]
        self._states = [(op.shape.value_size, op.first_line + op.shape.lines) for op in recurs]

        workspace_bytes = library.attention_workspace_bytes()
        self._workspaces = torch.zeros(threads, workspace_bytes, dtype=torch.uint8)
        self._step = abi.Step(workspaces=self._workspaces.data_ptr())
        self._memory: dict[Buffer, Tensor] = {}
        self._token_capacity = self._sample_capacity = 0

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        self._begin(layout, cache, drawn)
        step = self._step
        for described, closing in self._stretches:
            self._library.run_step(described, len(described), ctypes.byref(step))
            if isinstance(closing, AllReduce):
                closing.all_reduce(self._padded_rows(closing.out))
            elif isinstance(closing, EmbedImages):
                for piece in layout.image_pieces:
                    piece.embed(self._memory[closing.out][:, : closing.out.width], closing.scale)
        out = self._operations[-1].out
        # numpy slices in a fraction of torch's time, which counts when a step takes 5 ms.
        return torch.from_numpy(self._result[: step.samples if out.sampled_only else step.tokens])

    def _begin(self, layout: Layout, cache: Tensor, drawn: Tensor | None) -> None:
        self._check_bounds(layout, cache)
        step = self._step
        step.tokens = len(layout.token_ids)
        step.samples = len(layout.sampled)
        step.rows = len(layout.row_offsets) - 1
        step.groups = layout.groups
        if step.tokens > self._token_capacity or step.samples > self._sample_capacity:
            self._grow(step.tokens, step.samples)
        token_ids = layout.token_ids
        if drawn is not None:
            token_ids = token_ids.copy()
            pending = token_ids < 0
            token_ids[pending] = drawn.numpy()[-1 - token_ids[pending]]
        self._read_by_step = layout, token_ids
        step.token_ids = token_ids.ctypes.data
        step.positions = layout.positions.ctypes.data
        step.entries = layout.entries.ctypes.data
        step.row_offsets = layout.row_offsets.ctypes.data
        step.table_offsets = layout.table_offsets.ctypes.data
        step.block_tables = layout.block_tables.ctypes.data
        step.sampled = layout.sampled.ctypes.data
        step.state_tables = layout.state_tables.ctypes.data
        step.state_blocks = layout.state_tables.shape[1]
        step.checkpoints = layout.checkpoints.ctypes.data
        images = layout.images
        step.last_seen = images and images.last_seen.ctypes.data
        step.rotary_positions = images and images.rotary_positions.ctypes.data
        step.cache = cache.data_ptr()
        step.cache_dtype = abi.DTYPES[cache.dtype]
        step.cache_layers, _, step.cache_blocks, _, step.block_size, _ = cache.shape
        step.page_bytes = math.prod(cache.shape[3:]) * cache.itemsize

    def _padded_rows(self, buffer: Buffer) -> Tensor:
        step = self._step
        return self._memory[buffer][: step.samples if buffer.sampled_only else step.tokens]

    def _check_bounds(self, layout: Layout, cache: Tensor) -> None:
        """C checks nothing, so a caller's bug must stop here and not corrupt memory."""
        layers, _, blocks, kv_heads, _, head_size = cache.shape
        assert cache.is_cpu
        assert cache.is_contiguous()
        assert layers >= self._layers
        assert kv_heads * head_size >= self._page_columns, "heads outside the page"
        assert layout.groups >= self._groups
        assert all_below(layout.block_tables, blocks), "a block outside the pool"
        assert all_below(layout.sampled, len(layout.token_ids)), "a sample outside the step"
        if self._states:
            self._check_state_bounds(layout, cache)

    def _check_state_bounds(self, layout: Layout, cache: Tensor) -> None:
        tables = layout.state_tables
        layers, _, blocks, *page = cache.shape
        page_floats, odd_bytes = divmod(math.prod(page) * cache.itemsize, torch.float32.itemsize)
        pages = tables.shape[1] * 2 * layers
        assert not odd_bytes
        assert tables.flags.c_contiguous
        assert len(tables) >= len(layout.row_offsets) - 1, "a row without a state"
        for line_size, lines in self._states:
            assert lines <= page_floats // line_size * pages, "a short state"
        assert all_below(tables, blocks), "a state outside the pool"
        assert len(layout.checkpoints) == len(layout.token_ids)
        checkpoints = layout.checkpoints[layout.checkpoints != NO_CHECKPOINT]
        assert all_below(checkpoints, len(tables)), "a checkpoint without a table"

    def _grow(self, tokens: int, samples: int) -> None:
        self._token_capacity = tokens = max(tokens, samples, self._token_capacity)
        self._sample_capacity = samples = max(samples, self._sample_capacity)
        for buffer, described in self._describer.buffers.items():
            memory = torch.empty(samples if buffer.sampled_only else tokens, described.stride)
            described.data = memory.data_ptr()
            self._memory[buffer] = memory
        out = self._operations[-1].out
        self._result = self._memory[out].numpy()[:, : out.width]
        mixtures = self._describer.described(abi.Experts)
        matrices = [product.matrix for product in self._describer.described(abi.Project)]
        matrices += [mixture.gate_up[0] for mixture in mixtures]
        widest = max((matrix.padded_inputs for matrix in matrices), default=0)
        self._staged = torch.empty(tokens + self._build.tile_rows, widest)
        self._task_offsets = torch.empty(tokens + 1, dtype=torch.int32)
        self._step.staged = self._staged.data_ptr()
        self._step.task_offsets = self._task_offsets.data_ptr()
        needs = (self._library.experts_workspace_bytes(ctypes.byref(m), tokens) for m in mixtures)
        self._experts_workspace = torch.empty(max(needs, default=0), dtype=torch.uint8)
        self._step.experts_workspace = self._experts_workspace.data_ptr()

    def _split_into_calls(
        self, operations: Sequence[Operation]
    ) -> Iterator[tuple["ctypes.Array[abi.Operation]", AllReduce | EmbedImages | None]]:
        """The library runs in one call all that lies between two operations that torch runs."""
        stretch: list[abi.Operation] = []
        for operation in (*operations, None):
            if operation is None or isinstance(operation, AllReduce | EmbedImages):
                yield (abi.Operation * len(stretch))(*stretch), operation
                stretch = []
            else:
                stretch.append(self._describer.describe(operation))


class _AttentionLayers(_Program, AttentionLayers):
    """A program that is run an operation at a time."""

    def __init__(self, library: ctypes.CDLL, attends: Sequence[Attend], threads: int) -> None:
        super().__init__(library, attends, threads)
        self._attends = tuple(attends)

    def begin(self, layout: Layout, cache: Tensor) -> None:
        self._begin(layout, cache, drawn=None)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        attend = self._attends[layer]
        [(described, _)] = self._stretches
        self._memory[attend.qkv][: self._step.tokens, : attend.qkv.width] = qkv
        self._library.run_step(ctypes.byref(described[layer]), 1, ctypes.byref(self._step))
        return self._memory[attend.out][: self._step.tokens, : attend.out.width]
