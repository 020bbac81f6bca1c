"""A model's config.json, read and judged without torch or transformers."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvplane.common.errors import Problems, SettingsError, UserError
from kvplane.contract.footprint import FULL_ATTENTION, Footprint
from kvplane.dataplane.models.families import FAMILIES
from kvplane.dataplane.models.families.fields import FULL, SLIDING, Fields, rope, without_nulls
from kvplane.dataplane.models.groups import LayerGroups
from kvplane.dataplane.models.quantisation.declared import Declared, declared, within
from kvplane.dataplane.models.quantisation.scheme import Scheme, modules
from kvplane.dataplane.models.quantisation.side_files import SIDE_FILES, side_file
from kvplane.kernels.formats import Format

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
MINIATURE_WINDOW = 24
LAYERS = "model.layers."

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
    frequency_factors: tuple[Positive, ...] = ()  # divisors, as GGUF keeps llama3's scaling


class Traits(msgspec.Struct, frozen=True):
    """How a family's layers differ from the plainest."""

    qkv_bias: bool = False
    output_bias: bool = False  # of attention
    mlp_bias: bool = False
    head_norms: bool = False  # of queries and keys
    output_norms: bool = False  # of what attention and the MLP add to the hidden state
    overflows_float16: bool = False
    norm_offset: float = 0.0  # added to the stored weight of every norm
    embedding_scale: Positive = 1.0
    attention_scale: Positive | None = None  # in place of 1 / sqrt(head size)
    sliding_rope: Rope | None = None  # in place of the model's, in sliding layers


class ModelConfig(msgspec.Struct, frozen=True):
    """The names and defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rope: Rope
    traits: Traits
    activation: str
    windows: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]  # by layer, or FULL_ATTENTION
    eos_token_ids: frozenset[int]
    dtype: str = "float32"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    formats: dict[str, Format] = {}  # of the weights that are quantised, by the tensor's name
    quant_method: str | None = None  # of the checkpoint
    schemes: dict[str, Scheme] = {}  # how safetensors files hold those that come quantised
    fp8_kv: bool = False  # whether the KV cache is FP8, and not in the model's dtype
    kv_scales: tuple[tuple[Positive, Positive], ...] = ()  # of FP8 keys and values, by layer

    @property
    def longest_context(self) -> int:
        """YaRN is often switched on by adding a factor, with the old length left in place."""
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
        return max(self.max_position_embeddings, stretched)

    def require_context(self, flag: str, tokens: int | None) -> None:
        if tokens and tokens > self.longest_context:
            raise SettingsError(
                f"{flag} is {tokens}, but the model's context is {self.longest_context} tokens. "
                f"Lower it to {self.longest_context} or leave it out."
            )

    @property
    def groups(self) -> LayerGroups:
        """A window that spans the whole context hides nothing."""
        longest = self.longest_context
        return LayerGroups.of([w if w < longest else FULL_ATTENTION for w in self.windows])

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """What a layer's keys and values are divided by in the cache."""
        return self.kv_scales[layer] if self.fp8_kv and self.kv_scales else (1.0, 1.0)

    def footprint(self, block_size: int) -> Footprint:
        if not 1 <= block_size <= self.longest_context:
            raise SettingsError(
                f"--block-size is {block_size}. It must be at least 1, and at most the model's "
                f"context of {self.longest_context}."
            )
        return Footprint(block_size, self.groups.windows)

    def with_formats(self, formats: dict[str, Format]) -> "ModelConfig":
        return msgspec.structs.replace(self, formats=formats)

    def with_fp8_kv(self, fp8_kv: bool = True) -> "ModelConfig":
        return msgspec.structs.replace(self, fp8_kv=fp8_kv)

    def miniature(self, vocab_size: int) -> "ModelConfig":
        """The first layer with each window and each format. A short test goes beyond a window."""
        windows: list[int] = []
        formats = {name: f for name, f in self.formats.items() if not name.startswith(LAYERS)}
        covered: set[int | Format] = set()
        for layer, whole_window in enumerate(self.windows):
            window = min(whole_window, MINIATURE_WINDOW)
            of_layer = self._formats_below(f"{LAYERS}{layer}.")
            if not covered >= {window, *of_layer.values()}:
                covered |= {window, *of_layer.values()}
                formats |= {f"{LAYERS}{len(windows)}.{name}": f for name, f in of_layer.items()}
                windows.append(window)
        return msgspec.structs.replace(
            self,
            vocab_size=min(vocab_size, self.vocab_size),
            num_hidden_layers=len(windows),
            windows=tuple(windows),
            formats=formats,
        )

    def _formats_below(self, prefix: str) -> dict[str, Format]:
        named = self.formats.items()
        return {name.removeprefix(prefix): f for name, f in named if name.startswith(prefix)}


