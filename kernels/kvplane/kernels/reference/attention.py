"""Paged attention, one request at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.layout import Layout, first_seen
from kvplane.kernels.operations import Attend
from kvplane.kernels.reference.arithmetic import normalise

QUERIES_AT_ONCE = 256
"""Bounds the attention scores that exist at one time, whatever the chunk."""


@dataclass(frozen=True)
class _Queries:
    """Some consecutive tokens of one row, and the positions and slots of all that they see."""

    tokens: slice
    seen: Tensor
    blocks: Tensor
    offsets: Tensor


class PagedAttention:
    """Of one step. It writes `cache` and reads `attended`, which is usually the same."""

    def __init__(self, layout: Layout, cache: Tensor, attended: Tensor) -> None:
        self._layout = layout
        self._cache = cache
        self._attended = attended
        self._block_size = cache.shape[-2]
        self._positions = torch.from_numpy(layout.positions).to(cache.device, torch.int64)
        self._last_seen = torch.from_numpy(layout.last_seen).to(cache.device, torch.int64)
        self._entries = torch.from_numpy(layout.entries).to(cache.device, torch.int64)
        self._tables = torch.from_numpy(layout.block_tables).to(cache.device, torch.int64)
        self._offsets = self._positions % self._block_size
        self._queries: dict[int, list[_Queries]] = {}

    def attend(self, operation: Attend, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        heads = operation.heads
        query_norm, key_norm = operation.head_norms or (None, None)
        qkv = torch.unflatten(qkv, -1, (-1, heads.size))
        q, k, v = qkv.tensor_split((heads.query, heads.query + heads.kv), dim=1)
        q = _rotate(normalise(q, query_norm), rotations)
        key_scale, value_scale = operation.cache_scales
        if not operation.borrows:
            k = _rotate(normalise(k, key_norm), rotations)
            v = normalise(v, operation.value_norm)
            keys, values = operation.pages(self._cache)
            blocks = self._tables[self._entries + operation.group]
            keys[blocks, :, self._offsets] = _narrow(k / key_scale, keys.dtype)
            values[blocks, :, self._offsets] = _narrow(v / value_scale, values.dtype)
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
                high = int(layout.last_seen[stop - 1]) + 1
                seen = slice(low - earliest, high - earliest)
                yield _Queries(slice(start, stop), *(column[seen] for column in slots))

    def _attend_some(self, operation: Attend, q: Tensor, queries: _Queries) -> Tensor:
        keys, values = (
            pages[queries.blocks, :, queries.offsets].transpose(0, 1)[None].float()
            for pages in operation.pages(self._attended)
        )
        positions = self._positions[queries.tokens, None]
        last_seen = self._last_seen[queries.tokens, None] if operation.bidirectional else positions
        mask = queries.seen <= last_seen
        if operation.window:
            mask &= queries.seen > positions - operation.window
        scale = operation.scale * operation.cache_scales[0]
        q = q[queries.tokens].transpose(0, 1)[None]
        if cap := operation.score_cap:  # as a bias that takes the place of the scores
            shared = keys.repeat_interleave(operation.heads.query // operation.heads.kv, dim=1)
            mask = torch.where(mask, cap * (q @ shared.mT * scale / cap).tanh(), -torch.inf)
            q = torch.zeros_like(q)
        if operation.sinks is not None:  # as one more key and value of zeros, with a bias
            keys = functional.pad(keys, (0, 0, 0, 1))
            values = functional.pad(values, (0, 0, 0, 1))
            biases = mask if cap else torch.where(mask, 0.0, -torch.inf)
            sinks = operation.sinks[:, None, None].expand(*q.shape[:3], 1)
            mask = torch.cat((biases.expand(*q.shape[:3], -1), sinks), dim=-1)
        attended = functional.scaled_dot_product_attention(
            q, keys, values, attn_mask=mask, scale=scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e4m3fn:  # which has no infinity, and would overflow to NaN
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _rotate(heads: Tensor, rotations: Tensor | None) -> Tensor:
    if rotations is None:
        return heads
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split((cos.shape[-1], 2 * cos.shape[-1]), dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1)
