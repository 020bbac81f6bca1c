"""The C back end's Python side: it describes a program to the library and owns its memory."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import assert_never

import torch
from torch import Tensor

from kvplane.kernels.cpu import abi
from kvplane.kernels.cpu.compiler import load_library
from kvplane.kernels.cpu.packing import Packer, Panels
from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import KernelError, Kernels, Program
from kvplane.kernels.layout import Layout, all_below
from kvplane.kernels.operations import (
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    KeepSampled,
    Matrix,
    Norm,
    Operation,
    Project,
    Rotations,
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

    def download(self, tensor: Tensor) -> Tensor:
        return tensor


class _Program(Program):
    def __init__(self, library: ctypes.CDLL, operations: Sequence[Operation], threads: int) -> None:
        self._library = library
        self._build = abi.Build.in_dll(library, "build")
        self._operations = tuple(operations)  # keeps alive the tensors that C points at
        self._buffers = {op.out: self._describe_buffer(op.out) for op in operations}
        self._stretches = list(self._split_at_sums(operations))

        attends = [op for op in operations if isinstance(op, Attend)]
        self._layers = max((op.layer + 1 for op in attends), default=0)
        self._head_shapes = {(op.heads.kv, op.heads.size) for op in attends}
        self._groups = max((op.group + 1 for op in attends), default=0)

        workspace_bytes = library.attention_workspace_bytes()
        self._workspaces = torch.zeros(threads, workspace_bytes, dtype=torch.uint8)
        self._step = abi.Step(workspaces=self._workspaces.data_ptr())
        self._memory: dict[Buffer, Tensor] = {}
        self._token_capacity = self._sample_capacity = 0

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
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
        step.token_ids = token_ids.ctypes.data
        step.positions = layout.positions.ctypes.data
        step.entries = layout.entries.ctypes.data
        step.row_offsets = layout.row_offsets.ctypes.data
        step.table_offsets = layout.table_offsets.ctypes.data
        step.block_tables = layout.block_tables.ctypes.data
        step.sampled = layout.sampled.ctypes.data
        step.cache = cache.data_ptr()
        step.cache_dtype = abi.DTYPES[cache.dtype]
        _, _, step.cache_blocks, _, step.block_size, _ = cache.shape
        for described, closing_sum in self._stretches:
            self._library.run_step(described, len(described), ctypes.byref(step))
            if closing_sum is not None:
                closing_sum.all_reduce(self._padded_rows(closing_sum.out))
        out = self._operations[-1].out
        # numpy slices in a fraction of torch's time, which counts when a step takes 5 ms.
        return torch.from_numpy(self._result[: step.samples if out.sampled_only else step.tokens])

    def _padded_rows(self, buffer: Buffer) -> Tensor:
        step = self._step
        return self._memory[buffer][: step.samples if buffer.sampled_only else step.tokens]

    def _check_bounds(self, layout: Layout, cache: Tensor) -> None:
        """C checks nothing, so a caller's bug must stop here and not corrupt memory."""
        layers, _, blocks, kv_heads, _, head_size = cache.shape
        assert cache.is_cpu
        assert cache.is_contiguous()
        assert layers >= self._layers
        assert self._head_shapes <= {(kv_heads, head_size)}
        assert layout.groups >= self._groups
        assert all_below(layout.block_tables, blocks), "a block outside the pool"
        assert all_below(layout.sampled, len(layout.token_ids)), "a sample outside the step"

    def _grow(self, tokens: int, samples: int) -> None:
        self._token_capacity = tokens = max(tokens, samples, self._token_capacity)
        self._sample_capacity = samples = max(samples, self._sample_capacity)
        for buffer, described in self._buffers.items():
            memory = torch.empty(samples if buffer.sampled_only else tokens, described.stride)
            described.data = memory.data_ptr()
            self._memory[buffer] = memory
        out = self._operations[-1].out
        self._result = self._memory[out].numpy()[:, : out.width]
        widest = max(op.matrix.padded_inputs for stretch, _ in self._stretches for op in stretch)
        self._staged = torch.empty(tokens + self._build.tile_rows, widest)
        self._task_offsets = torch.empty(tokens + 1, dtype=torch.int32)
        self._step.staged = self._staged.data_ptr()
        self._step.task_offsets = self._task_offsets.data_ptr()

    def _describe_buffer(self, buffer: Buffer) -> abi.Buffer:
        """Products write whole panels, from whichever column they begin at."""
        panel = 2 * self._build.lanes
        products = (op for op in self._operations if isinstance(op, Project) and op.out is buffer)
        spare = panel if any(product.first_column % panel for product in products) else 0
        stride = buffer.width + -buffer.width % panel + spare
        return abi.Buffer(width=buffer.width, stride=stride, sampled_only=buffer.sampled_only)

    def _split_at_sums(
        self, operations: Sequence[Operation]
    ) -> Iterator[tuple["ctypes.Array[abi.Operation]", AllReduce | None]]:
        """The library runs all that lies between two sums in one call."""
        stretch: list[abi.Operation] = []
        for operation in (*operations, None):
            if operation is None or isinstance(operation, AllReduce):
                yield (abi.Operation * len(stretch))(*stretch), operation
                stretch = []
            else:
                stretch.append(self._describe(operation))

    def _describe(
        self, operation: Embed | Rotations | Project | Add | Attend | KeepSampled
    ) -> abi.Operation:
        described = abi.Operation(out=ctypes.pointer(self._buffers[operation.out]))
        match operation:
            case Embed(table, out, scale, first_id):
                assert table.inputs == out.width
                described.kind = abi.Kind.EMBED
                described.matrix = _describe_matrix(table)
                described.scale = scale
                described.first_id = first_id
            case Rotations(frequencies, scale, out):
                described.kind = abi.Kind.ROTATIONS
                described.scale = scale
                described.frequencies = _floats(frequencies, out.width // 2)
            case Project(x, matrix, out, norm, accumulate, activation, first_column):
                assert matrix.inputs == x.width
                assert 0 <= first_column <= out.width - matrix.outputs
                assert x.sampled_only == out.sampled_only
                described.kind = abi.Kind.PROJECT
                described.matrix = _describe_matrix(matrix)
                described.x = ctypes.pointer(self._buffers[x])
                described.first_column = first_column
                described.accumulate = accumulate
                described.activation = activation
                if norm is not None:
                    described.norm = _describe_norm(norm, x.width)
            case Add(x, out, norm):
                assert (x.width, x.sampled_only) == (out.width, out.sampled_only)
                described.kind = abi.Kind.ADD
                if norm is not None:
                    described.norm = _describe_norm(norm, x.width)
                described.x = ctypes.pointer(self._buffers[x])
            case Attend():
                self._describe_attention(operation, described)
            case KeepSampled(x, out):
                assert x.width == out.width
                described.kind = abi.Kind.KEEP_SAMPLED
                described.x = ctypes.pointer(self._buffers[x])
            case _:
                assert_never(operation)
        return described

    def _describe_attention(self, attend: Attend, described: abi.Operation) -> None:
        heads = attend.heads
        if heads.size > self._build.max_head_size:
            raise KernelError(
                f"heads of size {heads.size} exceed the limit of {self._build.max_head_size}"
            )
        assert attend.qkv.width == (heads.query + 2 * heads.kv) * heads.size
        assert (attend.rotations.width, attend.out.width) == (heads.size, heads.query * heads.size)
        described.kind = abi.Kind.ATTEND
        described.scale = attend.scale
        described.cache_scales = attend.cache_scales
        described.x = ctypes.pointer(self._buffers[attend.qkv])
        described.rotations = ctypes.pointer(self._buffers[attend.rotations])
        described.heads = abi.Heads(heads.query, heads.kv, heads.size)
        described.layer = attend.layer
        described.group = attend.group
        described.window = attend.window
        if attend.head_norms is not None:
            norms = (_describe_norm(norm, heads.size) for norm in attend.head_norms)
            described.norm, described.key_norm = norms


def _describe_norm(norm: Norm, width: int) -> abi.Norm:
    return abi.Norm(_floats(norm.weight, width), norm.epsilon)


def _describe_matrix(matrix: Matrix) -> abi.Matrix:
    assert isinstance(matrix, Panels)
    return matrix.described


def _floats(vector: Tensor, length: int) -> int:
    assert (vector.dtype, vector.shape) == (torch.float32, (length,))
    assert vector.is_contiguous()
    return vector.data_ptr()
