"""From a GGUF file's metadata to the config.json of the model that llama.cpp would run."""

from collections.abc import Callable, Collection
from typing import Annotated, NamedTuple

import msgspec
from gguf import MODEL_ARCH
from msgspec import field

from kvplane.common.errors import UserError
from kvplane.dataplane.models.blocks.attention import Positive, Size
from kvplane.dataplane.models.families import FAMILIES
from kvplane.dataplane.models.families.fields import FULL, SLIDING, Fields, without_nulls
from kvplane.dataplane.models.gguf.header import Header

_GEMMA_27B_LAYERS = 62


class _Keys(msgspec.Struct, kw_only=True):
    """Those that start with the architecture's name."""

    layers: Annotated[int, msgspec.Meta(gt=0, le=10_000)] = field(name="block_count")
    context_length: Size
    hidden_size: Size = field(name="embedding_length")
    inner_size: Size = field(name="feed_forward_length")
    heads: Size = field(name="attention.head_count")
    kv_heads: Size | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    epsilon: float = field(name="attention.layer_norm_rms_epsilon")
    causal: bool = field(name="attention.causal", default=True)
    window: int = field(name="attention.sliding_window", default=0)
    window_pattern: Size | list[int | bool] = field(
        name="attention.sliding_window_pattern", default=6
    )
    softcapping: float = field(name="final_logit_softcapping", default=0.0)
    rotated: Size | None = field(name="rope.dimension_count", default=None)
    theta: Positive = field(name="rope.freq_base", default=10_000.0)
    sliding_theta: Positive = field(name="rope.freq_base_swa", default=10_000.0)
    old_factor: float = field(name="rope.scale_linear", default=0.0)

    @property
    def head_size(self) -> int:
        return self.key_length or max(1, self.hidden_size // self.heads)


class _Scaling(msgspec.Struct):
    type: str = "linear"
    factor: float = 0.0
    attn_factor: float = 1.0
    original_context_length: Size | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    yarn_truncate: bool | None = None


def _no_more(keys: _Keys) -> Fields:
    return {}


def _gemma3(keys: _Keys) -> Fields:
    """The file does not hold the queries' scale, so llama.cpp knows the 27B by its depth."""
    pattern = keys.window_pattern if keys.window else 1
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(keys.layers)]
    is_27b = keys.layers == _GEMMA_27B_LAYERS
    return {
        "query_pre_attn_scalar": keys.hidden_size // keys.heads if is_27b else keys.head_size,
        "layer_types": [SLIDING if slides else FULL for slides in pattern],
        "sliding_window": keys.window or None,
        "rope_local_base_freq": keys.sliding_theta,
        "final_logit_softcapping": keys.softcapping or None,
    }


class Architecture(NamedTuple):
    model_type: str
    in_library: MODEL_ARCH
    own_fields: Callable[[_Keys], Fields] = _no_more
    interleaves: bool = False  # the rows of q and k, since llama.cpp rotates neighbours
    added_to_norms: float = 0.0


ARCHITECTURES = {
    "llama": Architecture("llama", MODEL_ARCH.LLAMA, interleaves=True),
    "qwen2": Architecture("qwen2", MODEL_ARCH.QWEN2),
    "qwen3": Architecture("qwen3", MODEL_ARCH.QWEN3),
    "gemma3": Architecture("gemma3_text", MODEL_ARCH.GEMMA3, _gemma3, added_to_norms=1.0),
}
"""By `general.architecture`. Mistral's files say llama."""


class _General(msgspec.Struct):
    architecture: str
    type: str = "model"


def architecture_of(header: Header) -> str:
    general = header.section("general.", _General)
    name = general.architecture
    if general.type != "model" or name == "clip":
        kind = "an image projector" if name == "clip" else f"of the type {general.type}"
        raise UserError(f"{header.name} is {kind}, not a model. Name the model's own file.")
    if name not in ARCHITECTURES:
        raise UserError(
            f"The architecture {name} of {header.name} is not supported. "
            f"Choose a GGUF file of one of these: {', '.join(ARCHITECTURES)}."
        )
    if experts := header.metadata.get(f"{name}.expert_count"):
        raise UserError(
            f"{header.name} is a mixture of {experts} experts, which is not supported. "
            "Choose a dense model."
        )
    return name


def config_fields(header: Header, tensors: Collection[str], rope_factors: list[float]) -> Fields:
    """Metadata does not tell of biases or a head, so this needs the tensors' names in the file."""
    name = architecture_of(header)
    architecture = ARCHITECTURES[name]
    keys = header.section(f"{name}.", _Keys)
    if not keys.causal:
        raise UserError(
            f"{header.name} has bidirectional attention, which is not supported. "
            "Choose a model that generates text."
        )
    biased = [tensor for tensor in tensors if tensor.endswith(".bias")]
    stated = header.section(f"{name}.rope.scaling.", _Scaling)
    if stated.attn_factor != 1:
        raise UserError(
            f"{header.name} has a rope.scaling.attn_factor of {stated.attn_factor}, and only 1 is "
            "supported. Choose another file, or the model's safetensors."
        )
    scaling = _rope_scaling(stated, keys)
    return {
        "model_type": architecture.model_type,
        "architectures": [FAMILIES[architecture.model_type].architecture],
        "num_hidden_layers": keys.layers,
        "hidden_size": keys.hidden_size,
        "intermediate_size": keys.inner_size,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.kv_heads or keys.heads,
        "head_dim": keys.head_size,
        "max_position_embeddings": keys.context_length,
        "rms_norm_eps": keys.epsilon,
        "rope_theta": keys.theta,
        "rope_scaling": without_nulls(scaling | {"frequency_factors": rope_factors or None}),
        "partial_rotary_factor": (keys.rotated or keys.head_size) / keys.head_size,
        "attention_bias": any(".attn_" in tensor for tensor in biased),
        "mlp_bias": any(".ffn_" in tensor for tensor in biased),
        "tie_word_embeddings": "output.weight" not in tensors,
        **architecture.own_fields(keys),
    }


def _rope_scaling(scaling: _Scaling, keys: _Keys) -> Fields:
    factor = scaling.factor or keys.old_factor or 1.0
    if scaling.type == "none" or (scaling.type == "linear" and factor == 1):
        return {"rope_type": "default"}
    return {
        "rope_type": scaling.type,
        "factor": factor,
        "original_max_position_embeddings": scaling.original_context_length,
        "attention_factor": scaling.yarn_attn_factor,
        "beta_fast": scaling.yarn_beta_fast,
        "beta_slow": scaling.yarn_beta_slow,
        "truncate": scaling.yarn_truncate,
    }
