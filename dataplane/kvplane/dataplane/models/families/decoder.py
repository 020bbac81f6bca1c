"""The plainest decoder, which each family varies.

A family is the fields of its config.json, with transformers' names and defaults, and the methods
that turn them into layers.
"""

from typing import Annotated, Any, ClassVar

import msgspec

from kvplane.common.errors import Problems
from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.models.blocks.attention import Attention, Positive, Rope, Size
from kvplane.dataplane.models.blocks.cuts import Axis
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.blocks.layer import Layer, Mixer
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.families.fields import FULL, SLIDING, Fields, require, without_nulls
from kvplane.kernels.operations import Activation

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU,
}

Count = Annotated[int, msgspec.Meta(ge=0)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=10_000)]
ExpertCount = Annotated[int, msgspec.Meta(gt=0, le=10_000)]


class Traits(msgspec.Struct, frozen=True):
    """How a family differs from the plainest outside its layers."""

    overflows_float16: bool = False
    interleaved_experts: bool = False  # In files, gate and up alternate, and stacks are transposed.
    norm_offset: float = 0.0  # added to the stored weight of a norm
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of what each block adds to the hidden state
    logit_scale: float = 1.0
    logit_cap: float = 0.0


class Decoder(msgspec.Struct, kw_only=True):
    kinds: ClassVar[tuple[str, ...]] = (FULL, SLIDING)  # of its layers
    partial_rope: ClassVar[bool] = False  # whether transformers lets it turn only part of a head
    ignores: ClassVar[tuple[str, ...]] = ()  # of the fields below, whatever they hold

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Count | None = None
    layer_types: list[str] | None = None
    sliding_window: Count | None = None
    attention_bias: bool = False
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: Positive = 10_000.0
    rope_scaling: Fields = {}
    rope_parameters: Fields = {}
    partial_rotary_factor: float = 1.0
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] = []
    dtype: str | None = None
    torch_dtype: str = "float32"

    def layers(self) -> tuple[Layer, ...]:
        count = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != count:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {count} layers")
        problems = Problems()
        for kind in dict.fromkeys(map(self.kind, range(count))):
            with problems.noted():
                require("layer type", kind, self.kinds)
        for judged in (self.activation, self.rope):
            with problems.noted():
                judged()
        problems.raise_any()
        return tuple(map(self.layer, range(count)))

    def traits(self) -> Traits:
        return Traits()

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.mixer(index), mlp=self.mlp(index))

    def kind(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.usual_kind(index)

    def usual_kind(self, index: int) -> str:
        """Where the config lists none."""
        return FULL

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.kind(index) == SLIDING else FULL_ATTENTION
        if window is None or window < 0:
            raise ValueError(f"layer {index} slides, but there is no sliding_window")
        return Attention(
            query_heads=Axis.of(self.num_attention_heads),
            kv_heads=Axis.of(self.num_key_value_heads or self.num_attention_heads),
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            rope=self.rope(),
            window=window,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def mlp(self, index: int) -> Mlp | Mixture:
        return self.mlp_of(self.intermediate_size)

    def mlp_of(self, width: int, **traits: Any) -> Mlp:
        return Mlp(inner=Axis.of(width), activation=self.activation(), **traits)

    def activation(self) -> Activation:
        require("activation", self.hidden_act, tuple(ACTIVATIONS))
        return ACTIVATIONS[self.hidden_act]

    def rope(self) -> Rope:
        """transformers 4 writes rope_theta and rope_scaling; transformers 5, rope_parameters."""
        parameters = without_nulls(self.rope_parameters)
        return self.rope_of(
            self.rope_scaling or parameters, parameters.get("rope_theta", self.rope_theta)
        )

    def rope_of(self, settings: Fields, theta: float) -> Rope:
        given = without_nulls(settings)
        longest = self.max_position_embeddings
        original = self.original_max_position_embeddings or given.get(
            "original_max_position_embeddings", longest
        )
        fields = {
            "rope_type": given.get("type", "default"),
            "rope_theta": theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "factor": longest / original,
            **given,
            "original_max_position_embeddings": original,
        }
        problems = Problems()
        with problems.noted():
            require("RoPE type", fields["rope_type"], ROPE_TYPES)
        if not self.partial_rope and fields["rope_type"] != "proportional":
            with problems.noted():
                require("partial_rotary_factor", fields["partial_rotary_factor"], (1,))
        problems.raise_any()
        return msgspec.convert(fields, Rope)
