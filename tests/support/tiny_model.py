"""Small random models with a tokenizer, so that tests need no download."""

import copy
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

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
_TOWER = {"hidden_size": 8, "intermediate_size": 8}
_LAYERED_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
MULTIMODAL = {
    "gemma3": {"vision_config": _LAYERED_TOWER | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": _LAYERED_TOWER
        | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 8}
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8}
    },
    "qwen3_5_moe": {
        "vision_config": _TOWER
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "patch_size": 2}
    },
}
MULTIMODAL["qwen3_5"] = MULTIMODAL["qwen3_5_moe"]
MULTIMODAL["idefics3"] = MULTIMODAL["smolvlm"] = {
    "vision_config": _LAYERED_TOWER | {"image_size": 32}
}
"""By model type, what the config has besides its `text_config`."""

_STORED_BUFFERS = ("layer_scalar", "e_score_correction_bias", "std_bias", "std_scale")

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
_RECURRENT = "linear_attention"
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to show whether it scales with the hidden state
}
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": [_RECURRENT, _FULL, _RECURRENT],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_MAMBA = {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": [_RECURRENT, _RECURRENT, _FULL],
    "shared_intermediate_size": 80,
    "mamba_n_heads": 8,
    "mamba_d_state": 32,
    "mamba_chunk_size": 16,
    **_GRANITE,
}
_GEMMA4 = {"sliding_window": WINDOW, "head_dim": 16, "global_head_dim": 32}
NEWER = {
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
    "granite": {"model_type": "granite", **_GRANITE},
    "granite moe": {"model_type": "granitemoe", "num_local_experts": 5, **_GRANITE},
    "granite hybrid": {**_MAMBA, "num_local_experts": 4, "intermediate_size": 48},
    "granite hybrid without experts": {
        **_MAMBA,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 4,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
    },
    "qwen3 moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        **_EXPERTS,
    },
    "qwen3.5": {"model_type": "qwen3_5_text", **_QWEN35},
    "qwen3.5 moe with vision": {
        "model_type": "qwen3_5_moe",
        "shared_expert_intermediate_size": 80,
        **_QWEN35,
        **_EXPERTS,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "sliding_window": WINDOW,
        "head_dim": 16,
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
    },
    "glm4 moe": {
        "model_type": "glm4_moe",
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "moe_intermediate_size": 48,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
    # As the small ones: layer inputs, and two layers that reuse earlier KV.
    "gemma4": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": DEFAULTS["vocab_size"],
        "final_logit_softcapping": 3.0,
    },
    # As the large ones: two full layers share a page, and use their keys as values.
    "gemma4 moe with vision": {
        "model_type": "gemma4",
        **_GEMMA4,
        "num_hidden_layers": 3,
        "layer_types": [_FULL, _SLIDING, _FULL],
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
}
"""The families that have experts, state or other traits of today's models."""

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
    **NEWER,
}
"""Arguments of `build_tiny_model`."""

IMAGE_TOKEN = 319
_SHARP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 4}
_SQUARES = _SHARP | {"num_attention_heads": 2, "image_size": 32}
_GEMMA4_TOWER = _SHARP | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 256,
}
_QWEN35_TOWER = MULTIMODAL["qwen3_5"]["vision_config"] | {
    "hidden_size": 16,
    "num_position_embeddings": 16,
    "patch_size": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}


def _seeing(text, model_type, tower, **outer):
    token = "image_token_index" if model_type == "gemma3" else "image_token_id"
    whole = {"vision_config": tower, token: IMAGE_TOKEN, **outer}
    return text | {"model_type": model_type, "whole": whole}


SEEING = {
    "idefics3": _seeing({}, "idefics3", _SQUARES),
    "smolvlm": _seeing({}, "smolvlm", _SQUARES),
    "gemma3": _seeing(FAMILIES["gemma3 with vision"], "gemma3", _SQUARES, mm_tokens_per_image=16),
    # As the small ones: layer inputs, causal images, and a tower that clips.
    "gemma4": _seeing(
        NEWER["gemma4"] | _GEMMA4 | {"pad_token_id": 2},
        "gemma4",
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4 moe": _seeing(
        NEWER["gemma4 moe with vision"] | {"use_bidirectional_attention": "vision"},
        "gemma4",
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4 unified": _seeing(
        _GEMMA4 | {"layer_types": [_FULL, _SLIDING, _FULL], "num_hidden_layers": 3},
        "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 80},
    ),
    "qwen3.5": _seeing(
        _QWEN35 | {"rope_parameters": _MROPE | {"mrope_section": [4, 3, 1]}},
        "qwen3_5",
        _QWEN35_TOWER,
    ),
    "qwen3.5 moe": _seeing(NEWER["qwen3.5 moe with vision"], "qwen3_5_moe", _QWEN35_TOWER),
}
"""The same, for models whose towers can take images. A square's span has 16 tokens."""


def build_tiny_llama(folder: Path, **arguments: Any) -> Path:
    return build_tiny_model(folder, "llama", **arguments)


def build_tiny_model(
    folder: Path,
    model_type: str,
    *,
    seed: int = 0,
    max_shard_size: str = "1GB",
    whole: dict[str, Any] | None = None,
    **overrides: Any,
) -> Path:
    """Save the model in `folder`. Token 0 ends a text, and every id decodes to something.

    `whole` has the fields of a multimodal config that lie outside its `text_config`.
    """
    fields = copy.deepcopy(DEFAULTS | overrides)
    nested = model_type in MULTIMODAL and copy.deepcopy(MULTIMODAL[model_type] | (whole or {})) | {
        "text_config": fields
    }
    config = AutoConfig.for_model(model_type, **nested or fields)
    dtype = config.dtype or torch.float32
    model = (AutoModelForImageTextToText if nested else AutoModelForCausalLM).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    buffers = ((n, b) for n, b in model.named_buffers() if n.endswith(_STORED_BUFFERS))
    for name, tensor in chain(model.named_parameters(), buffers):
        tensor.data = _drawn(model_type, name, torch.randn(tensor.shape, generator=generator))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer(fields["vocab_size"]).save_pretrained(folder)
    return Path(folder)


def _drawn(model_type, name, noise):
    """Large enough that a misplaced tensor shows in the logits."""
    if "norm" in name or name.endswith(("scale", "layer_scalar")):
        offset = model_type.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
        sharp = model_type.startswith("gemma4") and "q_norm" in name  # Its scores have no scale.
        return (1 - offset + 0.2 * noise) * (noise.numel() ** -0.5 if sharp else 1)
    if name.endswith("A_log"):
        return noise - 2  # so that some heads remember a whole prompt
    if name.endswith(("sinks", "conv1d.weight", ".D")):
        return noise
    if noise.dim() == 1 or name.endswith("bias"):
        return 0.3 * noise
    # Sharp attention makes every token depend on its context and its position.
    gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
    if model_type == "gpt_oss" and ".experts." in name:  # transposed, and to reach the clamp
        return noise * (4 if "gate_up" in name else 0.2) / noise.shape[1] ** 0.5
    return noise * gain / noise.shape[-1] ** 0.5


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
