"""A small random Llama with a tokenizer, so that tests need no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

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


def build_tiny_llama(
    folder: Path, *, seed: int = 0, max_shard_size: str = "1GB", **config_overrides: Any
) -> Path:
    """Save the model in `folder`. Token 0 ends a text, and every id decodes to something."""
    config = LlamaConfig(**{**DEFAULTS, **config_overrides})
    dtype = config.dtype or torch.float32
    model = LlamaForCausalLM(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = 1 + 0.2 * noise
        elif name.endswith("bias"):
            parameter.data = 0.3 * noise
        else:
            # Sharp attention makes every token depend on its context and its position.
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.data = noise * gain / parameter.shape[1] ** 0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    _byte_tokenizer(config.vocab_size).save_pretrained(folder)
    return Path(folder)


def _byte_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """The special tokens, a token for each byte, and pairs of characters for the rest."""
    singles = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    letters += letters.upper()
    merges = [(a, b) for a in letters for b in letters][: vocab_size - len(singles)]
    tokens = singles + [a + b for a, b in merges]
    assert len(tokens) == vocab_size, f"cannot make a vocabulary of {vocab_size}"
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )
