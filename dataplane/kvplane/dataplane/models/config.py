"""A model's config.json, read and judged without torch or transformers."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvplane.contract.errors import UserError

ARCHITECTURES = {"llama": "LlamaForCausalLM"}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class ModelConfig(msgspec.Struct, frozen=True):
    """The names and defaults are those of transformers."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rope: Rope
    eos_token_ids: frozenset[int]
    dtype: str = "float32"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def longest_context(self) -> int:
        """YaRN is often switched on by adding a factor, with the old length left in place."""
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
        return max(self.max_position_embeddings, stretched)


def read_config(folder: Path) -> ModelConfig:
    """Raise UserError unless the folder describes a model that kvplane can run."""
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"{folder} has no config.json. Name a model in the Hugging Face format, "
            "with config.json and safetensors weights."
        )
    fields = _without_nulls(read_json(path))
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.is_file() else {}
    try:
        _refuse_unsupported(fields)
        config = msgspec.convert(_completed(fields, generation), ModelConfig)
    except KeyError as error:
        raise UserError(f"{path} lacks {error}. Restore the model's own file.") from error
    except (AttributeError, TypeError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is not valid: {error}. Restore the model's own file.") from error
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise UserError(
            f"{path} has {config.num_attention_heads} query heads and "
            f"{config.num_key_value_heads} KV heads of size {config.head_dim}, but the KV heads "
            "must divide the query heads and the size must be even. Restore the model's own file."
        )
    return config


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Download or copy it again.")
    return content


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    model_type, named = fields.get("model_type"), fields.get("architectures")
    if model_type not in ARCHITECTURES or (named and ARCHITECTURES[model_type] not in named):
        raise UserError(
            f"The architecture {named[0] if named else model_type} is not supported. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES.values())}."
        )
    if quantisation := fields.get("quantization_config") or fields.get("quantization"):
        raise UserError(
            f"Quantised weights ({quantisation.get('quant_method', 'method not named')}) are not "
            "supported. Choose the model's float32, bfloat16 or float16 checkpoint."
        )
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(
            f"The activation {fields['hidden_act']} is not supported. Choose a model with silu."
        )
    rope = _rope_fields(fields)
    if rope["rope_type"] not in ROPE_TYPES:
        raise UserError(
            f"The RoPE type {rope['rope_type']} is not supported. "
            f"Choose a model with one of these: {', '.join(ROPE_TYPES)}."
        )
    if rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1)) != 1:
        raise UserError(
            "RoPE on part of a head (partial_rotary_factor) is not supported. "
            "Choose a model that rotates whole heads."
        )


def _rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters."""
    given = _without_nulls(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    longest = fields.get("max_position_embeddings", 2048)
    original = fields.get("original_max_position_embeddings") or given.get(
        "original_max_position_embeddings", longest
    )
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": fields.get("rope_theta", 10_000.0),
        "factor": longest / original,
        **given,
        "original_max_position_embeddings": original,
    }


def _completed(fields: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    eos = [source.get("eos_token_id", []) for source in (fields, _without_nulls(generation))]
    return {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": fields["hidden_size"] // fields["num_attention_heads"],
        "max_position_embeddings": 2048,
        "dtype": fields.get("torch_dtype", "float32"),
        **fields,
        "rope": _rope_fields(fields),
        "eos_token_ids": [i for ids in eos for i in (ids if isinstance(ids, list) else [ids])],
    }


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
