"""Llama 2 and 3, SmolLM, TinyLlama and others of the same layout."""

from kvplane.dataplane.models.families.fields import FULL, Fields, with_defaults


def llama(given: Fields) -> Fields:
    fields = with_defaults(given, max_position_embeddings=2048)
    bias = fields.get("attention_bias", False)
    mlp_bias = fields.get("mlp_bias", False)
    return fields | {
        "layer_types": [FULL] * fields["num_hidden_layers"],
        "traits": {"qkv_bias": bias, "output_bias": bias, "mlp_bias": mlp_bias},
    }
