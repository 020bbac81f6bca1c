"""Qwen2 and 2.5 add a bias to queries, keys and values. Qwen3 normalises each head instead."""

from dataclasses import replace

from kvplane.dataplane.models.blocks.attention import Attention, Size
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.families.decoder import Decoder, ExpertCount
from kvplane.dataplane.models.families.fields import FULL, SLIDING
from kvplane.kernels.operations import Routing


class _Qwen(Decoder, kw_only=True):
    """Configs name a window even when they do not use it."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    sliding_window: int | None = 4096
    use_sliding_window: bool | int = False
    max_window_layers: int = 28

    def usual_kind(self, index: int) -> str:
        slides = self.use_sliding_window and self.sliding_window is not None
        return SLIDING if slides and index >= self.max_window_layers else FULL


class Qwen2(_Qwen):
    ignores = ("attention_bias",)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=True)


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), head_norms=True)


class Qwen3Moe(Qwen3, kw_only=True):
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    intermediate_size: Size = 6144
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # the same, as transformers 5 writes it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def kind(self, index: int) -> str:
        return SLIDING if self.use_sliding_window and self.sliding_window else FULL

    def mlp(self, index: int) -> Mlp | Mixture:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().mlp(index)
        return Mixture(
            experts=self.num_local_experts or self.num_experts,
            expert=self.mlp_of(self.moe_intermediate_size, name="mlp.experts"),
            routing=Routing(chosen=self.num_experts_per_tok, renormalise=self.norm_topk_prob),
        )
