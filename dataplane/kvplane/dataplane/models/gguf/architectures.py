"""From a GGUF file's metadata to the config.json of the model that llama.cpp would run."""

from collections.abc import Callable, Collection
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from gguf import MODEL_ARCH
from msgspec import field

from kvplane.common.errors import UserError
from kvplane.dataplane.models.blocks.attention import Positive, Size
from kvplane.dataplane.models.families import FAMILIES
from kvplane.dataplane.models.families.fields import FULL, SLIDING, Fields, without_nulls
from kvplane.dataplane.models.gguf.header import Header

_GEMMA_27B_LAYERS = 62
_Section = TypeVar("_Section", bound=msgspec.Struct)


class _Keys(msgspec.Struct, kw_only=True):
    """Those that start with the architecture's name."""

    block_count: Annotated[int, msgspec.Meta(gt=0, le=10_000)]
    nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0)] = 0  # the last blocks, which draft
    context_length: Size
    hidden_size: Size = field(name="embedding_length")
    inner_size: Size = field(name="feed_forward_length")
    heads: Size = field(name="attention.head_count")
    kv_heads: Size | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    epsilon: float = field(name="attention.layer_norm_rms_epsilon")
    causal: bool = field(name="attention.causal", default=True)
    window: int = field(name="attention.sliding_window", default=0)
    window_pattern: Size | list[int | bool] | None = field(
        name="attention.sliding_window_pattern", default=None
    )
    softcapping: float = field(name="final_logit_softcapping", default=0.0)
    rotated: Size | None = field(name="rope.dimension_count", default=None)
    theta: Positive = field(name="rope.freq_base", default=10_000.0)
    sliding_theta: Positive = field(name="rope.freq_base_swa", default=10_000.0)
    old_factor: float = field(name="rope.scale_linear", default=0.0)
    expert_count: int = 0
    expert_used_count: int = 0

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    def layer_types(self, usual_period: int) -> list[str]:
        """The last layer of each period sees the whole context."""
        pattern = (self.window_pattern or usual_period) if self.window else 1
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern for layer in range(self.layers)]
        return [SLIDING if slides else FULL for slides in pattern]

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


class _File(NamedTuple):
    header: Header
    architecture: str
    keys: _Keys
    tensors: Collection[str]

    def own_keys(self, kind: type[_Section]) -> _Section:
        return self.header.section(f"{self.architecture}.", kind)


def _no_more(file: _File) -> Fields:
    return {}


def _gemma3(file: _File) -> Fields:
    """The file does not hold the queries' scale, so llama.cpp knows the 27B by its depth."""
    keys = file.keys
    is_27b = keys.layers == _GEMMA_27B_LAYERS
    return {
        "query_pre_attn_scalar": keys.hidden_size // keys.heads if is_27b else keys.head_size,
        "layer_types": keys.layer_types(6),
        "sliding_window": keys.window or None,
        "rope_local_base_freq": keys.sliding_theta,
        "final_logit_softcapping": keys.softcapping or None,
    }


class _GraniteKeys(msgspec.Struct):
    """A scale of 0 means none."""

    logit_scale: float
    residual_scale: float = 0.0
    embedding_scale: float = 0.0
    attention_scale: float = field(name="attention.scale", default=0.0)
    rotates: bool = field(name="rope.scaling.finetuned", default=True)


def _granite(file: _File) -> Fields:
    own = file.own_keys(_GraniteKeys)
    if not own.rotates:
        raise UserError(
            f"{file.header.name} is a Granite without RoPE, which is not supported in GGUF. "
            "Choose the model's safetensors."
        )
    return {
        "logits_scaling": own.logit_scale,
        "residual_multiplier": own.residual_scale or 1.0,
        "embedding_multiplier": own.embedding_scale or 1.0,
        "attention_multiplier": own.attention_scale or file.keys.head_size**-0.5,
    }


class _ExpertKeys(msgspec.Struct):
    expert_feed_forward_length: Size


def _qwen3_moe(file: _File) -> Fields:
    width = file.own_keys(_ExpertKeys).expert_feed_forward_length
    return {"moe_intermediate_size": width, "norm_topk_prob": True}


