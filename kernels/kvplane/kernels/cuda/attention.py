"""Turns `Attend` into kernel launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvplane.kernels.cuda.calls import Calls, over_rows
from kvplane.kernels.cuda.memory import Memory
from kvplane.kernels.operations import Attend, Operation

LOG2_E = 1.4426950408889634
NO_WINDOW = 2**30


class AttentionLowering:
    def __init__(
        self, calls: Calls, memory: Memory, cache: Tensor, operations: Sequence[Operation]
    ) -> None:
        self._calls = calls
        self._memory = memory
        self._cache = cache
        self._groups = 1 + max((op.group for op in operations if isinstance(op, Attend)), default=0)

    def lower(self, op: Attend) -> None:
        self._rotate_and_cache(op)
        self._attend(op)

    def _rotate_and_cache(self, op: Attend) -> None:
        query_norm, key_norm = op.head_norms or (None, None)
        key_scale, value_scale = op.cache_scales
        assert self._cache.dtype == self._calls.variant.cache_dtype
        assert self._calls.variant.fp8_kv or key_scale == value_scale == 1
        self._calls.launch(
            "rotate_and_cache",
            over_rows(op.qkv, op.qkv.width // 2),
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
            self._calls.launch(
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
