"""Runs a list of operations with torch, one after another."""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor

from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import AttentionLayers, Kernels, Program
from kvplane.kernels.layout import Indices, Layout
from kvplane.kernels.operations import (
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    EmbedImages,
    Experts,
    Gate,
    KeepSampled,
    MeanSquare,
    Normalise,
    Operation,
    Project,
    Recur,
    Rotations,
    Scale,
)
from kvplane.kernels.reference.arithmetic import activate, multiply, normalise
from kvplane.kernels.reference.attention import QUERIES_AT_ONCE, PagedAttention
from kvplane.kernels.reference.experts import mix_experts
from kvplane.kernels.reference.recurrence import recur
from kvplane.kernels.weights import as_tensor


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

    def prepare_attention(self, attends: Sequence[Attend]) -> AttentionLayers:
        return _AttentionLayers(attends)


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
        return _context_bytes(self._operations, tokens, context)


class _AttentionLayers(AttentionLayers):
    def __init__(self, attends: Sequence[Attend]) -> None:
        self._attends = tuple(attends)

    def begin(self, layout: Layout, cache: Tensor) -> None:
        self._step = PagedAttention(layout, cache, attended=cache)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        return self._step.attend(self._attends[layer], qkv.float(), rotations=None)

    def context_bytes(self, tokens: int, context: int) -> int:
        return _context_bytes(self._attends, tokens, context)


def _context_bytes(operations: Sequence[Operation], tokens: int, context: int) -> int:
    """Attention gathers one request's keys and values, and may hold scores for them."""
    floats_per_key = max(
        op.heads.query * (3 * op.heads.size + 2 * min(tokens, QUERIES_AT_ONCE))
        for op in operations
        if isinstance(op, Attend)
    )
    return floats_per_key * context * torch.float32.itemsize


class _Step:
    def __init__(
        self, layout: Layout, cache: Tensor, attended: Tensor, drawn: Tensor | None
    ) -> None:
        def on_device(indices: Indices) -> Tensor:
            return torch.from_numpy(indices).to(cache.device, torch.int64)

        self.buffers: dict[Buffer, Tensor] = {}
        self._layout = layout
        self._cache = cache
        self._attention = PagedAttention(layout, cache, attended)
        self._token_ids = on_device(layout.token_ids)
        if layout.drawn_rows:
            assert drawn is not None
            rows = (-1 - self._token_ids).clamp(min=0)
            self._token_ids = drawn[rows].where(self._token_ids < 0, self._token_ids)
        self._positions = on_device(layout.positions)
        self._sampled = on_device(layout.sampled)

    def compute(self, operation: Operation) -> Tensor:
        match operation:
            case Embed(table, _, scale, first_id):
                rows = self._token_ids - first_id
                nearest = rows.clamp(0, table.outputs - 1)
                embedded = as_tensor(table.data[nearest]).float() * scale
                return embedded.where((rows == nearest)[:, None], 0)
            case EmbedImages(out, scale):
                for piece in self._layout.image_pieces:
                    piece.embed(self.buffers[out], scale)
                return self.buffers[out]
            case Rotations():
                angles = self._positions_for(operation).float() * operation.frequencies
                return torch.cat((angles.cos(), angles.sin()), dim=-1) * operation.scale
            case Project():
                return self._project(operation)
            case Add(x, out, norm):
                return self.buffers[out] + normalise(self.buffers[x], norm)
            case Gate(gate, out, activation):
                return self.buffers[out] * activate(self.buffers[gate], activation)
            case Scale(out, factor, cap):
                scaled = self.buffers[out] * factor
                return cap * (scaled / cap).tanh() if cap else scaled
            case MeanSquare(x, _, size):
                return self.buffers[x].square().sum(dim=-1, keepdim=True) / size
            case Normalise():
                return self._normalise(operation)
            case Experts(x=x, logits=logits, out=out):
                mixed = mix_experts(operation, self.buffers[x], self.buffers[logits])
                return self.buffers[out] + mixed if operation.accumulate else mixed
            case Recur(x=x):
                return recur(operation, self.buffers[x], self._layout, self._cache)
            case Attend(qkv=qkv, rotations=rotations):
                turns = None if rotations is None else self.buffers[rotations]
                return self._attention.attend(operation, self.buffers[qkv], turns)
            case KeepSampled():
                return self.buffers[operation.x][self._sampled]
            case AllReduce(out, all_reduce):
                all_reduce(self.buffers[out])
                return self.buffers[out]
            case _:
                assert_never(operation)

    def _positions_for(self, operation: Rotations) -> Tensor:
        if not operation.axes:
            return self._positions[:, None]
        by_frequency = self._layout.rotary_positions[:, operation.axes]
        return torch.from_numpy(by_frequency).to(self._cache.device)

    def _project(self, operation: Project) -> Tensor:
        x = normalise(self.buffers[operation.x], operation.norm)
        y = multiply(x, operation.matrix, operation.activation)
        if operation.first_column:
            return torch.cat((self.buffers[operation.out], y), dim=-1)
        return self.buffers[operation.out] + y if operation.accumulate else y

    def _normalise(self, operation: Normalise) -> Tensor:
        stretches = torch.unflatten(self.buffers[operation.out], 1, (-1, operation.size))
        if operation.mean_square is None:
            mean_square = stretches.square().mean(dim=-1, keepdim=True)
        else:
            mean_square = self.buffers[operation.mean_square][..., None]
        normed = stretches * torch.rsqrt(mean_square + operation.norm.epsilon)
        return normed.flatten(1) * operation.norm.weight