def _gpt_oss(file: _File) -> Fields:
    return {
        "intermediate_size": file.own_keys(_ExpertKeys).expert_feed_forward_length,
        "layer_types": file.keys.layer_types(2),
        "sliding_window": file.keys.window or None,
    }


class _GlmKeys(_ExpertKeys):
    expert_shared_count: int
    leading_dense_block_count: int = 0
    expert_weights_scale: float = 0.0
    expert_weights_norm: bool = False
    expert_group_count: int = 1
    expert_group_used_count: int = 1


def _glm4_moe(file: _File) -> Fields:
    own = file.own_keys(_GlmKeys)
    return {
        "moe_intermediate_size": own.expert_feed_forward_length,
        "n_shared_experts": own.expert_shared_count,
        "first_k_dense_replace": own.leading_dense_block_count,
        "routed_scaling_factor": own.expert_weights_scale or 1.0,
        "norm_topk_prob": own.expert_weights_norm,
        "n_group": own.expert_group_count or 1,
        "topk_group": own.expert_group_used_count or 1,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
    }


class Architecture(NamedTuple):
    model_type: str
    in_library: MODEL_ARCH
    own_fields: Callable[[_File], Fields] = _no_more
    experts: str | None = None  # the field of config.json that counts them
    interleaves: bool = False  # the rows of q and k, since llama.cpp rotates neighbours
    added_to_norms: float = 0.0
    truncates_yarn: bool = True  # unless the file says, which older ones do not


ARCHITECTURES = {
    "llama": Architecture("llama", MODEL_ARCH.LLAMA, interleaves=True),
    "qwen2": Architecture("qwen2", MODEL_ARCH.QWEN2),
    "qwen3": Architecture("qwen3", MODEL_ARCH.QWEN3),
    "gemma3": Architecture("gemma3_text", MODEL_ARCH.GEMMA3, _gemma3, added_to_norms=1.0),
    "smollm3": Architecture("smollm3", MODEL_ARCH.SMOLLM3, interleaves=True),
    "granite": Architecture("granite", MODEL_ARCH.GRANITE, _granite, interleaves=True),
    "granitemoe": Architecture(
        "granitemoe",
        MODEL_ARCH.GRANITE_MOE,
        _granite,
        experts="num_local_experts",
        interleaves=True,
    ),
    "qwen3moe": Architecture("qwen3_moe", MODEL_ARCH.QWEN3MOE, _qwen3_moe, experts="num_experts"),
    "gpt-oss": Architecture(
        "gpt_oss", MODEL_ARCH.GPT_OSS, _gpt_oss, experts="num_local_experts", truncates_yarn=False
    ),
    "glm4moe": Architecture("glm4_moe", MODEL_ARCH.GLM4_MOE, _glm4_moe, experts="n_routed_experts"),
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
            f"Choose its safetensors, or a GGUF file of one of these: {', '.join(ARCHITECTURES)}."
        )
    experts = header.metadata.get(f"{name}.expert_count")
    if experts and not ARCHITECTURES[name].experts:
        raise UserError(
            f"{header.name} is a mixture of {experts} experts, which is not supported in the "
            f"architecture {name}. Choose the model's safetensors."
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
    scaling = _rope_scaling(stated, keys, architecture)
    experts = {}
    if architecture.experts:
        experts = {
            architecture.experts: keys.expert_count,
            "num_experts_per_tok": keys.expert_used_count,
        }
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
        **experts,
        **architecture.own_fields(_File(header, name, keys, tensors)),
    }


def _rope_scaling(scaling: _Scaling, keys: _Keys, architecture: Architecture) -> Fields:
    factor = scaling.factor or keys.old_factor or 1.0
    if scaling.type == "none" or (scaling.type == "linear" and factor == 1):
        return {"rope_type": "default"}
    truncates = scaling.yarn_truncate
    return {
        "rope_type": scaling.type,
        "factor": factor,
        "original_max_position_embeddings": scaling.original_context_length,
        "attention_factor": scaling.yarn_attn_factor,
        "beta_fast": scaling.yarn_beta_fast,
        "beta_slow": scaling.yarn_beta_slow,
        "truncate": architecture.truncates_yarn if truncates is None else truncates,
    }
