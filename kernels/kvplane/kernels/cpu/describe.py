"""Describes operations to the library. C checks nothing, so their shapes are checked here."""

import ctypes
from collections.abc import Sequence
from ctypes import _Pointer
from dataclasses import asdict
from typing import TypeVar, assert_never

import torch
from torch import Tensor

from kvplane.kernels.cpu import abi
from kvplane.kernels.cpu.packing import Panels
from kvplane.kernels.images import AXES
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import (
    Activation,
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    EmbedImages,
    ExpertMatrices,
    Experts,
    Gate,
    KeepSampled,
    Matrix,
    MeanSquare,
    Norm,
    Normalise,
    Operation,
    Project,
    Recur,
    Rotations,
    Routing,
    Scale,
)

Fields = TypeVar("Fields", bound=ctypes.Structure)


class Describer:
    """Of one program. It keeps alive all that its descriptions point at."""

    def __init__(self, build: abi.Build, operations: Sequence[Operation]) -> None:
        self._build = build
        self._operations = tuple(operations)
        self._described: list[ctypes.Structure] = []
        given = [op.qkv for op in operations if isinstance(op, Attend)]  # if attention runs alone
        used = dict.fromkeys((*(op.out for op in operations), *given))
        self.buffers = {buffer: self._buffer(buffer) for buffer in used}
        """Without memory, which the program gives them."""

    def describe(self, operation: Operation) -> abi.Operation:
        fields = self._fields(operation)
        self._described.append(fields)
        return abi.Operation(kind=abi.KINDS.index(type(fields)), fields=ctypes.addressof(fields))

    def described(self, kind: type[Fields]) -> list[Fields]:
        return [fields for fields in self._described if isinstance(fields, kind)]

    def _fields(self, operation: Operation) -> ctypes.Structure:
        assert not isinstance(operation, AllReduce | EmbedImages), "torch runs these"
        out = self._pointer(operation.out)
        width = operation.out.width

        def beside(buffer: Buffer | None, *widths: int) -> "_Pointer[abi.Buffer] | None":
            """A buffer with the same rows as the output, and one of these widths."""
            if buffer is None:
                return None
            assert buffer.sampled_only == operation.out.sampled_only
            assert buffer.width in widths
            return self._pointer(buffer)

        match operation:
            case Embed(table, _, scale, first_id):
                assert table.inputs == width
                return abi.Embed(out=out, table=_matrix(table), scale=scale, first_id=first_id)
            case Rotations(frequencies, scale, _, axes):
                assert len(axes) in (0, width // 2)
                assert set(axes) <= set(range(AXES))
                return abi.Rotations(
                    out=out,
                    frequencies=_floats(frequencies, width // 2),
                    axes=(ctypes.c_int32 * len(axes))(*axes) if axes else None,
                    scale=scale,
                )
            case Project(x, matrix, _, norm, accumulate, activation, first_column):
                assert 0 <= first_column <= width - matrix.outputs
                return abi.Project(
                    x=beside(x, matrix.inputs),
                    out=out,
                    matrix=_matrix(matrix),
                    norm=_norm(norm, x.width),
                    first_column=first_column,
                    accumulate=accumulate,
                    activation=activation,
                )
            case Add(x, _, norm):
                return abi.Add(x=beside(x, width), out=out, norm=_norm(norm, width))
            case Gate(gate, _, activation):
                assert activation != Activation.CLAMPED
                return abi.Gate(gate=beside(gate, 1, width), out=out, activation=activation)
            case Scale(_, factor, cap):
                return abi.Scale(out=out, factor=factor, cap=cap)
            case MeanSquare(x, _, size):
                assert width == 1
                return abi.MeanSquare(x=beside(x, x.width), out=out, size=size)
            case Normalise(_, norm, size, mean_square):
                assert width % size == 0
                return abi.Normalise(
                    out=out, mean_square=beside(mean_square, 1), norm=_norm(norm, width), size=size
                )
            case Experts(x, logits, routing, gate_up, down):
                count = logits.width
                inner_width = gate_up.each[0].outputs
                return abi.Experts(
                    x=beside(x, x.width),
                    logits=beside(logits, count),
                    out=out,
                    gate_up=_matrices(gate_up, count, x.width, inner_width, gated=True),
                    down=_matrices(down, count, inner_width, width, gated=False),
                    choice_bias=_floats(operation.choice_bias, count),
                    scales=_floats(operation.scales, count),
                    routing=_routing(routing, count),
                    norm=_norm(operation.norm, x.width),
                    count=count,
                    inner_width=inner_width,
                    accumulate=operation.accumulate,
                    activation=operation.activation,
                )
            case Attend():
                return self._attend(operation)
            case Recur():
                return self._recur(operation)
            case KeepSampled(x):
                assert x.width == width
                return abi.KeepSampled(x=self._pointer(x), out=out)
            case _:
                assert_never(operation)

    def _attend(self, attend: Attend) -> abi.Attend:
        heads = attend.heads
        if heads.size > self._build.max_head_size:
            raise KernelError(
                f"heads of size {heads.size} exceed the limit of {self._build.max_head_size}"
            )
        if attend.score_cap:
            raise KernelError("they do not cap attention's scores")
        new_heads = 0 if attend.borrows else 2 * heads.kv
        assert attend.qkv.width == (heads.query + new_heads) * heads.size
        assert attend.out.width == heads.query * heads.size
        assert attend.rotations is None or attend.rotations.width <= heads.size
        query_norm, key_norm = attend.head_norms or (None, None)
        return abi.Attend(
            qkv=self._pointer(attend.qkv),
            out=self._pointer(attend.out),
            rotations=attend.rotations and self._pointer(attend.rotations),
            heads=abi.Heads(query=heads.query, kv=heads.kv, size=heads.size),
            query_norm=_norm(query_norm, heads.size),
            key_norm=_norm(key_norm, heads.size),
            value_norm=_norm(attend.value_norm, heads.size),
            sinks=_floats(attend.sinks, heads.query),
            scale=attend.scale,
            cache_scales=attend.cache_scales,
            layer=attend.layer,
            group=attend.group,
            window=attend.window,
            borrows=attend.borrows,
            page_column=attend.page_column,
            bidirectional=attend.bidirectional,
        )

    def _recur(self, recur: Recur) -> abi.Recur:
        shape = recur.shape
        assert recur.x.width == shape.inputs
        assert recur.out.width == shape.value_heads * shape.value_size
        assert not recur.x.sampled_only
        assert not recur.out.sampled_only
        assert shape.value_heads % shape.key_heads == 0
        assert recur.first_line >= 0
        return abi.Recur(
            x=self._pointer(recur.x),
            out=self._pointer(recur.out),
            filters=_floats(recur.filters, shape.taps, shape.channels),
            filter_bias=_floats(recur.filter_bias, shape.channels),
            rate=_floats(recur.rate, shape.value_heads),
            step_bias=_floats(recur.step_bias, shape.value_heads),
            skip=_floats(recur.skip, shape.value_heads),
            rule=shape.rule,
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            taps=shape.taps,
            channels=shape.channels,
            first_line=recur.first_line,
        )

    def _buffer(self, buffer: Buffer) -> abi.Buffer:
        """Products write whole panels, from whichever column they begin at."""
        panel = 2 * self._build.lanes
        products = (op for op in self._operations if isinstance(op, Project) and op.out is buffer)
        spare = panel if any(product.first_column % panel for product in products) else 0
        stride = buffer.width + -buffer.width % panel + spare
        return abi.Buffer(width=buffer.width, stride=stride, sampled_only=buffer.sampled_only)

    def _pointer(self, buffer: Buffer) -> "_Pointer[abi.Buffer]":
        return ctypes.pointer(self.buffers[buffer])


def _norm(norm: Norm | None, width: int) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    return abi.Norm(weight=_floats(norm.weight, width), epsilon=norm.epsilon)


def _matrix(matrix: Matrix) -> abi.Matrix:
    assert isinstance(matrix, Panels)
    return matrix.described


def _matrices(
    matrices: ExpertMatrices, count: int, inputs: int, outputs: int, gated: bool
) -> "ctypes.Array[abi.Matrix]":
    each = [_matrix(matrix) for matrix in matrices.each]
    assert len(each) == count
    assert {(m.inputs, m.outputs, m.gated) for m in matrices.each} == {(inputs, outputs, gated)}
    assert len({(matrix.dtype, bytes(matrix.format)) for matrix in each}) == 1
    return (abi.Matrix * count)(*each)


def _routing(routing: Routing, count: int) -> abi.Routing:
    assert 1 <= routing.chosen <= count
    assert 1 <= routing.chosen_groups <= routing.groups
    assert count % routing.groups == 0
    assert routing.groups == 1 or count // routing.groups >= 2
    return abi.Routing(**asdict(routing))


def _floats(tensor: Tensor | None, *shape: int) -> int | None:
    if tensor is None:
        return None
    assert (tensor.dtype, tensor.shape) == (torch.float32, shape)
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return tensor.data_ptr()
