"""Writes SmolLM2 or a Granite MoE as GGUF, so that llama.cpp runs the same weights."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedConfig

from kvplane.dataplane.models.weights.files import shard_names

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
FORMATS = {
    "f16": (torch.float16, gguf.GGMLQuantizationType.F16),
    "bf16": (torch.bfloat16, gguf.GGMLQuantizationType.BF16),
}


def write_gguf(folder: Path, weight_format: str, path: Path) -> Path:
    config = AutoConfig.from_pretrained(folder)
    if config.model_type not in ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("The GGUF writer handles only SmolLM2 and Granite MoE. Choose one.")
    writer = gguf.GGUFWriter(path, config.model_type)
    _add_sizes(writer, config)
    if config.model_type == "granitemoe":
        _add_granite(writer, config)
    _add_tokenizer(writer, folder, config)
    dtype, ggml_type = FORMATS[weight_format]
    for name, tensor in _tensors(folder, config):
        if tensor.ndim == 1 or "ffn_gate_inp" in name:  # Routers stay exact, as in llama.cpp.
            writer.add_tensor(name, tensor.float().numpy())
        else:
            raw = tensor.to(dtype).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(folder: Path, config: PreTrainedConfig) -> Iterator[tuple[str, torch.Tensor]]:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for shard in shard_names(folder):
        for name, tensor in load_file(folder / shard).items():
            if "q_proj" in name or "k_proj" in name:
                tensor = _interleave_halves(tensor, _head_size(config))
            if name.endswith("block_sparse_moe.input_linear.weight"):
                layer = name.split(".")[2]
                gate, up = tensor.chunk(2, dim=1)
                yield f"blk.{layer}.ffn_gate_exps.weight", gate
                yield f"blk.{layer}.ffn_up_exps.weight", up
            else:
                yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def _interleave_halves(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring dimensions, and the checkpoint pairs a head's two halves."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_sizes(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_granite(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: PreTrainedConfig) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    merges = tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # Granite splits text in the same way.
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
