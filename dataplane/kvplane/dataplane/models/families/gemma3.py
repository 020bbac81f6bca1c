"""Gemma 3: most layers slide, with a RoPE of their own, and each sublayer's output is normed."""

from kvplane.common.errors import UserError
from kvplane.dataplane.models.families.fields import (
    FULL,
    SLIDING,
    Fields,
    rope,
    with_defaults,
    without_nulls,
)

# The larger models' configs leave out all that has these values.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def gemma3(given: Fields) -> Fields:
    fields = with_defaults(given, **_DEFAULTS)
    for name in filter(fields.get, _UNSUPPORTED):
        raise UserError(f"Gemma 3 with {name} is not supported. Choose a model without it.")
    layers = fields["num_hidden_layers"]
    period = fields["sliding_window_pattern"]
    kinds = [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]
    ropes = fields.get("rope_parameters", {})
    bias = fields.get("attention_bias", False)
    local = {"rope_theta": fields["rope_local_base_freq"], "rope_scaling": {}}
    return {
        "layer_types": kinds,
        **fields,
        "hidden_act": fields["hidden_activation"],
        "rope_parameters": ropes.get(FULL) or {},
        "traits": {
            "qkv_bias": bias,
            "output_bias": bias,
            "head_norms": True,
            "output_norms": True,
            "overflows_float16": True,
            "norm_offset": 1.0,
            "embedding_scale": fields["hidden_size"] ** 0.5,
            "attention_scale": fields["query_pre_attn_scalar"] ** -0.5,
            "sliding_rope": rope(fields | local | {"rope_parameters": ropes.get(SLIDING) or {}}),
        },
    }


def gemma3_with_vision(given: Fields) -> Fields:
    """Only the text model runs."""
    shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
    outer = without_nulls({name: given.get(name) for name in shared})
    return gemma3((given.get("text_config") or {}) | outer)
