"""The torch back end. It runs on any device, and defines what the others must compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import (
    Activation,
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    KeepSampled,
    Kernels,
    Matrix,
    Norm,
    Operation,
    Program,
    Project,
    Rotations,
)
from kvplane.kernels.layout import Indices, Layout, first_seen
from kvplane.kernels.weights import Quantised, as_tensor, row_slices

QUERIES_AT_ONCE = 256
"""Bounds the attention scores that exist at one time, whatever the chunk."""


class ReferenceKernels(Kernels):
    """Products take their inputs in the weights' dtype. All else is computed in float32.

    Quantised weights are dequantised for each product, some rows at a time.

    If `attended` is given, attention reads that cache in place of the one that steps write. So
    another back end's FP8 keys and values can be followed, whichever way it rounded them.
    """

    description = "reference kernels (torch)"

    def __init__(self, device: torch.device, attended: Tensor | None = None) -> None:
        self.device = device
        self._attended = attended
        self.torch_threads = usable_threads()

    def prepare(self, operations: Sequence[Operation]) -> Program:
        return _Program(operations, self._attended)


class _Program(Program):
    def __init__(self, operations: Sequence[Operation], attended: Tensor | None) -> None:
        self._operations = tuple(operations)
        self._attended = attended

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        attended = cache if self._attended is None else self._attended
        step = _Step(layout, cache, attended, drawn)
        for operation in self._operations:
            step.buffers[operation.out] = step.compute(operation)
        return step.buffers[self._operations[-1].out]

    def context_bytes(self, tokens: int, context: int) -> int:
        """Attention gathers one request's keys and values, and may hold scores for them."""
        heads = next(op.heads for op in self._operations if isinstance(op, Attend))
        floats_per_key = heads.query * (3 * heads.size + 2 * min(tokens, QUERIES_AT_ONCE))
        return floats_per_key * context * torch.float32.itemsize


@dataclass(frozen=True)
class _Queries:
    """Some consecutive tokens of one row, and the positions and slots of all that they see."""

    tokens: slice
    seen: Tensor
    blocks: Tensor
    offsets: Tensor


