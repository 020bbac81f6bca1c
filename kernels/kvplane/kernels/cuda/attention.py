"""Attention's module of kernels, and how `Attend` becomes their launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, starmap
from typing import Any

import torch
from torch import Tensor

from kvplane.kernels.cuda.calls import Calls, over_rows
from kvplane.kernels.cuda.device import Device, blocks_at_once
from kvplane.kernels.cuda.launch import (
    BYTES,
    DTYPES,
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    ROW_THREADS,
    VECTOR,
    WARP,
    Module,
    Struct,
)
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.cuda.plan import FRAGMENT, Shape
from kvplane.kernels.interface import KernelError
from kvplane.kernels.operations import Attend, Heads, Norm, Operation

HEAD_SIZES = (64, 128, 256, 512)

CELL = 64
"""Kernels count places in the cache in units of so many numbers. Every head size is a multiple."""

WIDEST_SLICE = 256
"""The most columns of a head for whose sums a warp has registers."""

LOG2_E = 1.4426950408889634
NO_WINDOW = 2**30

_ATTENTION = Struct(
    "Attention",
    {
        HALVES: "queries out",
        BYTES: "keys values",
        FLOATS: "partials levels sinks",
        INTS: "work tables last_seen",
        INT: "query_stride table_stride kv_heads group block_size page_cells window",
        FLOAT: "scale value_scale",
    },
)
ATTENTION_KERNELS = {
    "decode_attention": _ATTENTION,
    "merge_pieces": _ATTENTION,
    "prefill_attention": _ATTENTION,
    "rotate_and_cache": Struct(
        "Rotating",
        {
            HALVES: "qkv",
            BYTES: "keys values",
            FLOATS: "rotations query_weight key_weight value_weight",
            INTS: "positions entries tables",
            INT: "query_heads kv_heads frequencies block_size page_cells",
            FLOAT: "query_epsilon key_epsilon value_epsilon key_factor value_factor",
        },
    ),
}


@dataclass(frozen=True)
class AttentionVariant(Module):
    """A model needs one for each kind of its layers."""

    files = ("tiles.cuh", "decode.cu", "prefill.cu", "rotate.cu")
    head_size: int
    fp8_kv: bool = False
    extras: bool = False  # sinks, a norm of values, bidirectional spans, and partial RoPE or none

    @classmethod
    def of(cls, op: Attend, dtype: torch.dtype, fp8_kv: bool) -> "AttentionVariant":
        rotates_all = op.rotations is not None and op.rotations.width == op.heads.size
        extras = op.sinks is not None or op.value_norm is not None or not rotates_all
        return cls(dtype, op.heads.size, fp8_kv, extras or op.bidirectional)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}-{self.head_size}{'-fp8' * self.fp8_kv}{'-extras' * self.extras}"

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_kv else self.dtype

    @cached_property
    def constants(self) -> dict[str, int]:
        """Tiles that leave the sums in registers, and fit the 99 KB of the smallest GPUs."""
        slices = max(1, self.head_size // WIDEST_SLICE)
        rows = {64: 128, 128: 128, 256: 64, 512: 32}[self.head_size]
        keys = rows // 2
        warps = 2
        stages = {64: 4, 128: 3, 256: 2, 512: 2}[self.head_size]
        row_bytes = 2 * self.head_size
        return {
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "HEAD_SIZE": self.head_size,
            "SLICES": slices,
            "FP8_KV": int(self.fp8_kv),
            "EXTRAS": int(self.extras),
            "CELL": CELL,
            "DECODE_WARPS": warps,
            "DECODE_STAGES": stages,
            "DECODE_SHARED": FRAGMENT * (1 + 2 * (warps // slices) * stages) * row_bytes,
            "PREFILL_WARPS": 4,
            "PREFILL_ROWS": rows,
            "PREFILL_KEYS": keys,
            "PREFILL_SHARED": (rows + 4 * keys) * row_bytes,
            "ROW_THREADS": ROW_THREADS,
        }

    @property
    def kernels(self) -> Mapping[str, Struct]:
        return ATTENTION_KERNELS

    def threads(self, kernel: str) -> int:
        return {
            "decode_attention": self.constants["DECODE_WARPS"] * WARP,
            "merge_pieces": self.head_size // 2,
            "prefill_attention": self.constants["PREFILL_WARPS"] * WARP,
            "rotate_and_cache": ROW_THREADS,
        }[kernel]

    def shared_bytes(self, kernel: str) -> int:
        return {
            "decode_attention": self.constants["DECODE_SHARED"],
            "prefill_attention": self.constants["PREFILL_SHARED"],
        }.get(kernel, 0)


ATTENTION_VARIANTS = tuple(
    starmap(AttentionVariant, product(DTYPES, HEAD_SIZES, (False, True), (False, True)))
)


def check_heads(heads: Heads) -> None:
    """Raise KernelError if there are no kernels for them."""
    if heads.size not in HEAD_SIZES:
        sizes = ", ".join(map(str, HEAD_SIZES))
        raise KernelError(f"they take heads of size {sizes}, and the model's are of {heads.size}")
    if heads.query > FRAGMENT * heads.kv:
        raise KernelError(
            f"they take up to {FRAGMENT} query heads for each KV head, and the model has "
            f"{heads.query // heads.kv}"
        )


def check_attend(op: Attend) -> None:
    check_heads(op.heads)
    if op.score_cap:
        raise KernelError("they do not cap attention's scores")
    if op.rotations and op.rotations.width % (2 * VECTOR):
        raise KernelError(
            f"they rotate a multiple of {2 * VECTOR} columns of a head, and the model rotates "
            f"{op.rotations.width}"
        )


def attention_shapes(
    device: Device, dtype: torch.dtype, operations: Sequence[Operation]
) -> tuple[Shape, ...]:
    """Layers with the same heads and mask share one, and so a step's work lists."""

    def shape_of(heads: Heads, window: int, bidirectional: bool) -> Shape:
        variant = AttentionVariant(dtype, heads.size)

        def wave(kernel: str, most_blocks: int = 32) -> int:
            blocks = blocks_at_once(device, variant.shared_bytes(kernel), most_blocks)
            return max(1, blocks // heads.kv)

        return Shape(
            heads=heads,
            window=window,
            prefill_rows=variant.constants["PREFILL_ROWS"],
            prefill_keys=variant.constants["PREFILL_KEYS"],
            decode_wave=wave("decode_attention"),
            prefill_wave=wave("prefill_attention", most_blocks=2),  # for its registers
            bidirectional=bidirectional,
        )

    kinds = dict.fromkeys(_kind_of(op) for op in operations if isinstance(op, Attend))
    return tuple(starmap(shape_of, kinds))


def _kind_of(layers: Attend | Shape) -> tuple[Heads, int, bool]:
    return layers.heads, layers.window, layers.bidirectional


class AttentionLowering:
    def __init__(
        self, calls: Calls, memory: Memory, cache: Tensor, operations: Sequence[Operation]
    ) -> None:
        self._calls = calls
        self._memory = memory
        self._cache = cache
        self._groups = 1 + max((op.group for op in operations if isinstance(op, Attend)), default=0)

    def lower(self, op: Attend) -> None:
        fp8_kv = self._cache.dtype == torch.float8_e4m3fn
        variant = AttentionVariant.of(op, self._calls.variant.dtype, fp8_kv)
        assert self._cache.dtype == variant.cache_dtype
        assert fp8_kv or op.cache_scales == (1, 1)
        self._rotate_and_cache(op, variant)
        self._attend(op, variant)

    def _rotate_and_cache(self, op: Attend, variant: AttentionVariant) -> None:
        query_norm, key_norm = op.head_norms or (None, None)
        key_scale, value_scale = op.cache_scales
        self._calls.launch(
            "rotate_and_cache",
            over_rows(op.qkv, op.qkv.width // 2),
            variant,
            qkv=self._memory[op.qkv],
            rotations=op.rotations and self._memory[op.rotations],
            frequencies=op.rotations.width // 2 if op.rotations else 0,
            positions=self._memory.listed("positions"),
            entries=self._memory.listed("entries"),
            query_heads=op.heads.query,
            kv_heads=0 if op.borrows else op.heads.kv,
            key_factor=1 / key_scale,
            value_factor=1 / value_scale,
            **_norming("query", query_norm),
            **_norming("key", key_norm),
            **_norming("value", op.value_norm),
            **self._paging(op),
        )

    def _attend(self, op: Attend, variant: AttentionVariant) -> None:
        key_scale, value_scale = op.cache_scales
        kind = list(map(_kind_of, self._memory.planner.shapes)).index(_kind_of(op))

        def launch(kernel: str, heads: int, work: str) -> None:
            self._calls.launch(
                kernel,
                lambda sizes: (heads, getattr(sizes.work[kind], work)),
                variant,
                work=self._memory.listed(f"{work} {kind}"),
                queries=self._memory[op.qkv],
                query_stride=op.qkv.width,
                out=self._memory[op.out],
                partials=self._memory.partials,
                levels=self._memory.levels,
                sinks=op.sinks,
                last_seen=self._memory.listed("last_seen" if op.bidirectional else "positions"),
                table_stride=self._groups,
                kv_heads=op.heads.kv,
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
        blocks, _, block_size, _ = self._cache.shape[2:]
        page = self._cache.shape[3:].numel()
        first = op.page_column * block_size
        assert first + op.heads.kv * block_size * op.heads.size <= page, "a layer outside its page"
        assert page % CELL == 0
        assert blocks * page // CELL < 2**32, "more cells than the kernels count"
        keys, values = self._cache[op.layer].flatten(1)[:, first:].view(torch.uint8)
        return {
            "keys": keys,
            "values": values,
            "tables": self._memory.listed("tables")[op.group :],
            "block_size": block_size,
            "page_cells": page // CELL,
        }


def _norming(kind: str, norm: Norm | None) -> dict[str, Any]:
    return {f"{kind}_weight": norm and norm.weight, f"{kind}_epsilon": norm.epsilon if norm else 0}
