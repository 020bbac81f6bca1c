"""Qwen3.5 and its successors: three layers of gated delta net to one of gated attention.

Its RoPE has three axes, which are all the same for text. `vision/config.py` has them.
"""

from dataclasses import replace

from kvplane.dataplane.models.blocks.attention import Size
from kvplane.dataplane.models.blocks.cuts import Axis
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer import Mixer
from kvplane.dataplane.models.blocks.recurrent import DeltaNet
from kvplane.dataplane.models.families.decoder import Decoder, ExpertCount, Traits
from kvplane.dataplane.models.families.fields import FULL, RECURRENT, require
from kvplane.kernels.operations import Routing


class Qwen35(Decoder, kw_only=True):
    kinds = (FULL, RECURRENT)
    partial_rope = True

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: float = 0.25
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def traits(self) -> Traits:
        return Traits(norm_offset=1.0)

    def usual_kind(self, index: int) -> str:
        return RECURRENT if (index + 1) % self.full_attention_interval else FULL

    def mixer(self, index: int) -> Mixer:
        if self.kind(index) == FULL:
            return replace(self.attention(index), head_norms=True, gated=True)
        require("activation", self.hidden_act, ("silu", "swish"))
        return DeltaNet(
            key_heads=Axis.of(self.linear_num_key_heads),
            value_heads=Axis.of(self.linear_num_value_heads),
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )


class Qwen35Moe(Qwen35, kw_only=True):
    num_key_value_heads: Size | None = 2
    intermediate_size: Size = 1  # It has no such MLP.
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8

    def mlp(self, index: int) -> Mixture:
        return Mixture(
            experts=self.num_experts,
            expert=self.mlp_of(self.moe_intermediate_size, name="mlp.experts"),
            routing=Routing(chosen=self.num_experts_per_tok),
            shared=self.mlp_of(self.shared_expert_intermediate_size, name="mlp.shared_expert"),
            shared_gate="mlp.shared_expert_gate",
        )
