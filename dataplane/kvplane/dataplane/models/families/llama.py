"""Llama 2 and 3, SmolLM, TinyLlama and others of the same layout."""

from dataclasses import replace
from typing import ClassVar

from kvplane.dataplane.models.blocks.attention import Attention, Positive, Size
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer import Layer
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.families.decoder import Decoder
from kvplane.dataplane.models.families.fields import FULL, SLIDING, require


class Llama(Decoder, kw_only=True):
    ignores: ClassVar[tuple[str, ...]] = ("layer_types", "sliding_window")

    mlp_bias: bool = False

    def mlp(self, index: int) -> Mlp | Mixture:
        return self.mlp_of(self.intermediate_size, bias=self.mlp_bias)


class SmolVlm(Llama, kw_only=True):
    """The text model of SmolVLM and Idefics3."""

    model_type: str = "llama"

    def layers(self) -> tuple[Layer, ...]:
        require("text model", self.model_type, ("llama",))
        return super().layers()


class SmolLM3(Llama, kw_only=True):
    """Every fourth layer has no RoPE."""

    ignores = ()

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    rope_theta: Positive = 2_000_000.0
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer with RoPE
    no_rope_layer_interval: Size = 4

    def usual_kind(self, index: int) -> str:
        slides = self.use_sliding_window and self.sliding_window and not self._rotates(index)
        return SLIDING if slides else FULL

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self._rotates(index) else replace(attention, rope=None)

    def _rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval > 0
        if index >= len(self.no_rope_layers):
            raise ValueError(f"no_rope_layers has no entry for layer {index}")
        return bool(self.no_rope_layers[index])
