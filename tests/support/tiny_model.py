"""Small random models with a tokenizer, so that tests need no download."""

import copy
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS = "<|end|>"
SPECIAL_TOKENS = [EOS, "<|system|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
DEFAULTS = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 0,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}

WINDOW = 12
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 40,
    "rope_parameters": {
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e3},
    },
}
FAMILIES = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, "head_dim": 128},
    "mistral without a window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2 with a window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "num_hidden_layers": 3,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    # 2 full layers and 11 sliding ones, which leave a spare place in the last group.
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 13,
        "num_key_value_heads": 1,
        "head_dim": 256,
        **_GEMMA,
    },
    "gemma3 with vision": {
        "model_type": "gemma3",
        "layer_types": [_SLIDING, _FULL],
        "head_dim": 16,
        **_GEMMA,
    },
}
"""Arguments of `build_tiny_model`."""


def build_tiny_llama(folder: Path, **arguments: Any) -> Path:
    return build_tiny_model(folder, "llama", **arguments)


def build_tiny_model(
    folder: Path, model_type: str, *, seed: int = 0, max_shard_size: str = "1GB", **overrides: Any
) -> Path:
    """Save the model in `folder`. Token 0 ends a text, and every id decodes to something."""
    fields = copy.deepcopy(DEFAULTS | overrides)
    nested = {"text_config": fields, "vision_config": VISION, "mm_tokens_per_image": 4}
    config = AutoConfig.for_model(model_type, **nested if model_type == "gemma3" else fields)
    dtype = config.dtype or torch.float32
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = (0 if "gemma" in model_type else 1) + 0.2 * noise
        elif noise.dim() == 1:
            parameter.data = 0.3 * noise
        else:
            # Sharp attention makes every token depend on its context and its position.
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.data = noise * gain / parameter.shape[1] ** 0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer(fields["vocab_size"]).save_pretrained(folder)
    return Path(folder)


def byte_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """The special tokens, a token for each byte, and two or three letters for the rest."""
    singles = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    letters += letters.upper()
    pairs = list(product(letters, letters))
    triples = product(map("".join, pairs), letters)
    merges = list(islice(chain(pairs, triples), vocab_size - len(singles)))
    tokens = singles + [a + b for a, b in merges]
    assert len(tokens) == vocab_size, f"cannot make a vocabulary of {vocab_size}"
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )
