"""A model of transformers' as a Program: it takes a step's layout and the pool, as ours do."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvplane.dataplane.models.cache_map import CacheMap
from kvplane.dataplane.models.transformers_backend import hook
from kvplane.dataplane.models.transformers_backend.hook import Call
from kvplane.dataplane.models.transformers_backend.survey import Asked
from kvplane.kernels.interface import AttentionLayers, Program
from kvplane.kernels.layout import Indices, Layout
from kvplane.kernels.operations import Attend, Buffer, Heads


def attends_for(calls: Sequence[Asked], cache_map: CacheMap) -> list[Attend]:
    @cache
    def buffers(heads: Heads) -> tuple[Buffer, Buffer]:
        return Buffer((heads.query + 2 * heads.kv) * heads.size), Buffer(heads.query * heads.size)

    attends = []
    for index, asked in enumerate(calls):
        place = cache_map.places[index]
        qkv, out = buffers(asked.heads)
        attend = Attend(
            qkv=qkv,
            rotations=None,
            heads=asked.heads,
            layer=place.layer,
            out=out,
            scale=asked.scale,
            group=place.group,
            window=place.window,
            page_column=place.column,
            sinks=None if asked.sinks is None else asked.sinks.detach().float().contiguous(),
            score_cap=asked.score_cap,
        )
        attends.append(attend)
    return attends


class TransformersProgram(Program):
    def __init__(self, model: Any, attention: AttentionLayers, vocab_size: int) -> None:
        self.model = model
        self.attention = attention
        self._vocab_size = vocab_size
        self._head = model.get_output_embeddings()

    def __call__(self, layout: Layout, cache: Tensor, drawn: Tensor | None = None) -> Tensor:
        token_ids = on_device(layout.token_ids, cache.device)
        if layout.drawn_rows:
            assert drawn is not None
            rows = (-1 - token_ids).clamp(min=0)
            # Where nothing could be drawn, the row's result is thrown away.
            token_ids = drawn[rows].clamp(min=0).where(token_ids < 0, token_ids)
        self.attention.begin(layout, cache)
        positions = on_device(layout.positions, cache.device)
        sampled = on_device(layout.sampled, cache.device)
        return self.logits(token_ids, positions, sampled, self.attend)

    def logits(
        self, token_ids: Tensor, positions: Tensor, sampled: Tensor, attention: hook.Attention
    ) -> Tensor:
        """Only the sampled tokens reach the head. The model then scales or caps their logits."""

        def keep_sampled(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][sampled]

        with self._head.register_forward_pre_hook(keep_sampled):
            logits = hook.forward(self.model, token_ids, positions, attention)
        assert len(logits) == len(sampled), "logits that did not come from the head"
        return logits[:, : self._vocab_size].float()

    def attend(self, call: Call) -> Tensor:
        parts = call.query, call.key, call.value
        size = max(part.shape[-1] for part in parts)
        qkv = torch.cat([_widened(part, size) for part in parts], dim=1)
        attended = self.attention.attend(call.index, qkv.flatten(1))
        values = attended.view(len(qkv), -1, size)[..., : call.value.shape[-1]]
        return values.to(call.query.dtype, copy=True)

    def context_bytes(self, tokens: int, context: int) -> int:
        return self.attention.context_bytes(tokens, context)


def on_device(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, torch.int64)


def _widened(heads: Tensor, size: int) -> Tensor:
    """In latent attention, values are narrower than keys."""
    return heads if heads.shape[-1] == size else functional.pad(heads, (0, size - heads.shape[-1]))
