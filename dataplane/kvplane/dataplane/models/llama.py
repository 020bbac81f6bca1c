"""The Llama family: Llama 2 and 3, SmolLM, TinyLlama and others of the same layout."""

from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.layers import Layers


def llama(config: ModelConfig, layers: Layers) -> None:
    embeddings = layers.vocabulary("model.embed_tokens")
    layers.embed(embeddings)
    rotations = layers.rotations()
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        norm = layers.norm(f"{name}.input_layernorm")
        layers.attention(f"{name}.self_attn", index, norm, rotations, bias=config.attention_bias)
        norm = layers.norm(f"{name}.post_attention_layernorm")
        layers.gated_mlp(f"{name}.mlp", norm, bias=config.mlp_bias)
    head = embeddings if config.tie_word_embeddings else layers.vocabulary("lm_head")
    layers.logits(head, layers.norm("model.norm"))
