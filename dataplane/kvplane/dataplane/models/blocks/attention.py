"""Attention over the paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, ClassVar

import msgspec

from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.models.blocks.cuts import Axis, Cut, Cuts, linear, norms, split_heads
from kvplane.kernels.operations import Activation, Attend, Buffer, Gate, Heads, Norm

if TYPE_CHECKING:
    from kvplane.dataplane.models.builder import Builder

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MINIATURE_WINDOW = 24
"""A short test goes beyond it."""


class Rope(msgspec.Struct, frozen=True):
    """The names are those of transformers."""

    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    frequency_factors: tuple[Positive, ...] = ()  # divisors, as GGUF keeps llama3's scaling


@dataclass(frozen=True, kw_only=True)
class Attention:
    output: ClassVar[str] = "self_attn.o_proj"

    query_heads: Axis
    kv_heads: Axis
    head_size: int
    rope: Rope | None
    window: int = FULL_ATTENTION
    scale: float | None = None  # in place of 1 / sqrt(head size)
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # of queries and keys
    value_norm: bool = False  # which has no weight
    keys_as_values: bool = False  # The values have no matrix of their own.
    borrows: bool = False  # the KV of the last layer that has its own, with the same window
    sinks: bool = False
    gated: bool = False  # After each query head, q_proj has a gate for that head's output.
    workers: int = 1  # that divide its heads

    def __post_init__(self) -> None:
        query = self.query_heads.whole
        kv = self.kv_heads.whole
        if query % kv or self.head_size % 2 or not self.head_size:
            raise ValueError(
                f"it has {query} query heads and {kv} KV heads of size {self.head_size}, but the "
                "KV heads must divide the query heads and the size must be even"
            )

    @property
    def heads(self) -> Heads:
        return Heads(len(self.query_heads), len(self.kv_heads), self.head_size)

    @property
    def widest_kv(self) -> int:
        """The columns of a token's keys, on the worker that has most. All workers agree on it."""
        return -(-self.kv_heads.whole // self.workers) * self.head_size

    @property
    def most_workers(self) -> int:
        return self.query_heads.whole

    @property
    def floats_per_token(self) -> int:
        heads = self.heads
        return ((2 + self.gated) * heads.query + 2 * heads.kv + 2) * heads.size

    def split(self, workers: int) -> list[Attention]:
        parts = split_heads(self.query_heads, self.kv_heads, workers)
        return [replace(self, query_heads=q, kv_heads=kv, workers=workers) for q, kv in parts]

    def miniature(self) -> Attention:
        return replace(self, window=min(self.window, MINIATURE_WINDOW))

    def tensors(self, hidden: int) -> Cuts:
        size = self.head_size
        queries = self.query_heads * size
        cuts = linear("self_attn.q_proj", queries * (1 + self.gated), hidden, bias=self.qkv_bias)
        for name in self._kv_matrices:
            cuts |= linear(name, self.kv_heads * size, hidden, bias=self.qkv_bias)
        cuts |= linear(self.output, hidden, queries, bias=self.output_bias)
        if self.head_norms:
            cuts |= norms(size, *self._head_norms)
        if self.sinks:
            cuts["self_attn.sinks"] = Cut.of(self.query_heads)
        return cuts

    def mix(self, model: Builder, norm: Norm) -> Buffer:
        """The input of the matrix `output`."""
        heads = self.heads
        queries = [model.linear("self_attn.q_proj")]
        if self.gated:
            halves = queries[0].split([heads.size] * 2 * heads.query)
            queries = halves[::2]
            gate = model.project("gate", halves[1::2], norm)
        keys_and_values = [model.linear(name) for name in self._kv_matrices]
        qkv = model.project("qkv", [*queries, *keys_and_values], norm)
        head_norms = None
        if self.head_norms:
            head_norms = model.norm(self._head_norms[0]), model.norm(self._head_norms[1])
        place = model.kv_place
        vision = model.config.vision
        out = model.buffer("mixed", heads.query * heads.size)
        model.emit(
            Attend(
                qkv=qkv,
                rotations=model.rotations(self.rope, heads.size) if self.rope else None,
                heads=heads,
                layer=place.layer,
                out=out,
                scale=self.scale or heads.size**-0.5,
                group=place.group,
                window=place.window,
                page_column=place.column,
                head_norms=head_norms,
                value_norm=model.plain_norm(heads.size) if self.value_norm else None,
                cache_scales=model.config.cache_scales(place.owner),
                sinks=model.tensor("self_attn.sinks") if self.sinks else None,
                borrows=self.borrows,
                bidirectional=vision is not None and vision.is_bidirectional(self.window),
            )
        )
        if self.gated:
            model.emit(Gate(gate, out, Activation.SIGMOID))
        return out

    @property
    def _kv_matrices(self) -> tuple[str, ...]:
        if self.borrows:
            return ()
        return "self_attn.k_proj", "self_attn.k_proj" if self.keys_as_values else "self_attn.v_proj"

    @property
    def _head_norms(self) -> tuple[str, str]:
        """A layer that borrows has no keys to normalise, so either norm will do for them."""
        return "self_attn.q_norm", "self_attn.q_norm" if self.borrows else "self_attn.k_norm"