class _Step:
    def __init__(
        self, layout: Layout, cache: Tensor, attended: Tensor, drawn: Tensor | None
    ) -> None:
        def on_device(indices: Indices) -> Tensor:
            return torch.from_numpy(indices).to(cache.device, torch.int64)

        self.buffers: dict[Buffer, Tensor] = {}
        self._layout = layout
        self._cache = cache
        self._attended = attended
        self._block_size = cache.shape[-2]
        self._token_ids = on_device(layout.token_ids)
        if layout.drawn_rows:
            assert drawn is not None
            rows = (-1 - self._token_ids).clamp(min=0)
            self._token_ids = drawn[rows].where(self._token_ids < 0, self._token_ids)
        self._positions = on_device(layout.positions)
        self._entries = on_device(layout.entries)
        self._offsets = self._positions % self._block_size
        self._tables = on_device(layout.block_tables)
        self._sampled = on_device(layout.sampled)
        self._queries: dict[int, list[_Queries]] = {}

    def compute(self, operation: Operation) -> Tensor:
        match operation:
            case Embed(table, _, scale, first_id):
                rows = self._token_ids - first_id
                nearest = rows.clamp(0, table.outputs - 1)
                embedded = as_tensor(table.data[nearest]).float() * scale
                return embedded.where((rows == nearest)[:, None], 0)
            case Rotations():
                angles = self._positions[:, None].float() * operation.frequencies
                return torch.cat((angles.cos(), angles.sin()), dim=-1) * operation.scale
            case Project():
                return self._project(operation)
            case Add(x, out, norm):
                addend = self.buffers[x] if norm is None else _normalise(self.buffers[x], norm)
                return self.buffers[out] + addend
            case Attend():
                return self._attend(operation)
            case KeepSampled():
                return self.buffers[operation.x][self._sampled]
            case AllReduce(out, all_reduce):
                all_reduce(self.buffers[out])
                return self.buffers[out]
            case _:
                assert_never(operation)

    def _project(self, operation: Project) -> Tensor:
        x = self.buffers[operation.x]
        matrix = operation.matrix
        if operation.norm is not None:
            x = _normalise(x, operation.norm)
        y = _multiply(x.to(matrix.data.dtype), matrix).float()
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = _activate(gate, operation.activation) * up
        if operation.first_column:
            return torch.cat((self.buffers[operation.out], y), dim=-1)
        return self.buffers[operation.out] + y if operation.accumulate else y

    def _attend(self, operation: Attend) -> Tensor:
        heads = operation.heads
        rotations = self.buffers[operation.rotations]
        qkv = torch.unflatten(self.buffers[operation.qkv], -1, (-1, heads.size))
        q, k, v = qkv.tensor_split((heads.query, heads.query + heads.kv), dim=1)
        if operation.head_norms is not None:
            q, k = map(_normalise, (q, k), operation.head_norms)
        keys, values = self._cache[operation.layer]
        blocks = self._tables[self._entries + operation.group]
        key_scale, value_scale = operation.cache_scales
        keys[blocks, :, self._offsets] = _narrow(_rotate(k, rotations) / key_scale, keys.dtype)
        values[blocks, :, self._offsets] = _narrow(v / value_scale, values.dtype)
        q = _rotate(q, rotations)
        if operation.group not in self._queries:
            self._queries[operation.group] = list(self._split(operation.group, operation.window))
        attended = [
            self._attend_some(operation, q, some) for some in self._queries[operation.group]
        ]
        return torch.cat(attended).flatten(1) * value_scale

    def _split(self, group: int, window: int) -> Iterator[_Queries]:
        layout = self._layout
        positions = layout.positions
        for row, (first, end) in enumerate(pairwise(layout.row_offsets.tolist())):
            table = self._tables[int(layout.table_offsets[row]) + group :: layout.groups]
            earliest = first_seen(int(positions[first]), window)
            context = torch.arange(earliest, int(positions[end - 1]) + 1, device=table.device)
            slots = context, table[context // self._block_size], context % self._block_size
            for start in range(first, end, QUERIES_AT_ONCE):
                stop = min(start + QUERIES_AT_ONCE, end)
                low = first_seen(int(positions[start]), window)
                high = int(positions[stop - 1]) + 1
                seen = slice(low - earliest, high - earliest)
                yield _Queries(slice(start, stop), *(column[seen] for column in slots))

    def _attend_some(self, operation: Attend, q: Tensor, queries: _Queries) -> Tensor:
        keys, values = self._attended[operation.layer]
        positions = self._positions[queries.tokens, None]
        visible = queries.seen <= positions
        if operation.window:
            visible &= queries.seen > positions - operation.window
        attended = functional.scaled_dot_product_attention(
            q[queries.tokens].transpose(0, 1)[None],
            keys[queries.blocks, :, queries.offsets].transpose(0, 1)[None].float(),
            values[queries.blocks, :, queries.offsets].transpose(0, 1)[None].float(),
            attn_mask=visible,
            scale=operation.scale * operation.cache_scales[0],
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)


def _multiply(x: Tensor, matrix: Matrix) -> Tensor:
    weight = matrix.data
    if not isinstance(weight, Quantised):
        return functional.linear(x, weight, matrix.bias)
    slices = row_slices(*weight.shape, device=x.device)
    y = torch.cat([functional.linear(x, as_tensor(weight[rows])) for rows in slices], dim=-1)
    return y if matrix.bias is None else y + matrix.bias


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e4m3fn:  # which has no infinity, and would overflow to NaN
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == Activation.GELU:
        return functional.gelu(x, approximate="tanh")
    return functional.silu(x)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
