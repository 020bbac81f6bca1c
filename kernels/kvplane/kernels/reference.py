"""The torch back end. It runs on any device, and defines what the others must compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import (
    Attend,
    Buffer,
    Embed,
    KeepSampled,
    Matrix,
    Operation,
    Program,
    Project,
    Rotations,
)
from kvplane.kernels.layout import Indices, Layout

QUERIES_AT_ONCE = 256
"""Bounds the attention scores that exist at one time, whatever the chunk."""


class ReferenceKernels:
    """Products take their inputs in the weights' dtype. All else is computed in float32."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.description = "reference kernels (torch)"
        self.torch_threads = usable_threads()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        rows, inputs = weight.shape
        return Matrix(
            data=weight.to(self.device, copy=True),
            bias=None if bias is None else bias.to(self.device, weight.dtype, copy=True),
            inputs=inputs,
            outputs=rows // 2 if gated else rows,
            gated=gated,
        )

    def prepare(self, operations: Sequence[Operation]) -> Program:
        def run(layout: Layout, cache: Tensor) -> Tensor:
            step = _Step(layout, cache)
            for operation in operations:
                step.buffers[operation.out] = step.compute(operation)
            return step.buffers[operations[-1].out]

        return run


@dataclass(frozen=True)
class _Queries:
    """Some consecutive tokens of one row, and the slots of all that the last of them sees."""

    tokens: slice
    blocks: Tensor
    offsets: Tensor


class _Step:
    def __init__(self, layout: Layout, cache: Tensor) -> None:
        def on_device(indices: Indices) -> Tensor:
            return torch.from_numpy(indices).to(cache.device, torch.int64)

        block_size = cache.shape[-2]
        self.buffers: dict[Buffer, Tensor] = {}
        self._cache = cache
        self._token_ids = on_device(layout.token_ids)
        self._positions = on_device(layout.positions)
        self._blocks = on_device(layout.blocks)
        self._offsets = self._positions % block_size
        self._sampled = on_device(layout.sampled)
        self._context = torch.arange(int(layout.positions.max()) + 1, device=cache.device)
        self._queries: list[_Queries] = []
        rows = pairwise(layout.row_offsets.tolist())
        for table, (first, end) in zip(on_device(layout.block_tables), rows, strict=True):
            context = self._context[: layout.positions[end - 1] + 1]
            blocks, offsets = table[context // block_size], context % block_size
            for start in range(first, end, QUERIES_AT_ONCE):
                stop = min(start + QUERIES_AT_ONCE, end)
                seen = layout.positions[stop - 1] + 1
                self._queries.append(_Queries(slice(start, stop), blocks[:seen], offsets[:seen]))

    def compute(self, operation: Operation) -> Tensor:
        match operation:
            case Embed():
                return operation.table.data[self._token_ids].float()
            case Rotations():
                angles = self._positions[:, None].float() * operation.frequencies
                return torch.cat((angles.cos(), angles.sin()), dim=-1) * operation.scale
            case Project():
                return self._project(operation)
            case Attend():
                return self._attend(operation)
            case KeepSampled():
                return self.buffers[operation.x][self._sampled]
            case _:
                assert_never(operation)

    def _project(self, operation: Project) -> Tensor:
        x, matrix, norm = self.buffers[operation.x], operation.matrix, operation.norm
        if norm is not None:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight
        y = functional.linear(x.to(matrix.data.dtype), matrix.data, matrix.bias).float()
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = functional.silu(gate) * up
        return self.buffers[operation.out] + y if operation.accumulate else y

    def _attend(self, operation: Attend) -> Tensor:
        heads, rotations = operation.heads, self.buffers[operation.rotations]
        qkv = torch.unflatten(self.buffers[operation.qkv], -1, (-1, heads.size))
        q, k, v = qkv.tensor_split((heads.query, heads.query + heads.kv), dim=1)
        keys, values = self._cache[operation.layer]
        keys[self._blocks, :, self._offsets] = _rotate(k, rotations).to(keys.dtype)
        values[self._blocks, :, self._offsets] = v.to(values.dtype)
        q = _rotate(q, rotations)
        attended = [self._attend_some(q, keys, values, queries) for queries in self._queries]
        return torch.cat(attended).flatten(1)

    def _attend_some(self, q: Tensor, keys: Tensor, values: Tensor, queries: _Queries) -> Tensor:
        visible = self._context[: len(queries.blocks)] <= self._positions[queries.tokens, None]
        attended = functional.scaled_dot_product_attention(
            q[queries.tokens].transpose(0, 1)[None],
            keys[queries.blocks, :, queries.offsets].transpose(0, 1)[None].float(),
            values[queries.blocks, :, queries.offsets].transpose(0, 1)[None].float(),
            attn_mask=visible,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