class _Operands(msgspec.Struct):
    """What families compute with. It is checked first, so that an error names the field."""

    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=10_000)] | None = None
    hidden_size: Size | None = None
    num_attention_heads: Size | None = None
    max_position_embeddings: Size | None = None
    max_window_layers: int | None = None
    sliding_window_pattern: Size | None = None
    query_pre_attn_scalar: Positive | None = None


def read_config(folder: Path, overrides: Fields | None = None) -> ModelConfig:
    """Raise UserError unless the folder describes a model that kvplane can run."""
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"{folder} has no config.json. Name a model in the Hugging Face format, "
            "with config.json and safetensors weights."
        )
    given = _overridden(read_json(path), overrides or {})
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.is_file() else {}
    cure = "Check --hf-overrides." if overrides else "Restore the model's own file."
    problems = Problems()
    layers = 1  # If the config is refused, one shows what is wrong with its quantisation too.
    with problems.noted(), _blaming(path, cure):
        fields = _family_fields(given)
        _require_known_layers(fields)
        config = msgspec.convert(_completed(fields, generation), ModelConfig)
        layers = config.num_hidden_layers
    with problems.noted():
        quantisation = _read_quantisation(path, given, layers, cure)
    problems.raise_any()
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise UserError(
            f"{path} has {config.num_attention_heads} query heads and "
            f"{config.num_key_value_heads} KV heads of size {config.head_dim}, but the KV heads "
            f"must divide the query heads and the size must be even. {cure}"
        )
    return msgspec.structs.replace(
        config,
        formats={name: scheme.format for name, scheme in quantisation.schemes.items()},
        quant_method=quantisation.method,
        schemes=quantisation.schemes,
        fp8_kv=quantisation.fp8_kv,
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Download or copy it again.")
    return content


@contextmanager
def _blaming(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks {error}. {cure}") from error
    except (AttributeError, TypeError, ValueError, ArithmeticError, re.error) as error:
        raise UserError(f"{path} is not valid: {error}. {cure}") from error


def _overridden(given: Fields, overrides: Fields) -> Fields:
    """An override replaces a field whole, but reaches into the config of a text model."""
    inner = given.get("text_config"), overrides.get("text_config")
    if isinstance(inner[0], dict) and isinstance(inner[1], dict):
        return given | overrides | {"text_config": inner[0] | inner[1]}
    return given | overrides


def _family_fields(given: Fields) -> Fields:
    model_type = given.get("model_type", "of this config")
    named = given.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or (named and family.architecture not in named):
        known = ", ".join(family.architecture for family in FAMILIES.values())
        raise UserError(
            f"The architecture {named[0] if named else model_type} is not supported. "
            f"Choose a model of one of these: {known}."
        )
    for part in (given, given.get("text_config") or {}):
        msgspec.convert(part, _Operands)
    return family.complete(given)


def _read_quantisation(path: Path, given: Fields, layers: int, cure: str) -> Declared:
    with _blaming(path, cure):
        described = within(given)
    if described is None and (beside := side_file(path.parent)):
        path = beside
        described = {"quant_method": SIDE_FILES[path.name]} | read_json(path)
    with _blaming(path, cure):
        return declared(described or {}, modules(layers, multimodal="text_config" in given))


def _require_known_layers(fields: Fields) -> None:
    ropes = [*filter(None, (rope(fields), fields["traits"].get("sliding_rope")))]
    wanted = [
        ("activation", fields.get("hidden_act", "silu"), tuple(ACTIVATIONS)),
        *(("RoPE type", settings["rope_type"], ROPE_TYPES) for settings in ropes),
        *(("partial_rotary_factor", settings["partial_rotary_factor"], (1,)) for settings in ropes),
    ]
    wanted += [("layer type", kind, (FULL, SLIDING)) for kind in _layer_types(fields)]
    problems = Problems()
    for what, value, supported in wanted:
        with problems.noted():
            _require(what, value, supported)
    problems.raise_any()


def _completed(fields: Fields, generation: Fields) -> Fields:
    eos = [source.get("eos_token_id", []) for source in (fields, without_nulls(generation))]
    return {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": fields["hidden_size"] // fields["num_attention_heads"],
        "dtype": fields.get("torch_dtype", "float32"),
        **fields,
        "rope": rope(fields),
        "activation": ACTIVATIONS[fields.get("hidden_act", "silu")],
        "windows": _windows(fields),
        "formats": {},
        "quant_method": None,
        "schemes": {},
        "fp8_kv": False,
        "kv_scales": (),
        "eos_token_ids": [i for ids in eos for i in (ids if isinstance(ids, list) else [ids])],
    }


def _layer_types(fields: Fields) -> list[str]:
    kinds: list[str] = fields["layer_types"]
    layers = fields["num_hidden_layers"]
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return kinds


def _windows(fields: Fields) -> list[int]:
    kinds = _layer_types(fields)
    return [fields["sliding_window"] if kind == SLIDING else FULL_ATTENTION for kind in kinds]


def _require(what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise UserError(
            f"The {what} {value} is not supported. "
            f"Choose a model with one of these: {', '.join(map(str, supported))}."
        )
