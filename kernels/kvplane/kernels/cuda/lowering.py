"""Turns a program's operations into calls. Embeddings, products and their norms are here."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from kvplane.kernels.cuda.attention import AttentionLowering
from kvplane.kernels.cuda.calls import Call, Calls, over_rows, rows_of
from kvplane.kernels.cuda.elementwise import lower_elementwise
from kvplane.kernels.cuda.experts import ExpertsLowering, suits_router_kernel
from kvplane.kernels.cuda.launch import NORM_THREADS, VECTOR, WARP
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.plan import Sizes
from kvplane.kernels.cuda.products import Products
from kvplane.kernels.cuda.recurrence import lower_recur
from kvplane.kernels.cuda.tiling import TiledMatrix
from kvplane.kernels.images import AXES
from kvplane.kernels.operations import (
    Activation,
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
    Norm,
    Normalise,
    Operation,
    Project,
    Recur,
    Rotations,
    Scale,
)


class _Addition(NamedTuple):
    """out += addend, or its norm. It waits, to share a kernel with a norm of `out` that follows."""

    out: Buffer
    addend: Tensor
    norm: Norm | None = None


class _Normed(NamedTuple):
    """The last norm, while it holds. A router, its experts and a shared expert all read one."""

    x: Buffer
    norm: Norm
    tensor: Tensor

    def is_of(self, x: Buffer, norm: Norm) -> bool:
        return x is self.x and norm.weight is self.norm.weight and norm.epsilon == self.norm.epsilon


class Lowering:
    def __init__(self, calls: Calls, memory: Memory, products: Products, cache: Tensor) -> None:
        self._calls = calls
        self._memory = memory
        self._products = products
        self._cache = cache
        self._experts = ExpertsLowering(calls, memory)
        self._waiting: _Addition | None = None
        self._normed: _Normed | None = None

    def lower(self, operations: Sequence[Operation]) -> list[Call]:
        self._attention = AttentionLowering(self._calls, self._memory, self._cache, operations)
        self._router_logits = {op.logits for op in operations if isinstance(op, Experts)}
        for op in operations:
            normed = op.x if isinstance(op, Project | Experts) and op.norm is not None else None
            if self._waiting and self._waiting.out is not normed:
                self._add_and_normalise(self._waiting.out)
            self._lower(op)
            if self._normed and self._normed.x is op.out:
                self._normed = None
        if self._waiting:
            self._add_and_normalise(self._waiting.out)
        return self._calls.listed

    def _lower(self, op: Operation) -> None:
        match op:
            case Embed():
                self._embed(op)
            case EmbedImages():
                self._embed_images(op)
            case Rotations():
                self._rotations(op)
            case Project():
                self._project(op)
            case Add(x, out, norm):
                self._waiting = _Addition(out, self._narrow(x), norm)
            case Gate() | Scale() | MeanSquare() | Normalise():
                lower_elementwise(op, self._calls, self._memory)
            case Experts():
                result = self._result(op)
                self._experts.mix(op, self._input(op), result)
                self._deliver(op, result, slice(None))
            case Attend():
                self._attention.lower(op)
            case Recur():
                lower_recur(op, self._calls, self._memory, self._cache)
            case KeepSampled(x, out):
                source = self._memory[x]
                sampled = self._memory.listed("sampled")
                self._calls.torch(
                    out,
                    lambda i, y: torch.index_select(source, 0, i, out=y),
                    sampled,
                    self._memory[out],
                )
            case AllReduce(out, all_reduce):
                self._calls.torch(out, all_reduce, self._memory[out])
            case _:
                assert_never(op)

    def _embed(self, op: Embed) -> None:
        table = op.table
        launch = partial(
            self._calls.launch,
            grid_of=over_rows(op.out, op.out.width),
            out=self._memory[op.out],
            token_ids=self._memory.listed("token_ids"),
            drawn=self._memory.drawn,
            rows=table.outputs,
            width=op.out.width,
            first_id=op.first_id,
            scale=op.scale,
        )
        if isinstance(table, TiledMatrix):
            launch("embed_quantised", module=table.tiling, **table.arguments)
        else:
            launch("embed", table=table.data)

    def _embed_images(self, op: EmbedImages) -> None:
        def embed(sizes: Sizes) -> None:
            for piece in sizes.images:
                piece.embed(out, op.scale)

        out = self._memory[op.out]
        self._calls.listed.append(embed)

    def _rotations(self, op: Rotations) -> None:
        def compute(positions: Tensor, cosines: Tensor, sines: Tensor, both: Tensor) -> None:
            torch.mul(positions, op.frequencies, out=sines)
            torch.cos(sines, out=cosines)
            sines.sin_()
            if op.scale != 1:
                both.mul_(op.scale)

        out = self._memory[op.out]
        self._calls.torch(op.out, compute, self._positions_for(op), *out.chunk(2, dim=1), out)

    def _positions_for(self, op: Rotations) -> Tensor:
        """A column, or with axes one for each frequency."""
        if not op.axes:
            return self._memory.listed("positions")[:, None]
        by_axis = self._memory.listed("rotary_positions").view(-1, AXES)
        axes = torch.tensor(op.axes, device=by_axis.device)
        chosen = self._memory.scratch("positions", op.out, len(axes), torch.int32)
        self._calls.torch(
            op.out, lambda x, y: torch.index_select(x, 1, axes, out=y), by_axis, chosen
        )
        return chosen

    def _project(self, op: Project) -> None:
        x = self._input(op)
        if op.out in self._router_logits and suits_router_kernel(op):
            self._experts.score(op, x)
            return
        result = self._result(op)
        if op.matrix.gated:
            gate_up = self._memory.scratch("gate and up", op.out, 2 * op.out.width)
            self._multiply(op, x, gate_up)
            gelu = int(op.activation == Activation.GELU)
            grid = over_rows(op.out, op.out.width)
            self._calls.launch(
                "activate", grid, gate_up=gate_up, out=result, width=op.out.width, gelu=gelu
            )
        else:
            self._multiply(op, x, result)
        self._deliver(op, result, slice(op.first_column, op.first_column + op.matrix.outputs))

    def _input(self, op: Project | Experts) -> Tensor:
        """In 16 bits, and normalised if the operation asks."""
        if op.norm is None:
            return self._narrow(op.x)
        if self._normed is None or not self._normed.is_of(op.x, op.norm):
            self._normed = _Normed(op.x, op.norm, self._add_and_normalise(op.x, op.norm))
        return self._normed.tensor

    def _result(self, op: Project | Experts) -> Tensor:
        """Where the products write, in 16 bits."""
        out = self._memory[op.out]
        if out.dtype == self._calls.variant.dtype and not op.accumulate:
            return out
        return self._memory.scratch("result", op.out, op.out.width)

    def _deliver(self, op: Project | Experts, result: Tensor, columns: slice) -> None:
        out = self._memory[op.out]
        if op.accumulate and out.dtype == result.dtype:  # a shared expert's term of a branch
            self._calls.torch(op.out, Tensor.add_, out, result)
        elif op.accumulate:
            self._waiting = _Addition(op.out, result)
        elif result is not out:
            self._calls.torch(op.out, Tensor.copy_, out[:, columns], result[:, columns])

    def _multiply(self, op: Project, x: Tensor, y: Tensor) -> None:
        product = self._products.of(op.matrix, x, y, op.first_column)
        self._calls.with_rows(op.out, product)

    def _narrow(self, buffer: Buffer) -> Tensor:
        x = self._memory[buffer]
        if x.dtype == self._calls.variant.dtype:
            return x
        narrow = self._memory.scratch("input", buffer, buffer.width)
        self._calls.torch(buffer, Tensor.copy_, narrow, x)
        return narrow

    def _add_and_normalise(self, x: Buffer, norm: Norm | None = None) -> Tensor:
        """Make the addition that waits, if any, and return where the norm of x is, if asked."""
        _, addend, addend_norm = self._waiting or (None, None, None)
        self._waiting = None
        out = self._memory.scratch("normed", x, x.width)
        self._calls.launch(
            "add_and_normalise",
            lambda sizes: (rows_of(x, sizes), 1),
            # Two vectors a thread where they fit: two blocks then share a multiprocessor.
            threads=min(NORM_THREADS, -(-x.width // (2 * VECTOR * WARP)) * WARP),
            residual=self._memory[x],
            addend=addend,
            addend_weight=addend_norm and addend_norm.weight,
            addend_epsilon=addend_norm.epsilon if addend_norm else 0,
            out=out if norm else None,
            weight=norm and norm.weight,
            epsilon=norm.epsilon if norm else 0,
            width=x.width,
        )
        return out
