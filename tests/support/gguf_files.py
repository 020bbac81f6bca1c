"""Tiny GGUF files that the `gguf` library writes, laid out as llama.cpp's converter does."""

import json
from dataclasses import dataclass
from itertools import chain

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny_model import CHAT_TEMPLATE, DEFAULTS, SPECIAL_TOKENS, byte_tokenizer

SHAPE = DEFAULTS | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
"""The least that has whole blocks of 256."""

_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
}
_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe")
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "block_sparse_moe": "mlp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate_up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
}
_OTHER_NAMES = _NAMES | {"post_attention_layernorm": "post_attention_norm"}
# The bytes of a block that hold its scales in float16.
_SCALES = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}


@dataclass
class TinyGguf:
    """Tests change the metadata and the tensors before they write them."""

    metadata: dict
    tensors: dict  # of (data, type)
    model: torch.nn.Module = None  # of transformers, with the library's dequantised weights

    def write(self, path, **splitting):
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **splitting)
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def changed(self, metadata=(), tensors=()):
        """None takes a key or a tensor out."""
        kept = {name: t for name, t in (self.tensors | dict(tensors)).items() if t is not None}
        return TinyGguf(self.metadata | dict(metadata), kept, self.model)


def q4_k_m(name):
    """Like that mixture, it gives v another type than q and k."""
    finer = ("attn_v", "blk.0.ffn_down", "token_embd")
    return "Q6_K" if any(part in name for part in finer) else "Q4_K"


def tiny_gguf(types=q4_k_m, model_type="llama", keys=(), **fields):
    """`types` is that of each matrix, or gives it by name. `fields` are for transformers, and
    `keys` say the same in the file."""
    config = AutoConfig.for_model(model_type, **SHAPE | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    architecture = _ARCHITECTURES.get(model_type, model_type)
    random = np.random.default_rng(0)
    tensors = {}
    names = _OTHER_NAMES if architecture in ("gemma3", "gpt-oss", "glm4moe") else _NAMES
    choice_biases = ((name, b) for name, b in model.named_buffers() if name.endswith("_bias"))
    for name, parameter in chain(model.named_parameters(), choice_biases):
        for old, new in names.items():
            name = name.replace(old, new)
        exact = parameter.dim() == 1 or name.endswith(".bias") or "ffn_gate_inp" in name
        kind = "F32" if exact else types(name) if callable(types) else types
        transposed = architecture == "gpt-oss" and parameter.dim() == 3
        shape = parameter.mT.shape if transposed else parameter.shape
        data = random_tensor(name, shape, kind, random)
        values = torch.tensor(gguf.dequantize(data, GGMLQuantizationType[kind]))
        values = values.mT.contiguous() if transposed else values
        parameter.data = values - 1 if architecture == "gemma3" and "norm" in name else values
        if architecture in _INTERLEAVED and ("attn_q." in name or "attn_k." in name):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if "gate_up" in name:
            alternate = architecture == "gpt-oss"
            both = (data[:, ::2], data[:, 1::2]) if alternate else np.split(data, 2, axis=1)
            for part, half in zip(("gate", "up"), both, strict=True):
                tensors[name.replace("gate_up", part)] = half.copy(), kind
        else:
            tensors[name] = data, kind
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    } | dict(keys)
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    metadata |= {"general.architecture": architecture} | byte_vocabulary(config.vocab_size)
    return TinyGguf(metadata, tensors, model.eval())


def random_tensor(name, shape, kind, random):
    ggml_type = GGMLQuantizationType[kind]
    spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.2
    if kind not in _SCALES:
        values = ("norm" in name) + spread * random.standard_normal(shape, np.float32)
        return gguf.quantize(values, ggml_type)
    # The library cannot quantise to these types.
    weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // weights, block_bytes), np.uint8)
    scales = blocks[..., _SCALES[kind]].view(np.float16)
    scales[:] = random.uniform(0.8, 1.2, scales.shape)
    scales[..., 1:] *= 7.5 if kind == "Q4_K" else 15.5  # a minimum that centres the weights
    data = blocks.reshape(*shape[:-1], -1)
    scales *= np.float16(spread / gguf.dequantize(data[:8], ggml_type).std())
    return data


def byte_vocabulary(size):
    """That of `byte_tokenizer`."""
    model = json.loads(byte_tokenizer(size).backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [TokenType.CONTROL if text in SPECIAL_TOKENS else TokenType.NORMAL for text in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": list(map(" ".join, model["merges"])),
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
