"""gpt-oss: attention with sinks, a short window in every other layer, and clamped experts."""

from dataclasses import replace

from kvplane.dataplane.models.blocks.attention import Attention, Positive, Rope, Size
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.families.decoder import Count, Decoder, ExpertCount, Traits
from kvplane.dataplane.models.families.fields import FULL, SLIDING, require
from kvplane.kernels.operations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation, Routing

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Decoder, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    sliding_window: Count | None = 128
    attention_bias: bool = True
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 150_000.0
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = CLAMPED_SLOPE
    swiglu_limit: float = CLAMPED_LIMIT
    torch_dtype: str = "bfloat16"  # which its published configs leave out

    def traits(self) -> Traits:
        return Traits(overflows_float16=True, interleaved_experts=True)

    def usual_kind(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sinks=True)

    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters
        return super().rope() if given else self.rope_of(_YARN, self.rope_theta)

    def activation(self) -> Activation:
        require("swiglu_alpha", self.swiglu_alpha, (CLAMPED_SLOPE,))
        require("swiglu_limit", self.swiglu_limit, (CLAMPED_LIMIT,))
        return Activation.CLAMPED

    def mlp(self, index: int) -> Mixture:
        return Mixture(
            experts=self.num_local_experts,
            expert=self.mlp_of(self.intermediate_size, name="mlp.experts", bias=True),
            routing=Routing(chosen=self.num_experts_per_tok),
            router="mlp.router",
            router_bias=True,
        )
