"""Turns operations into kernel launches and torch calls.

A call allocates nothing and depends only on the step's sizes, so it can be captured.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, assert_never

import torch
from torch import Tensor

from kvplane.kernels.cuda.device import Device, start
from kvplane.kernels.cuda.launch import (
    NORM_THREADS,
    ROW_THREADS,
    VECTOR,
    WARP,
    Grid,
    Launch,
    Module,
    Variant,
)
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.plan import Sizes
from kvplane.kernels.cuda.products import Products
from kvplane.kernels.cuda.tiling import TiledMatrix
from kvplane.kernels.operations import (
    Activation,
    Add,
    AllReduce,
    Attend,
    Buffer,
    Embed,
    KeepSampled,
    Norm,
    Operation,
    Project,
    Rotations,
)

Call = Callable[[Sizes], object]

LOG2_E = 1.4426950408889634
NO_WINDOW = 2**30


class _Addition(NamedTuple):
    """out += addend, or its norm. It waits, to share a kernel with a norm of `out` that follows."""

    out: Buffer
    addend: Tensor
    norm: Norm | None = None


class Lowering:
    def __init__(
        self, device: Device, variant: Variant, memory: Memory, products: Products, cache: Tensor
    ) -> None:
        self._device = device
        self._variant = variant
        self._memory = memory
        self._products = products
        self._cache = cache
        self._calls: list[Call] = []
        self._waiting: _Addition | None = None

    def lower(self, operations: Sequence[Operation]) -> list[Call]:
        self._groups = 1 + max(op.group for op in operations if isinstance(op, Attend))
        for op in operations:
            normed = op.x if isinstance(op, Project) and op.norm is not None else None
            if self._waiting and self._waiting.out is not normed:
                self._add_and_normalise(self._waiting.out)
            self._lower(op)
        if self._waiting:
            self._add_and_normalise(self._waiting.out)
        return self._calls

    def _lower(self, op: Operation) -> None:
        match op:
            case Embed():
                self._embed(op)
            case Rotations():
                self._rotations(op)
            case Project():
                self._project(op)
            case Add(x, out, norm):
                self._waiting = _Addition(out, self._narrow(x), norm)
            case Attend():
                self._rotate_and_cache(op)
                self._attend(op)
            case KeepSampled(x, out):
                source = self._memory[x]
                sampled = self._memory.listed("sampled")
                self._torch(
                    out,
                    lambda i, y: torch.index_select(source, 0, i, out=y),
                    sampled,
                    self._memory[out],
                )
            case AllReduce(out, all_reduce):
                self._torch(out, all_reduce, self._memory[out])
            case _:
                assert_never(op)

    def _embed(self, op: Embed) -> None:
        table = op.table
        launch = partial(
            self._launch,
            grid_of=_over_rows(op.out, op.out.width),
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

    def _rotations(self, op: Rotations) -> None:
        def compute(positions: Tensor, cosines: Tensor, sines: Tensor, both: Tensor) -> None:
            torch.mul(positions, op.frequencies, out=sines)
            torch.cos(sines, out=cosines)
            sines.sin_()
            if op.scale != 1:
                both.mul_(op.scale)

        out = self._memory[op.out]
        positions = self._memory.listed("positions")
        self._torch(op.out, compute, positions[:, None], *out.chunk(2, dim=1), out)

    def _project(self, op: Project) -> None:
        x = self._narrow(op.x) if op.norm is None else self._add_and_normalise(op.x, op.norm)
        out = self._memory[op.out]
        direct = out.dtype == x.dtype
        result = out if direct else self._memory.scratch("result", op.out, op.out.width)
        if op.matrix.gated:
            gate_up = self._memory.scratch("gate and up", op.out, 2 * op.out.width)
            self._multiply(op, x, gate_up)
            gelu = int(op.activation == Activation.GELU)
            grid = _over_rows(op.out, op.out.width)
            self._launch(
                "activate", grid, gate_up=gate_up, out=result, width=op.out.width, gelu=gelu
            )
        else:
            self._multiply(op, x, result)
        if op.accumulate:
            self._waiting = _Addition(op.out, result)
        elif not direct:
            own = slice(op.first_column, op.first_column + op.matrix.outputs)
            self._torch(op.out, Tensor.copy_, out[:, own], result[:, own])

    def _multiply(self, op: Project, x: Tensor, y: Tensor) -> None:
        product = self._products.of(op.matrix, x, y, op.first_column)

        def call(sizes: Sizes) -> None:
            if rows := _rows(op.out, sizes):
                product(rows)

        self._calls.append(call)

    def _narrow(self, buffer: Buffer) -> Tensor:
        x = self._memory[buffer]
        if x.dtype == self._variant.dtype:
            return x
        narrow = self._memory.scratch("input", buffer, buffer.width)
        self._torch(buffer, Tensor.copy_, narrow, x)
        return narrow

    def _add_and_normalise(self, x: Buffer, norm: Norm | None = None) -> Tensor:
        """Make the addition that waits, if any, and return where the norm of x is, if asked."""
        _, addend, addend_norm = self._waiting or (None, None, None)
        self._waiting = None
        out = self._memory.scratch("normed", x, x.width)
        self._launch(
            "add_and_normalise",
            lambda sizes: (_rows(x, sizes), 1),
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

    def _rotate_and_cache(self, op: Attend) -> None:
        query_norm, key_norm = op.head_norms or (None, None)
        key_scale, value_scale = op.cache_scales
        assert self._cache.dtype == self._variant.cache_dtype
        assert self._variant.fp8_kv or key_scale == value_scale == 1
        self._launch(
            "rotate_and_cache",
            _over_rows(op.qkv, op.qkv.width // 2),
            qkv=self._memory[op.qkv],
            rotations=self._memory[op.rotations],
            query_weight=query_norm and query_norm.weight,
            query_epsilon=query_norm.epsilon if query_norm else 0,
            key_weight=key_norm and key_norm.weight,
            key_epsilon=key_norm.epsilon if key_norm else 0,
            positions=self._memory.listed("positions"),
            entries=self._memory.listed("entries"),
            query_heads=op.heads.query,
            key_factor=1 / key_scale,
            value_factor=1 / value_scale,
            **self._paging(op),
        )

    def _attend(self, op: Attend) -> None:
        key_scale, value_scale = op.cache_scales

        def launch(kernel: str, heads: int, work: str) -> None:
            self._launch(
                kernel,
                lambda sizes: (heads, getattr(sizes.work[op.window], work)),
                work=self._memory.listed(f"{work} {op.window}"),
                queries=self._memory[op.qkv],
                query_stride=op.qkv.width,
                out=self._memory[op.out],
                partials=self._memory.partials,
                levels=self._memory.levels,
                table_stride=self._groups,
                group=op.heads.query // op.heads.kv,
                window=min(op.window or NO_WINDOW, NO_WINDOW),
                scale=op.scale * key_scale * LOG2_E,
                value_scale=value_scale,
                **self._paging(op),
            )

        launch("prefill_attention", op.heads.kv, "prefills")
        launch("decode_attention", op.heads.kv, "decodes")
        launch("merge_pieces", op.heads.query, "merges")

    def _paging(self, op: Attend) -> dict[str, Any]:
        keys, values = self._cache[op.layer].view(torch.uint8)
        return {
            "keys": keys,
            "values": values,
            "tables": self._memory.listed("tables")[op.group :],
            "kv_heads": op.heads.kv,
            "block_size": keys.shape[2],
        }

    def _launch(
        self,
        kernel: str,
        grid_of: Callable[[Sizes], Grid],
        module: Module | None = None,
        **arguments: Any,
    ) -> None:
        device = self._device
        launch = Launch.of(module or self._variant, kernel, **arguments)
        self._calls.append(lambda sizes: start(device, launch, grid_of(sizes)))

    def _torch(self, rows_of: Buffer, function: Callable[..., object], *tensors: Tensor) -> None:
        """Call `function` with the step's rows of each tensor."""

        def call(sizes: Sizes) -> None:
            rows = _rows(rows_of, sizes)
            if rows:
                function(*[tensor[:rows] for tensor in tensors])

        self._calls.append(call)


def _rows(buffer: Buffer, sizes: Sizes) -> int:
    return sizes.samples if buffer.sampled_only else sizes.tokens


def _over_rows(buffer: Buffer, columns: int) -> Callable[[Sizes], Grid]:
    runs = -(-columns // (ROW_THREADS * VECTOR))
    return lambda sizes: (_rows(buffer, sizes), runs)
