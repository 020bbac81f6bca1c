"""GLM-4.5 and its like: dense layers first, then experts chosen by sigmoids, and a shared one."""

from dataclasses import replace

from kvplane.dataplane.models.blocks.attention import Attention, Positive, Size
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.families.decoder import Count, Decoder, ExpertCount
from kvplane.dataplane.models.families.fields import FULL
from kvplane.kernels.operations import Routing


class Glm4Moe(Decoder, kw_only=True):
    kinds = (FULL,)
    partial_rope = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: ExpertCount = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), output_bias=False, head_norms=self.use_qk_norm)

    def mlp(self, index: int) -> Mlp | Mixture:
        if index < self.first_k_dense_replace:
            return super().mlp(index)
        shared = self.n_shared_experts * self.moe_intermediate_size
        return Mixture(
            experts=self.n_routed_experts,
            expert=self.mlp_of(self.moe_intermediate_size, name="mlp.experts"),
            routing=Routing(
                chosen=self.num_experts_per_tok,
                sigmoid=True,
                renormalise=self.norm_topk_prob,
                groups=self.n_group,
                chosen_groups=self.topk_group,
            ),
            choice_bias=True,
            scale=self.routed_scaling_factor,
            shared=self.mlp_of(shared, name="mlp.shared_experts") if shared else None,
        )
