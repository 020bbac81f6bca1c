"""Writes a model of SmolLM2's kind as GGUF, so that llama.cpp runs the same weights."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from kvplane.dataplane.models.config import ModelConfig, read_config
from kvplane.dataplane.models.weights.files import shard_names

FORMATS = {
    "f16": (torch.float16, gguf.GGMLQuantizationType.F16),
    "bf16": (torch.bfloat16, gguf.GGMLQuantizationType.BF16),
}


def write_gguf(folder: Path, weight_format: str, path: Path) -> Path:
    config = read_config(folder)
    if config.rope.rope_type != "default":
        raise SystemExit("The GGUF writer does not handle RoPE scaling. Choose a SmolLM2 model.")
    writer = gguf.GGUFWriter(path, "llama")
    _add_sizes(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    dtype, ggml_type = FORMATS[weight_format]
    for shard in shard_names(folder):
        for name, tensor in load_file(folder / shard).items():
            if "q_proj" in name or "k_proj" in name:
                tensor = _interleave_halves(tensor, config.head_dim)
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if tensor.ndim == 1:
                writer.add_tensor(gguf_name, tensor.float().numpy())
            else:
                raw = tensor.to(dtype).view(torch.uint8).numpy()
                writer.add_tensor(gguf_name, raw, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _interleave_halves(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring dimensions, and the checkpoint pairs a head's two halves."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: ModelConfig) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(min(config.eos_token_ids))
    writer.add_add_bos_token(False)
