"""Granite: Llama's layers with four multipliers. It also comes with experts, and with Mamba-2."""

import math
from dataclasses import replace
from typing import Any

from kvplane.dataplane.models.blocks.attention import Attention, Positive, Size
from kvplane.dataplane.models.blocks.cuts import Axis
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer import Mixer
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.blocks.recurrent import Mamba
from kvplane.dataplane.models.families.decoder import Count, ExpertCount, Traits
from kvplane.dataplane.models.families.fields import FULL, RECURRENT, require
from kvplane.dataplane.models.families.llama import Llama
from kvplane.kernels.operations import Routing

_OLDER_KINDS = {"attention": FULL, "mamba": RECURRENT}
_NO_STEP_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])
"""As transformers 4 and 5 write it."""


class Granite(Llama, kw_only=True):
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(
            embedding_scale=self.embedding_multiplier,
            branch_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.attention_multiplier)


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def mlp(self, index: int) -> Mlp | Mixture:
        return self.mixture(shared=None)

    def mixture(self, shared: Mlp | None) -> Mixture:
        return Mixture(
            experts=self.num_local_experts,
            expert=self.mlp_of(self.intermediate_size, name="block_sparse_moe.experts"),
            routing=Routing(chosen=self.num_experts_per_tok),
            router="block_sparse_moe.router.layer",
            shared=shared,
        )


class GraniteHybrid(GraniteMoe, kw_only=True):
    """Granite 4. Its smaller models have only the shared expert, and some have no Mamba."""

    kinds = (FULL, RECURRENT)
    ignores = ()

    layers_block_type: list[str] | None = None  # an older name of layer_types
    num_local_experts: Count = 8
    shared_intermediate_size: Size = 1024
    position_embedding_type: str = "nope"
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_expand: Positive = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: Any = None

    def __post_init__(self) -> None:
        self.layer_types = self.layer_types or self.layers_block_type

    def kind(self, index: int) -> str:
        kind = self.layer_types[index] if self.layer_types else RECURRENT
        return _OLDER_KINDS.get(kind, kind)

    def mixer(self, index: int) -> Mixer:
        if self.kind(index) == FULL:
            attention = self.attention(index)
            return (
                attention
                if self.position_embedding_type == "rope"
                else replace(attention, rope=None)
            )
        require("activation", self.hidden_act, ("silu", "swish"))
        if self.time_step_limit not in _NO_STEP_LIMIT:
            require("time_step_limit", self.time_step_limit, (None,))
        return Mamba(
            key_heads=Axis.of(self.mamba_n_groups),
            value_heads=Axis.of(self.mamba_n_heads),
            key_size=self.mamba_d_state,
            value_size=int(self.mamba_expand * self.hidden_size) // self.mamba_n_heads,
            taps=self.mamba_d_conv,
            bias=self.mamba_proj_bias,
            filter_bias=self.mamba_conv_bias,
        )

    def mlp(self, index: int) -> Mlp | Mixture:
        shared = self.mlp_of(self.shared_intermediate_size, name="shared_mlp", fused=True)
        return self.mixture(shared) if self.num_local_experts else shared
