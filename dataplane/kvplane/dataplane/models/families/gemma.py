"""Gemma 3 and 4: most layers slide, with a RoPE of their own, and each block's output is normed."""

from dataclasses import replace
from typing import Annotated

import msgspec

from kvplane.dataplane.models.blocks.attention import Attention, Positive, Rope, Size
from kvplane.dataplane.models.blocks.cuts import Axis
from kvplane.dataplane.models.blocks.experts import Mixture, NormedMixture
from kvplane.dataplane.models.blocks.layer import Layer
from kvplane.dataplane.models.blocks.layer_inputs import LayerInput
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.families.decoder import (
    ACTIVATIONS,
    Count,
    Decoder,
    ExpertCount,
    LayerCount,
    Traits,
)
from kvplane.dataplane.models.families.fields import (
    FULL,
    SLIDING,
    Fields,
    UnsupportedError,
    require,
)
from kvplane.kernels.operations import Activation, Routing

_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class _Gemma(Decoder, kw_only=True):
    """The larger models' configs leave out all that has these values."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    sliding_window_pattern: Size = 6
    hidden_activation: str = "gelu_pytorch_tanh"
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] = 1

    def traits(self) -> Traits:
        return Traits(
            overflows_float16=True,
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping,
        )

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), output_norms=True)

    def usual_kind(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def attention(self, index: int) -> Attention:
        attention = replace(super().attention(index), head_norms=True)
        if self.kind(index) == FULL:
            return attention
        local = self.rope_parameters.get(SLIDING) or {}
        return replace(attention, rope=self.rope_of(local, self.rope_local_base_freq))

    def activation(self) -> Activation:
        require("activation", self.hidden_activation, tuple(ACTIVATIONS))
        return ACTIVATIONS[self.hidden_activation]


class Gemma3(_Gemma, kw_only=True):
    vocab_size: Size = 262_208
    num_hidden_layers: LayerCount = 26
    sliding_window: Count | None = 4096
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: float = 0.0
    use_bidirectional_attention: bool | int = False

    def traits(self) -> Traits:
        return msgspec.structs.replace(super().traits(), norm_offset=1.0)

    def attention(self, index: int) -> Attention:
        for name in ("attn_logit_softcapping", "use_bidirectional_attention"):
            if getattr(self, name):
                raise UnsupportedError(
                    f"Gemma 3 with {name} is not supported. Choose a model without it."
                )
        return replace(super().attention(index), scale=self.query_pre_attn_scalar**-0.5)

    def rope(self) -> Rope:
        parameters = self.rope_parameters.get(FULL) or {}
        return self.rope_of(
            self.rope_scaling or parameters, parameters.get("rope_theta", self.rope_theta)
        )


class _LayerHeads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4(_Gemma, kw_only=True):
    """Full layers have larger heads. The small models have layer inputs, and reuse earlier KV."""

    vocab_size: Size = 262_144
    num_hidden_layers: LayerCount = 30
    sliding_window: Count | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _LayerHeads] | None = None  # in place of those two, by layer
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    use_bidirectional_attention: str = "vision"  # which leaves text causal
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262_144
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def layer(self, index: int) -> Layer:
        layer = replace(super().layer(index), scaled=True)
        if not self.hidden_size_per_layer_input:
            return layer
        require("vocab_size_per_layer_input", self.vocab_size_per_layer_input, (self.vocab_size,))
        return replace(
            layer, own_input=LayerInput(self.hidden_size_per_layer_input, self.activation())
        )

    def kind(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().kind(index)

    def attention(self, index: int) -> Attention:
        require("use_bidirectional_attention", self.use_bidirectional_attention, ("vision",))
        attention = super().attention(index)
        heads = self._own_heads(index)
        return replace(
            attention,
            kv_heads=Axis.of(heads.num_key_value_heads or attention.kv_heads.whole),
            head_size=heads.head_dim or attention.head_size,
            scale=1.0,
            value_norm=True,
            keys_as_values=self.attention_k_eq_v and self.kind(index) == FULL,
            borrows=self._borrows(index),
        )

    def rope(self) -> Rope:
        given: Fields = self.rope_parameters.get(FULL) or _PROPORTIONAL
        return self.rope_of(given, self.rope_theta)

    def mlp(self, index: int) -> Mlp | Mixture:
        wide = self.use_double_wide_mlp and self._borrows(index)
        mlp = self.mlp_of(self.intermediate_size * (2 if wide else 1))
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return NormedMixture(
            experts=self.num_experts,
            expert=self.mlp_of(self.moe_intermediate_size, name="experts"),
            routing=Routing(chosen=self.top_k_experts),
            shared=mlp,
        )

    def _borrows(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def _own_heads(self, index: int) -> _LayerHeads:
        if self.per_layer_config is not None:
            by_layer = {int(layer): heads for layer, heads in self.per_layer_config.items()}
            return by_layer.get(index, _LayerHeads())
        if self.kind(index) == SLIDING:
            return _LayerHeads()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerHeads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)


class Gemma4Unified(Gemma4, kw_only=True):
    """Gemma 4 12B. Its text model is that of the other dense sizes, with other defaults."""

    max_position_embeddings: Size = 262_144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Count = 0
